"""One stage's optimizer: parameter groups, gradient clipping and the learning rate schedule."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import ceil
from typing import Any

import torch
from mmengine.logging import MMLogger
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIMIZERS
from more_itertools import map_reduce
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from fastk.common.patching import patch_attribute
from fastk.errors import UserError, suggest_name
from fastk.runtime.common.construction import construct_from_options, get_parameters

Options = Mapping[str, Any]
PARAMWISE_KEYS = {"custom_keys", "bias_lr_mult", "bypass_duplicate"}
PARAMWISE_KEYS |= {f"{kind}_decay_mult" for kind in ("bias", "norm", "dwconv", "flat")}


def _build_by_type(
    kind: str, classes: Mapping[str, Any], config: Options, first_argument: Any, **defaults: Any
) -> Any:
    """Builds the class in `classes` that `config["type"]` names. `kind` is for error messages."""
    options = {**config}
    name = str(options.pop("type", None))
    factory = classes.get(name)
    if not isinstance(factory, type):
        class_names = (key for key, value in classes.items() if isinstance(value, type))
        raise UserError(f"No {kind} is named '{name}'. {suggest_name(name, class_names)}")
    try:
        first_parameter = next(iter(get_parameters(factory)))
        return construct_from_options(
            factory, options, **{first_parameter: first_argument}, **defaults
        )
    except UserError as error:
        advice = f"To replace an inherited {kind}, put _delete_=True in its dict."
        raise UserError(f"{error} {advice}") from None
    except (TypeError, ValueError) as error:
        raise UserError(f"Invalid options for {name}: {error}") from None


@contextmanager
def _suppress_mmengine_log() -> Iterator[None]:
    def reject_record(record: object) -> bool:
        return False

    logger = MMLogger.get_current_instance()
    logger.addFilter(reject_record)
    try:
        yield
    finally:
        logger.removeFilter(reject_record)


def build_parameter_groups(model: nn.Module, optimizer: Options, paramwise: Options) -> list[Any]:
    """Returns groups by MMEngine's rules, merging equal ones so that fused kernels stay batched."""
    if unknown := sorted(paramwise.keys() - PARAMWISE_KEYS):
        raise UserError(
            f"paramwise_cfg has no '{unknown[0]}'. {suggest_name(unknown[0], PARAMWISE_KEYS)}"
        )
    for key in paramwise.get("custom_keys", ()):
        if not any(key in name for name, _ in model.named_parameters()):
            hint = suggest_name(key, dict(model.named_modules()))
            raise UserError(f"No parameter's name contains the custom key '{key}'. {hint}")
    parameter_options: list[dict[str, Any]] = []
    constructor_module = sys.modules[DefaultOptimWrapperConstructor.__module__]
    try:
        # MMEngine logs every parameter. If mmcv is installed, it also calls pkgutil.find_loader,
        # which Python 3.14 removed, and has no option to skip that.
        with (
            _suppress_mmengine_log(),
            patch_attribute(constructor_module, "mmcv_full_available", lambda: False),
        ):
            constructor = DefaultOptimWrapperConstructor(
                {"optimizer": {**optimizer}}, {**paramwise}
            )
            constructor.add_params(parameter_options, model)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"paramwise_cfg needs dicts of multipliers, and an optimizer that sets the lr and "
            f"weight_decay which they multiply: {error}"
        ) from None
    settings = {options.pop("params")[0]: options for options in parameter_options}
    groups = map_reduce(settings, lambda parameter: repr(settings[parameter])).values()
    return [{**settings[parameters[0]], "params": parameters} for parameters in groups]


def _build_gradient_clipper(parameters: list[nn.Parameter], options: Options) -> Callable[[], Any]:
    """The options are MMEngine's: `max_norm`, or with `type="value"`, `clip_value`."""
    options = {**options}
    functions: dict[str, Any] = {
        "norm": nn.utils.clip_grad_norm_,
        "value": nn.utils.clip_grad_value_,
    }
    clip_type = options.pop("type", "norm")
    if clip_type not in functions:
        raise UserError(f"train_cfg.clip_grad.type must be 'norm' or 'value', not {clip_type!r}.")
    return lambda: construct_from_options(functions[clip_type], options, parameters=parameters)


