"""Finding, loading and completing configs."""

import re
import sys
from collections.abc import Callable, Mapping
from copy import deepcopy
from difflib import get_close_matches
from functools import cache, partial
from importlib import resources
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import IO, Any

from mmengine.config import Config
from mmengine.config.utils import MODULE2PACKAGE

from fastk.common.patching import patch_attribute
from fastk.config.file_cache import ParsedFile, ParsedFileCache
from fastk.config.overrides import apply_overrides
from fastk.config.packages import (
    SEPARATOR,
    format_run_name,
    is_package_reference,
    list_config_names,
    locate_package_config,
)
from fastk.config.protocol_replacement import replace_protocol
from fastk.errors import UserError, suggest_name
from fastk.runtime.overrides import drop_removed_datasets

SHIPPED_CONFIG_DIRECTORY = Path(str(resources.files("fastk.configs")))
PROTOCOL_DIRECTORY = SHIPPED_CONFIG_DIRECTORY / "_base_" / "protocols"
USER_DATA_PROTOCOL = "own_data"
REQUIRED_KEYS = ("model", "protocol", "train_cfg")
# The correct key for each setting that users write at a config's top level by mistake.
CORRECT_KEYS = {
    **{
        name: f"train_cfg.{name}"
        for name in (
            *("optimizer", "scheduler", "paramwise_cfg", "clip_grad", "warmup", "step", "sampler"),
            *("batch_size", "stages", "accumulate", "val_interval", "log_interval", "compile"),
        )
    },
    **{name: f"train_cfg.optimizer.{name}" for name in ("lr", "weight_decay", "momentum")},
    **{name: f"model.{name}" for name in ("backbone", "head", "losses", "prompts", "adapters")},
    **{name: f"protocol.{name}" for name in ("datasets", "target", "shots", "validation", "crop")},
    **dict.fromkeys(
        ("steps", "max_iters", "epochs", "max_epochs", "trainable"), "train_cfg.stages"
    ),
    **dict.fromkeys(("init_from", "init_cfg", "resume_from"), "load_from"),
    **dict.fromkeys(("optimizer_config", "grad_clip", "max_norm"), "train_cfg.clip_grad"),
    **dict.fromkeys(("param_scheduler", "lr_config"), "train_cfg.scheduler and .warmup"),
    **dict.fromkeys(("val_dataloader", "test_dataloader"), "protocol"),
    **dict.fromkeys(("val_evaluator", "test_evaluator"), "evaluators"),
    **dict.fromkeys(("train_pipeline", "pipelines", "fixed_views"), "augment"),
    "optim_wrapper": "train_cfg.optimizer, .paramwise_cfg, .clip_grad and .accumulate",
    "train_dataloader": "protocol, train_cfg.batch_size and train_cfg.sampler",
    "default_hooks": "custom_hooks; train_cfg sets the intervals",
    "pretrained": "model.backbone.pretrained",
    "randomness": "seed",
    "teacher": "a config without it: distillation was removed, as it gained nothing",
    "vis_backends": "visualizer.vis_backends",
}
_parsed_files = ParsedFileCache()
_parser_lock = RLock()  # of that cache, and of the patches to MMEngine


def list_shipped_configs() -> list[str]:
    """Returns the names of the configs in the fastk package, such as "ccpe/demo"."""
    return list_config_names(SHIPPED_CONFIG_DIRECTORY)


def list_shipped_protocols() -> list[str]:
    """Returns the names of the protocols in the fastk package, such as "ocim_leave_o"."""
    return list_config_names(PROTOCOL_DIRECTORY)


def _locate_file(name: str | Path, directory: Path, kind: str) -> Path:
    """Returns the file `name` if it exists, a package's, or else the shipped one in `directory`."""
    if not isinstance(name, str | PathLike):
        raise UserError(f"Expected a {kind} file or a shipped name, not a {type(name).__name__}.")
    if is_package_reference(name):
        return locate_package_config(name)
    if Path(name, "config.json").is_file():
        raise UserError(f"'{name}' is a run directory; expected a {kind} file or a shipped name.")
    if Path(name).is_file():
        return Path(name).absolute()
    short_name = Path(name).as_posix().removeprefix("configs/").removesuffix(".py")
    file = directory / f"{short_name}.py"
    if not (re.fullmatch(r"[a-z0-9][\w/]*", short_name) and file.is_file()):
        shipped_names = list_config_names(directory)  # slow, so not for a plain name that exists
        if short_name not in shipped_names:
            suggestion = suggest_name(short_name, shipped_names)
            raise UserError(f"'{name}' is neither a file nor a shipped {kind}. {suggestion}")
    return file


