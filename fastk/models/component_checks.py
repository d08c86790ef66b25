"""Checks that the components of a `FASModel` fit each other and the training batches."""

import re
from collections.abc import Mapping, Set
from typing import Any

from torch import nn

from fastk.errors import UserError
from fastk.registry import ComponentRegistry
from fastk.runtime.common.construction import get_parameters
from fastk.structures import PIXEL_TARGET

COMMON_INPUTS = {"image", "views", "tokens", "captions", "step"}  # any component may read these
BLOCK_PATTERN = re.compile(r"blocks\.(-?\d+)")


def reject_text_components(registry: ComponentRegistry, *configs: Mapping[str, Any] | None) -> None:
    """Raises if a component's constructor needs the text encoder, in a model without prompts."""
    for config in filter(None, configs):
        parameters = get_parameters(registry.get_factory(config))
        injected_names = parameters.keys() - registry.get_settings(config).keys()
        if injected_names & {"text_encoder", "text_width"}:
            raise UserError(f"{config['type']} reads text, but model.prompts is empty.")


def _check_component_inputs(component: Any, available: Set[str], prompts: nn.ModuleDict) -> None:
    """Raises if `component` reads a name that is not `available`, or the wrong kind of prompt."""
    kinds = {True: "for each class", False: "for each image"}
    expects_per_class = getattr(component, "per_class", False)
    for name in component.reads:
        if name not in available and not BLOCK_PATTERN.fullmatch(name):
            raise UserError(
                f"{type(component).__name__} reads '{name}', which is not available to it in this "
                "model. Add a prompt of that name or a component that makes it, or remove "
                f"{type(component).__name__}."
            )
        if name in prompts and getattr(prompts[name], "per_class", False) != expects_per_class:
            raise UserError(
                f"{type(component).__name__} reads a prompt {kinds[expects_per_class]}, but "
                f"'{name}' is one {kinds[not expects_per_class]}."
            )


def _list_components(model: Any) -> list[Any]:
    return [*model.adapters.values(), *model.prompts.values(), model.head, *model.losses.values()]


def check_ownership(model: Any) -> None:
    """Raises if a loss term's name, or a shared module, belongs to two components of `model`."""
    if duplicate_names := model.losses.keys() & model.adapters.keys():
        raise UserError(
            f"A loss and an adapter are both named '{duplicate_names.pop()}'. Rename one."
        )
    for name in ("backbone", "text_encoder", "head"):
        shared = getattr(model, name, None)
        for component in _list_components(model):
            if component is not shared and shared in component.modules():
                raise UserError(
                    f"{type(component).__name__} keeps the {name} as an attribute, so training "
                    f"it would also train the {name}. Keep it inside a tuple, or not at all."
                )


def collect_reads(model: Any) -> set[str]:
    """Returns all the names that the components of `model` read. Raises if one is not available."""
    head_inputs = COMMON_INPUTS | model.prompts.keys() | model.branches.keys()
    head_inputs.update(getattr(model.backbone, "makes", ()))
    loss_inputs = head_inputs | {"logits", "view_logits", "unlabeled", PIXEL_TARGET}
    for component in _list_components(model):
        loss_inputs.update(getattr(component, "makes", ()))
    inputs_by_component = [
        *((prompt, COMMON_INPUTS) for prompt in model.prompts.values()),
        (model.head, head_inputs),
        *((loss, loss_inputs) for loss in model.losses.values()),
    ]
    reads: set[str] = set()
    for component, available in inputs_by_component:
        _check_component_inputs(component, available, model.prompts)
        if "tokens" in component.reads:
            model.backbone.require_tokens(component)
        reads.update(component.reads)
    block_reads = sorted(name for name in reads if name == "tokens" or BLOCK_PATTERN.match(name))
    if block_reads and hasattr(model.backbone, "forward_modalities"):
        raise UserError(
            f"A component reads '{block_reads[0]}', but {type(model.backbone).__name__} gives only "
            "its pooled feature and the tensors in its `makes`."
        )
    return reads


def check_loss_requirements(losses: Mapping[str, Any], view_count: int, domain_count: int) -> None:
    """Raises if a loss needs more than `view_count` views, or fewer than `domain_count` domains."""
    for name, loss in losses.items():
        if getattr(loss, "views", 1) > view_count:
            raise UserError(
                f"{type(loss).__name__} needs {loss.views} views of each image, and "
                f"augment.pipelines makes {view_count}."
            )
        if getattr(loss, "domains", domain_count) < domain_count:
            raise UserError(
                f"There are {domain_count} domains, but model.losses.{name}.domains="
                f"{loss.domains}. Increase it."
            )
