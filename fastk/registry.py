"""The registries and their contracts. docs/reference/components.md has the details."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

from mmengine.registry import Registry

from fastk.common.source_code import snapshot_imported_modules
from fastk.errors import UserError, suggest_name
from fastk.runtime.common.construction import construct_from_options, get_defaults, get_parameters
from fastk.runtime.faces.detector_types import DETECTOR_TYPES


def _is_builtin(component: Any) -> bool:
    return str(component.__module__).startswith("fastk.")


class ComponentRegistry(Registry):
    """A registry that builds only registered names. MMEngine's would import any dotted name.

    Args:
        name: The noun for a member in error messages.
        location: The module that registers the shipped members.
        required_attributes: The attributes that every member must have.
        config_key: The dotted pattern of the config keys that configure a member.
        supplied_arguments: The constructor arguments that fastk supplies.
        members: A dict to store the members in, if the runtime reads them too.
    """

    def __init__(
        self,
        name: str,
        location: str,
        required_attributes: tuple[str, ...],
        config_key: str = "",
        supplied_arguments: tuple[str, ...] = (),
        members: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(name, scope="fastk", locations=[location])
        self.required_attributes = required_attributes
        self.config_key = config_key
        self.supplied_arguments = supplied_arguments
        if members is not None:
            self._module_dict = members

    def _register_module(self, module: Any, module_name: Any = None, force: bool = False) -> None:
        """Lets a class replace its previous definition, as when a notebook cell is run again.

        A plugin takes precedence over a built-in of the same name, which may be the newer one.
        """
        name = str(module_name or module.__name__)
        existing = self.module_dict.get(name)
        if not _is_builtin(module):
            snapshot_imported_modules()
        if existing and _is_builtin(module) != _is_builtin(existing) and not force:
            warnings.warn(f"A plugin's {self.name} {name} replaces fastk's own.", stacklevel=2)
            force = True
            if _is_builtin(module):
                module = existing
        is_redefinition = repr(existing) == repr(module)
        super()._register_module(module, module_name or name, force or is_redefinition)

    def list_names(self) -> list[str]:
        """Imports the built-in members, and returns every member's name in sorted order."""
        # MMEngine's `import_from_location` logs, and its logger imports torch.
        for location in self._locations:
            import_module(location)
        return sorted(self.module_dict)

    def get(self, key: str) -> Callable[..., Any]:
        """Returns the class or function named `key`. Raises UserError if there is none."""
        if key not in self.list_names():
            raise UserError(
                f"No {self.name} is named '{key}'. {suggest_name(str(key), self.list_names())} "
                "A plugin is loaded by `custom_imports`, by --import, or in Python by `import`."
            )
        return self.module_dict[key]

    def get_factory(self, config: Mapping[str, Any]) -> Callable[..., Any]:
        """Returns the class or function that `config["type"]` names."""
        if not isinstance(config, Mapping) or "type" not in config:
            raise UserError(f"A {self.name} is configured as dict(type=...), not as {config!r}.")
        return self.get(config["type"])

    def get_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `config` with defaults filled in, so equal components get equal cache keys."""
        return get_defaults(self.get_factory(config)) | {**config}

    def _expand_library_type(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Rewrites the type `mmpretrain.X` as `mmpretrain`, with the `name` X and X's `options`."""
        type_name = config.get("type") if isinstance(config, Mapping) else None
        library, _, name = str(type_name).partition(".")
        if not name or library not in self.list_names():
            return config
        wrapper_keys = {"type", *get_parameters(self.get(library))} - {"name", "options"}
        options = {key: value for key, value in config.items() if key not in wrapper_keys}
        wrapper_config = {key: value for key, value in config.items() if key in wrapper_keys}
        return wrapper_config | {"type": library, "name": name, "options": options}

    def build(self, config: Mapping[str, Any], **context: Any) -> Any:
        """Builds a component, passing it each item of `context` that its constructor names."""
        config = self._expand_library_type(config)
        factory = self.get_factory(config)
        options = {key: value for key, value in config.items() if key != "type"}
        component = construct_from_options(factory, options, **context)
        if missing := [name for name in self.required_attributes if not hasattr(component, name)]:
            raise UserError(f"{config['type']} is no {self.name}: it lacks {', '.join(missing)}.")
        return component


MODEL_ARGUMENTS = (
    "backbone",
    "width",
    "text_encoder",
    "text_width",
    "num_domains",
    "attack_names",
    "modalities",
)