class Optimization:
    """One stage's optimizer, gradient clipping and learning rate schedule.

    Args:
        model: Its parameters with `requires_grad` are optimized.
        step_count: The stage's length.
        optimizer: The config of a class in `torch.optim` or in MMEngine's registry.
        paramwise: MMEngine's `paramwise_cfg`.
        clip_grad: MMEngine's `clip_grad`.
        scheduler: The config of a torch scheduler. It starts after the warm-up, and by default
            lasts until `step_count`. With `by_epoch=True` it steps once per epoch.
        warmup: The number of steps over which the learning rate rises linearly.
        steps_per_epoch: The length of an epoch.
    """

    def __init__(
        self,
        model: nn.Module,
        step_count: int,
        optimizer: Options,
        paramwise: Options | None,
        clip_grad: Options | None,
        scheduler: Options | None,
        warmup: int,
        steps_per_epoch: float,
    ) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = self.parameters
        if paramwise:
            groups = build_parameter_groups(model, optimizer, paramwise)
        type_name = str(optimizer.get("type"))
        scoped_classes = {type_name: OPTIMIZERS.get(type_name)} if "." in type_name else {}
        classes = {**OPTIMIZERS.module_dict, **scoped_classes, **vars(torch.optim)}
        self.optimizer: Optimizer = _build_by_type(
            "optimizer", classes, optimizer, groups, fused=True
        )
        parameter_names = {parameter: name for name, parameter in model.named_parameters()}
        self.group_descriptions = [
            f"lr {group.get('lr')}, weight decay {group.get('weight_decay', 0)}: "
            f"{len(group['params'])} tensors, such as {parameter_names[group['params'][0]]}"
            for group in self.optimizer.param_groups
        ]
        self._clipper = _build_gradient_clipper(self.parameters, clip_grad) if clip_grad else None
        self.warmup = warmup
        self._steps_after_warmup = max(step_count - warmup, 1)
        self.stateful: dict[str, Any] = {"optimizer": self.optimizer}
        scheduler = {**(scheduler or {})}
        self._scheduler_period = steps_per_epoch if scheduler.pop("by_epoch", False) else 1
        if scheduler:
            length = ceil(self._steps_after_warmup / self._scheduler_period)
            lengths = {"T_max": length, "total_steps": length}
            self.stateful["scheduler"] = _build_by_type(
                "scheduler", vars(lr_scheduler), scheduler, self.optimizer, **lengths
            )
        self._base_rates = [group.get("lr") for group in self.optimizer.param_groups]
        self.update_learning_rates(0)

    def clip_gradients(self) -> None:
        """Clips the gradients in place, if `clip_grad` is set."""
        if self._clipper:
            self._clipper()

    def update_learning_rates(self, completed_steps: int) -> None:
        """Sets the learning rates for the step that follows `completed_steps` of the stage."""
        if completed_steps < self.warmup:
            for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
                group["lr"] = rate * (completed_steps + 1) / self.warmup
        elif completed_steps > self.warmup and "scheduler" in self.stateful:
            scheduled_steps = completed_steps - self.warmup
            previous_period = int((scheduled_steps - 1) / self._scheduler_period)
            current_period = int(scheduled_steps / self._scheduler_period)
            with warnings.catch_warnings(action="ignore"):  # a step need not use the optimizer
                for _ in range(previous_period, current_period):
                    self.stateful["scheduler"].step()

    def validate_settings(self) -> None:
        """Runs one update and the whole schedule. With no gradients, it changes no weight."""
        self.clip_gradients()
        try:
            self.optimizer.step()
        except TypeError as error:
            raise UserError(f"train_cfg.optimizer: step() needs arguments: {error}") from None
        try:
            for step in range(self._steps_after_warmup):
                self.update_learning_rates(self.warmup + step + 1)
        except (TypeError, ValueError) as error:
            raise UserError(f"train_cfg.scheduler: step() failed: {error}") from None