def _open_without_bom(file: str, mode: str = "r", encoding: str = "") -> IO[str]:
    """Skips the byte-order mark that Windows editors write, on which MMEngine would fail."""
    return Path(file).open(mode, encoding="utf-8-sig" if mode == "r" else "utf-8")


def _is_shipped_protocol_source(file: Path) -> bool:
    """Returns whether `file` is part of fastk. In a checkout, users add files to configs/ too."""
    file = file.resolve()
    if not file.is_relative_to(SHIPPED_CONFIG_DIRECTORY.resolve()):
        return False
    name = file.relative_to(SHIPPED_CONFIG_DIRECTORY.resolve())
    return name.parts[0] in ("_base_", "pretrained")


def _read_with_substitution(path: Path, substitute: Callable[[Any], Any] | None) -> Config:
    """Reads a config file. `substitute` maps the `protocol` of each shipped file to another."""
    original_locate_base = Config._get_cfg_path
    original_read_file = Config._file2dict

    def read_and_substitute(filename: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        def is_reusable(parsed: ParsedFile) -> bool:
            is_shipped = Path(filename).is_relative_to(SHIPPED_CONFIG_DIRECTORY)
            return is_shipped and not (substitute and "protocol" in parsed[0])

        parse = partial(original_read_file, filename, *args, **kwargs)
        content, *rest = _parsed_files.parse_file(filename, parse, is_reusable)
        if substitute and "protocol" in content and _is_shipped_protocol_source(Path(filename)):
            content["protocol"] = substitute(content["protocol"])
        return content, *rest

    def locate_base(base: str, child: str) -> tuple[str, str | None]:
        package, separator, _ = base.partition(SEPARATOR)
        if separator and package not in MODULE2PACKAGE:  # MMEngine resolves only OpenMMLab's own
            return str(locate_package_config(base)), None
        return original_locate_base(base, child)

    # MMEngine has no public option for a `_base_` resolver, a per-file callback or an encoding.
    try:
        with (
            _parser_lock,
            patch_attribute(Config, "_get_cfg_path", staticmethod(locate_base)),
            patch_attribute(Config, "_file2dict", staticmethod(read_and_substitute)),
            patch_attribute(sys.modules[Config.__module__], "open", _open_without_bom),
        ):
            return Config.fromfile(path, lazy_import=False)
    except UserError as error:
        raise UserError(f"{path} cannot be loaded: {error}") from error
    except Exception as error:  # a config is the user's code, so anything can be raised
        # MMEngine wraps a failed custom import in a listing of sys.path.
        cause: BaseException = error
        if isinstance(error, ImportError) and error.__context__:
            cause = error.__context__
        raise UserError(f"{path} cannot be loaded: {type(cause).__name__}: {cause}") from error


def _read_config(path: Path) -> Config:
    return _read_with_substitution(path, None)


@cache
def _load_defaults() -> dict[str, Any]:
    return _read_config(SHIPPED_CONFIG_DIRECTORY / "_base_" / "runtime.py").to_dict()


def list_unread_keys(config: Config) -> list[str]:
    """Returns the top-level keys of `config` that fastk does not read, sorted."""
    known_keys = {*_load_defaults(), *REQUIRED_KEYS, "custom_imports", "runner_type"}
    return sorted(key for key in config.keys() - known_keys if not key.startswith("_"))


def _reject_mistaken_keys(config: Config) -> None:
    """Raises for an unread top-level key that is a misplaced or misspelt setting."""
    code = re.sub(r"#.*|'.*?'|\".*?\"", "", config.text)  # without comments and strings
    source = config.filename or "The config"
    for key in list_unread_keys(config):
        # A name that the config's code reads is a variable, not a setting.
        is_variable = re.search(rf"(?<![\w./]){re.escape(key)}\b(?!\s*[=:][^=])", code)
        if is_variable or not config[key]:
            continue
        if key in CORRECT_KEYS:
            raise UserError(
                f"{source} sets `{key}`, which is ignored at the top level. "
                f"Use {CORRECT_KEYS[key]}."
            )
        if matches := get_close_matches(key, [*_load_defaults(), *REQUIRED_KEYS], n=1, cutoff=0.85):
            raise UserError(
                f"{source} sets `{key}`. Did you mean `{matches[0]}`? If not, rename it."
            )


def apply_defaults(config: Config) -> Config:
    """Returns a copy of `config` with the defaults of `_base_/runtime.py` and a `name`.

    Raises:
        UserError: If a top-level key is a misplaced or misspelt setting.
    """
    _reject_mistaken_keys(config)
    content = config.to_dict()
    defaults = deepcopy(_load_defaults())
    if content.get("train_cfg"):
        content["train_cfg"] = defaults["train_cfg"] | content["train_cfg"]
    defaults["train_cfg"] = None
    drop_removed_datasets(content)
    if not content.get("name") and config.filename:
        path = Path(config.filename).absolute()
        content["name"] = f"{path.parent.name}/{path.stem}"
    content["name"] = content.get("name") or "run"
    return Config(defaults | content, config.text or " ")


def _uses_only_user_data(protocol: Mapping[str, Any] | None) -> bool:
    if not protocol:
        return False
    reader_types = {dataset.get("type") for dataset in protocol.get("datasets", {}).values()}
    return reader_types <= {"folder", "manifest"}


def _should_inherit_crop(new: Any, old: Any) -> bool:
    """Returns whether both protocols are for user data, and `new` has the default crop."""
    if not (_uses_only_user_data(new) and _uses_only_user_data(old) and "crop" in old):
        return False
    return new.get("crop") == load_protocol(USER_DATA_PROTOCOL)["crop"]


def load_protocol(name: str) -> Any:
    """Returns the `protocol` dict that `name`, a file or a shipped protocol, defines, or None."""
    content = _read_config(_locate_file(name, PROTOCOL_DIRECTORY, "protocol")).to_dict()
    drop_removed_datasets(content)
    return content.get("protocol")


def _read_shipped_base(path: Path, defaults: Any) -> Any:
    """Returns the protocol that a file inherits from fastk, or `defaults` if it inherits none."""
    protocols = [defaults]

    def record_protocol(protocol: Any) -> Any:
        protocols.append(deepcopy(protocol))
        return protocol

    _read_with_substitution(path, record_protocol)
    return protocols[-1]


def _apply_protocol(path: Path, old: Any, name: str) -> Any:
    """Returns the protocol `name`, with the keys that the user's files under `path` set."""
    new = load_protocol(name)
    if not (new and old):
        return new
    defaults = load_protocol(USER_DATA_PROTOCOL)
    new_base = _read_shipped_base(_locate_file(name, PROTOCOL_DIRECTORY, "protocol"), defaults)
    if _should_inherit_crop(new, old):
        new = new | {"crop": old["crop"]}
        new_base = new_base | {"crop": old["crop"]}
    return replace_protocol(
        lambda substitute: _read_with_substitution(path, substitute).to_dict()["protocol"],
        old,
        _read_shipped_base(path, defaults),
        new,
        new_base,
        defaults,
    )


def _reset_launch_keys(config: dict[str, Any], path: Path, resume: bool) -> None:
    """A run's config.json starts a new run, or with `resume` continues the run that holds it."""
    run_files = map(path.with_name, ("data.json", "results.json", "provenance.json"))
    if path.name == "config.json" and any(file.exists() for file in run_files):
        config |= {key: _load_defaults()[key] for key in ("work_dir", "resume", "share_weights")}
        config["work_dir"] = str(path.parent) if resume else None


def load_config(
    name: str | Path,
    overrides: Mapping[str, Any] | None = None,
    protocol: str | None = None,
    dataset: Mapping[str, Any] | None = None,
) -> Config:
    """Loads a config, and fills in the defaults of `_base_/runtime.py`.

    Args:
        name: A file, the name of a shipped config such as "ccpe/demo", or "mypackage::name".
        overrides: Values by dotted key, as in `--cfg-options`.
        protocol: A file or a shipped name. It replaces the protocol that the config inherits from
            fastk. Keys that the user's own files set are kept, unless they contradict it.
        dataset: A reader's config, which replaces the protocol's datasets. A protocol for public
            datasets is then replaced by `own_data`.
    """
    path = _locate_file(name, SHIPPED_CONFIG_DIRECTORY, "config")
    file_config = _read_config(path)
    if is_package_reference(name) and not file_config.get("name"):
        file_config["name"] = format_run_name(name)
    file_config = apply_defaults(file_config)
    config = file_config.to_dict()
    if protocol or (dataset and not _uses_only_user_data(config.get("protocol"))):
        config["protocol"] = _apply_protocol(
            path, config.get("protocol"), protocol or USER_DATA_PROTOCOL
        )
    if missing_keys := [key for key in REQUIRED_KEYS if not config.get(key)]:
        raise UserError(f"{path} defines no `{missing_keys[0]}`. Inherit one through _base_.")
    if dataset:
        config["protocol"]["datasets"] = {"data": {**dataset}}
    if any(key.startswith("custom_imports") for key in overrides or ()):
        raise UserError("Set custom_imports in the config file, or load a plugin with --import.")
    _reset_launch_keys(config, path, resume=bool((overrides or {}).get("resume")))
    apply_overrides(config, overrides or {})
    return Config(config, file_config.text)
