"""Identifies the code that a config runs: fastk's training source, and the config's plugins."""

import hashlib
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from mmengine import registry as mmengine_registry

from fastk.cache.storage import Cache
from fastk.common.source_code import digest_modules, parse_source
from fastk.errors import UserError
from fastk.registry import REGISTRIES, find_component
from fastk.runtime.common.hashing import hash_values

PACKAGE_DIRECTORY = Path(__file__).parents[1]
TRAINING_SOURCE_PATTERNS = (
    *(f"{name}/**/*.py" for name in ("common", "config", "data", "engine", "evaluation")),
    *(f"{name}/**/*.py" for name in ("batching", "cache", "models", "runs")),
    *(f"runtime/{name}/*.py" for name in ("common", "datasets", "faces", "media")),
    *("runtime/overrides.py", "runtime/thresholds.py", "runtime/validation_scores.py"),
    *("registry.py", "structures.py"),
)
MMENGINE_REGISTRIES = mmengine_registry.HOOKS, mmengine_registry.OPTIMIZERS


def _read_sources(*patterns: str) -> frozenset[bytes]:
    files = (file for pattern in patterns for file in PACKAGE_DIRECTORY.glob(pattern))
    return frozenset(file.read_bytes() for file in files if file.is_file())


# Read at import: a later edit does not change the code that this process and its forks run.
TRAINING_SOURCES = _read_sources(*TRAINING_SOURCE_PATTERNS)
ADAPTATION_SOURCES = _read_sources("adaptation/**/*.py")


@cache
def _summarize_sources(sources: frozenset[bytes]) -> tuple[str, list[str]]:
    """Returns the digest of `sources` and the packages that they import. Parsing is cached."""
    content_hashes = sorted(hashlib.sha256(source).hexdigest() for source in sources)
    key = hash_values(sys.version, content_hashes)
    if not (summary := Cache("digests").get_text(key)):
        modules = [*map(parse_source, sources)]
        packages = {name.partition(".")[0] for module in modules for name in module.imports}
        module_digests = sorted({module.digest for module in modules})
        summary = json.dumps([hash_values(module_digests), sorted(packages)])
        with suppress(UserError):  # a read-only cache
            Cache("digests").put_text(key, summary)
    source_digest, package_names = json.loads(summary)
    return source_digest, package_names


def _iter_definitions(node: Any, keys: tuple[str, ...] = ()) -> Iterator[Any]:
    """Yields each class or function that the config holds, or names by `type`."""
    if isinstance(node, Mapping):
        if isinstance(name := node.get("type"), str):
            if factory := find_component(name, keys)[0]:
                yield factory
            else:
                for registry in (*REGISTRIES.values(), *MMENGINE_REGISTRIES):
                    if name in registry.module_dict:
                        yield registry.module_dict[name]
        for key, value in node.items():
            yield from _iter_definitions(value, (*keys, str(key)))
    elif isinstance(node, list | tuple):
        for index, value in enumerate(node):
            yield from _iter_definitions(value, (*keys, str(index)))
    elif inspect.isclass(node) or inspect.isfunction(node):
        yield node


def _is_importable(definition: Any) -> bool:
    """False for a definition in a script, a notebook or a config file."""
    module = sys.modules.get(definition.__module__)
    is_script = definition.__module__ in ("__main__", "__mp_main__", "builtins")
    return not is_script and bool(getattr(module, "__spec__", None))


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _describe_value(value: Any, module_names: set[str], visited: dict[int, Any]) -> Any:
    """Converts a definition without a module, and the globals that it reads, to plain data.

    Importable modules that it uses are added to `module_names`.
    """

    def describe_child(child: Any) -> Any:
        return _describe_value(child, module_names, visited)

    if isinstance(value, int | float | str | bytes | None):
        return repr(value)
    if isinstance(value, list | tuple):
        return [*map(describe_child, value)]
    if isinstance(value, set | frozenset):
        return sorted(str(describe_child(item)) for item in value)
    if isinstance(value, ModuleType):
        module_names.add(value.__name__)
        return value.__name__
    if id(value) in visited:
        return None
    if isinstance(value, dict):
        visited[id(value)] = value
        return {str(key): describe_child(item) for key, item in value.items()}
    if isinstance(value, property | staticmethod | classmethod):
        return describe_child(value.fget if isinstance(value, property) else value.__func__)
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return (
            describe_child(value.tolist()) if hasattr(value, "tolist") else type(value).__qualname__
        )
    if _is_importable(value):
        module_names.add(value.__module__)
        return value.__qualname__
    visited[id(value)] = value
    if inspect.isclass(value):
        members = {
            name: member
            for name, member in vars(value).items()
            if not name.startswith("__") or inspect.isfunction(member)
        }
        return describe_child([value.__qualname__, value.__bases__, members])
    code_objects = [*_iter_code_objects(value.__code__)]
    names = sorted({name for code in code_objects for name in code.co_names})
    constants = [
        constant
        for code in code_objects
        for constant in code.co_consts
        if constant is not value.__doc__
    ]
    variables = {name: value.__globals__[name] for name in names if name in value.__globals__}
    bytecode = [(code.co_code, code.co_names) for code in code_objects]
    defaults = value.__defaults__, value.__kwdefaults__
    closure = [cell.cell_contents for cell in value.__closure__ or ()]
    return describe_child([bytecode, constants, variables, defaults, closure])


def _hash_plugins(config: Mapping[str, Any], in_new_process: bool) -> dict[str, str]:
    imports = (config.get("custom_imports") or {}).get("imports") or ()
    module_names = {imports} if isinstance(imports, str) else {*imports}
    digests = {}
    for definition in _iter_definitions(config):
        if _is_importable(definition):
            module_names.add(definition.__module__)
        else:
            description = _describe_value(definition, module_names, {})
            digests[definition.__qualname__] = hash_values(description)
    # results.json records the versions of fastk's own dependencies separately.
    dependencies = _summarize_sources(TRAINING_SOURCES)[1]
    return digests | digest_modules(module_names, dependencies, from_disk=in_new_process)


def describe_code(
    config: Mapping[str, Any], in_new_process: bool = False, adapted_from: str | None = None
) -> dict[str, Any]:
    """Returns the `code` object of results.json: a `digest`, and the digests that it combines.

    Args:
        config: A resolved config.
        in_new_process: Describes the plugins on disk, even if this process imported older ones.
        adapted_from: For an adapted run, the code digest of its source run; "" if it has none.
    """
    code: dict[str, Any] = {"fastk": _summarize_sources(TRAINING_SOURCES)[0]}
    code["plugins"] = _hash_plugins(config, in_new_process)
    if adapted_from is not None:
        code["adaptation"] = hash_values(_summarize_sources(ADAPTATION_SOURCES)[0], adapted_from)
    return {"digest": hash_values(code), **code}


def list_code_changes(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Returns a line for fastk and for each plugin module whose digest differs."""
    if not recorded:
        return ["an earlier fastk, which recorded no code digest, started the run"]
    old = {"fastk": recorded.get("fastk"), **recorded.get("plugins", {})}
    new = {"fastk": current.get("fastk"), **current.get("plugins", {})}
    return [f"the code of {name} changed" for name in old | new if old.get(name) != new.get(name)]
