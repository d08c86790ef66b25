"""`train_cfg`: the stages of training, and the settings of each."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from math import ceil
from typing import Any

from torch import nn

from fastk.engine.distributed import ranks
from fastk.engine.optimizer import Optimization
from fastk.errors import UserError
from fastk.models.fas_model import FASModel, is_frozen
from fastk.models.heads.similarity import SimilarityHead
from fastk.registry import SAMPLERS, STEPS
from fastk.runtime.common.construction import construct_from_options

Options = Mapping[str, Any] | None
MIN_COUNTS = {"steps": 0, "warmup": 0, "accumulate": 1, "val_interval": 1, "log_interval": 1}
DICT_OPTIONS = ("scheduler", "paramwise_cfg", "clip_grad", "step", "sampler")


def _require_count(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int) or value < minimum:
        raise UserError(
            f"In train_cfg, {name} must be an integer of at least {minimum}, not {value!r}."
        )


@dataclass(frozen=True)
class Stage:
    """One stage of training: the keys of `train_cfg`, overridden by the stage's.

    `batch_size` is an image count, or `dict(per_domain=N)` for N live and N spoof per domain.
    A step averages the gradients of `accumulate` batches from each process.
    """

    name: str
    trainable: Sequence[str]
    optimizer: Mapping[str, Any]
    batch_size: int | Mapping[str, int]
    steps: int | None = None
    epochs: float | None = None  # replaces `steps`
    scheduler: Options = None
    paramwise_cfg: Options = None
    clip_grad: Options = None
    warmup: int | None = None
    step: Options = None
    sampler: Options = None
    val_interval: int = 100
    log_interval: int = 50
    checkpoint_seconds: float = 300
    accumulate: int = 1
    capture: bool = True
    compile: bool | None = None
    bypass_adapters: bool = False  # in training steps; validation scores the whole model

    def __post_init__(self) -> None:
        if isinstance(self.batch_size, Mapping):
            _require_count("batch_size.per_domain", self.batch_size.get("per_domain"), 1)
        else:
            _require_count("batch_size", self.batch_size, 2)
        for name, minimum in MIN_COUNTS.items():
            _require_count(name, getattr(self, name) or 0, minimum)
        for name in DICT_OPTIONS:
            value = getattr(self, name)
            if not isinstance(value, Mapping | None):
                raise UserError(f"train_cfg.{name} must be a dict, not {value!r}.")
        length = self.steps if self.epochs is None else self.epochs
        if not isinstance(length, int | float) or length < 0:
            raise UserError(
                f"Stage '{self.name}' needs a non-negative `steps` or `epochs`, not {length!r}."
            )

    @property
    def has_steps(self) -> bool:
        return bool(self.steps if self.epochs is None else self.epochs)

    def get_batch_size(self, domain_count: int) -> int:
        """Returns the number of images in one step, summed over accumulated batches and ranks."""
        if isinstance(self.batch_size, int):
            local_batch_size = self.batch_size
        else:
            local_batch_size = 2 * self.batch_size["per_domain"] * domain_count
        return local_batch_size * self.accumulate * ranks.get_world_size()

    def count_steps(self, crop_count: int, domain_count: int) -> int:
        """Returns the stage's length in steps, for a training split of this size."""
        if self.epochs is None:
            return self.steps or 0
        return ceil(self.epochs * crop_count / self.get_batch_size(domain_count))

    def build_step(self) -> Any:
        return STEPS.build({"type": "GradientStep", **(self.step or {})})

    def build_sampler(self) -> Any:
        return SAMPLERS.build({"type": "BalancedSampler", **(self.sampler or {})})

    def build_optimization(
        self, model: nn.Module, step_count: int, steps_per_epoch: float = 1
    ) -> Optimization:
        return Optimization(
            model,
            step_count,
            optimizer=self.optimizer,
            paramwise=self.paramwise_cfg,
            clip_grad=self.clip_grad,
            scheduler=self.scheduler,
            warmup=self.warmup or 0,
            steps_per_epoch=steps_per_epoch,
        )