# `read()` -> Sample records, without decoding any file. A subclass of Reader.
DATASETS = ComponentRegistry(
    "dataset", "fastk.data.readers", ("read", "caveats"), "protocol.datasets.*", ("data_root",)
)
# `detect(image)`: uint8 RGB [H, W, 3] -> Face records. Called from several threads at once.
FACE_DETECTORS = ComponentRegistry(
    "face detector",
    "fastk.runtime.faces.detectors",
    ("detect",),
    "protocol.crop.detector",
    members=DETECTOR_TYPES,
)
# `caption(crops)` -> one sentence for each crop. Called once for each split.
CAPTIONERS = ComponentRegistry(
    "captioner", "fastk.data.captioners", ("caption", "check"), "captioner", ("device",)
)
# Images [B, 3, H, W] in 0..1 -> the same, with random numbers drawn on the images' device.
# With `relabels = True`: (images, labels [B], attacks [B]) -> all three.
# `acts_on` is "colour", "sensors" or "all": which planes it receives as further channels.
AUGMENTATIONS = ComponentRegistry(
    "augmentation", "fastk.data.augment", ("forward",), "augment.pipelines.*.*"
)

# Images [B, 3, H, W] -> the pooled feature [B, width], and on request any block's output.
# A subclass of Backbone. One that reads several modalities defines `forward_modalities`.
BACKBONES = ComponentRegistry(
    "backbone",
    "fastk.models.backbones",
    ("segments", "width", "input_size"),
    "model.backbone",
    ("modalities",),
)

# The constructor of an adapter, prompt generator, head or loss receives whichever arguments of
# MODEL_ARGUMENTS it names, such as `num_domains`. The last three list their inputs in `reads`:
# "image", "views", "tokens", "blocks.N", "captions" or "step". Heads and losses may also read a
# prompt by its name.

# Attaches itself to the backbone blocks in its `block_indices`. May have a method `loss()`.
ADAPTERS = ComponentRegistry(
    "adapter", "fastk.models.adapters", ("block_indices",), "model.adapters.*", MODEL_ARGUMENTS
)
# (Features, Batch) -> a Prompt of tokens [B, L], or with `per_class`, [..., 2, sentences, L].
# It may return the text feature instead.
PROMPT_GENERATORS = ComponentRegistry(
    "prompt generator", "fastk.models.prompts", ("reads",), "model.prompts.*", MODEL_ARGUMENTS
)
# Features -> logits [B, 2]: spoof, live. May store the tensors named in `makes` in Features.made.
FUSION_HEADS = ComponentRegistry(
    "fusion head", "fastk.models.heads", ("reads",), "model.head", MODEL_ARGUMENTS
)
# Several [B, width] features -> one. Fusion heads are made of these.
FUSIONS = ComponentRegistry(
    "fusion", "fastk.models.heads", ("width",), supplied_arguments=("widths",)
)
# (Features, Batch) -> a scalar, or a dict of named scalar terms. It may also read "logits",
# "view_logits" and any name in another component's `makes`. Its constructor may name `head`.
LOSSES = ComponentRegistry(
    "loss", "fastk.models.losses", ("reads",), "model.losses.*", (*MODEL_ARGUMENTS, "head")
)

# `sample(labels, domains, batch_size, steps, seed)` -> crop indices [len(steps), batch_size].
SAMPLERS = ComponentRegistry("sampler", "fastk.data.samplers", ("sample",), "train_cfg.sampler")
# `run(trainer, batch)` updates the model, and returns named scalars that include "loss".
STEPS = ComponentRegistry("step", "fastk.engine.steps", ("run",), "train_cfg.step")
# `score_batches(model, batches)` yields each batch's scores [B] while it adapts a temporary copy of
# some weights. The engine cuts each target into batches by its `batch_size` and `order_seed`.
TEST_TIME_ADAPTERS = ComponentRegistry(
    "test-time adapter",
    "fastk.engine.test_time.tent",
    ("score_batches", "batch_size", "order_seed"),
    "protocol.test_time_adaptation",
)

# `evaluate(scores, threshold)` -> named metrics.
EVALUATORS = ComponentRegistry(
    "evaluator", "fastk.evaluation.evaluators", ("evaluate",), "evaluators.*"
)

REGISTRIES: dict[str, ComponentRegistry] = {
    name: value for name, value in vars().copy().items() if isinstance(value, Registry)
}


def _find_registries(keys: Sequence[str]) -> list[ComponentRegistry]:
    """Returns the registries whose members may be configured at the config path `keys`."""
    registries = []
    for registry in REGISTRIES.values():
        pattern = registry.config_key.split(".")
        if len(keys) >= len(pattern) and all(map(fnmatchcase, keys, pattern, strict=False)):
            is_nested = len(keys) > len(pattern)
            registries = list(REGISTRIES.values()) if is_nested else [registry]
    return registries


def find_component(
    name: object, keys: Sequence[str]
) -> tuple[Callable[..., Any] | None, Sequence[str]]:
    """Returns a component's factory and the arguments that fastk supplies to it, or (None, ()).

    Args:
        name: The value of `type`. Inside another component's options, it is resolved only if
            exactly one registry has it.
        keys: The path of the component's dict in the config, such as ("model", "head").
    """
    if not isinstance(name, str):
        return None, ()
    matches = [registry for registry in _find_registries(keys) if name in registry.list_names()]
    if len(matches) != 1:
        return None, ()
    return matches[0].get(name), matches[0].supplied_arguments