def build_stages(train_cfg: Mapping[str, Any]) -> list[Stage]:
    """Returns the stages. A stage's dict option extends the shared one, unless it has a `type`."""
    shared_options = {**train_cfg}
    stage_configs = shared_options.pop("stages", None) or {}
    stages = []
    for name, stage_options in stage_configs.items():
        if stage_options is None:
            continue
        options = {**shared_options, **stage_options}
        for key, value in stage_options.items():
            shared_value = shared_options.get(key)
            are_dicts = isinstance(value, Mapping) and isinstance(shared_value, Mapping)
            if are_dicts and "type" not in value:
                options[key] = {**shared_options[key], **value}
        stages.append(construct_from_options(Stage, options, name=name))
    _require_count("the number of stages", len(stages), 1)
    return stages


def get_trainable_parameters(stages: Sequence[Stage], model: FASModel) -> dict[str, nn.Parameter]:
    """Returns the parameters that any of `stages` trains, by name.

    Leaves `requires_grad` in `model` set for the last stage.
    """
    parameters: dict[str, nn.Parameter] = {}
    for stage in stages:
        model.set_trainable(stage.trainable)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameters[name] = parameter
    return parameters


def list_untrained_components(
    stages: Sequence[Stage], model: FASModel, loaded_names: Set[str]
) -> list[str]:
    """Returns the components with random weights that are neither trained nor in `loaded_names`."""
    trained_or_loaded = {*get_trainable_parameters(stages, model), *loaded_names}
    if not any(stage.has_steps for stage in stages):
        return []
    kinds = ("adapters", "prompts", "losses")
    component_names = [f"{kind}.{name}" for kind in kinds for name in getattr(model, kind)]
    untrained_names = []
    for name in (*component_names, "head"):
        component = model.get_submodule(name)
        if getattr(component, "pretrained", False):
            continue
        parameter_names = {key for key, _ in component.named_parameters(name)}
        if parameter_names and parameter_names.isdisjoint(trained_or_loaded):
            untrained_names.append(name)
    return untrained_names


def _check_bypass(stage: Stage, model: FASModel) -> None:
    attached = model.backbone.get_attached_adapters()
    for name, adapter in model.adapters.items():
        prefix = f"Stage '{stage.name}' has bypass_adapters=True, but adapters.{name}"
        if not is_frozen(adapter):
            raise UserError(f"{prefix} is trainable in it. Remove it from `trainable`.")
        outputs = getattr(adapter, "makes", ())
        if outputs or attached.isdisjoint(adapter.modules()):
            raise UserError(
                f"{prefix} cannot be bypassed: it has `makes`, or does not use backbone.attach."
            )


def _check_required_steps(stage: Stage, step: object, model: FASModel) -> None:
    for name, loss in model.losses.items():
        required_step = getattr(loss, "required_step", None)
        if required_step and required_step not in {cls.__name__ for cls in type(step).__mro__}:
            raise UserError(
                f"model.losses.{name} needs train_cfg.step.type={required_step} or a subclass, "
                f"but stage '{stage.name}' has {type(step).__name__}."
            )


def check_stages(stages: Sequence[Stage], model: FASModel, loaded_names: Set[str]) -> None:
    """Validates `stages` against `model`, before any captioning or training starts."""
    if "head" in list_untrained_components(stages, model, loaded_names):
        raise UserError("The head would stay random. Add 'head' to a stage's `trainable`.")
    if isinstance(model.head, SimilarityHead) and not model.head.pretrained:
        trained = get_trainable_parameters([stage for stage in stages if stage.has_steps], model)
        if "head.projection.weight" not in {*trained, *loaded_names}:
            raise UserError(
                "head.projection would stay random. Train 'head' in a stage with steps."
            )
    for stage in stages:
        model.set_trainable(stage.trainable)
        if stage.has_steps:
            if is_frozen(model):
                raise UserError(f"Stage '{stage.name}' has steps but no parameter to train.")
            if not model.losses:
                raise UserError("There are steps to train, but model.losses is empty.")
            if stage.bypass_adapters:
                _check_bypass(stage, model)
            stage.build_sampler()
            step = stage.build_step()
            if hasattr(step, "check"):
                step.check(model)
            _check_required_steps(stage, step, model)
            # A length in epochs is unknown until the data is prepared, so test two steps.
            step_count = stage.steps if stage.epochs is None else None
            stage.build_optimization(model, step_count or 2).validate_settings()
