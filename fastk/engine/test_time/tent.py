"""TENT (Wang et al., 2021): entropy minimisation of the normalisation layers' scales and shifts.

The paper adapts BatchNorm. LayerNorm, GroupNorm and RMSNorm are adapted here too, for ViTs.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fastk.common.device import enable_mixed_precision
from fastk.errors import UserError
from fastk.models.fas_model import FASModel
from fastk.registry import TEST_TIME_ADAPTERS
from fastk.structures import Batch

BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d)
NORM_TYPES = (*BATCH_NORM_TYPES, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def _find_norm_layers(model: FASModel) -> dict[str, nn.Module]:
    """Returns the normalisation layers of the backbone and the branches, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if name.startswith(("backbone.", "branches.")) and isinstance(module, NORM_TYPES)
    }


@TEST_TIME_ADAPTERS.register_module()
@dataclass(frozen=True)
class Tent:
    """Scores each batch, and then takes one SGD step on the mean entropy of its predictions.

    Attributes:
        lr: The learning rate. With 0, only BatchNorm's statistics adapt.
        momentum: SGD's momentum.
        batch_size: The maximum number of crops in a batch.
        order_seed: Seeds the order of the crops.
        batch_statistics: Whether BatchNorm uses each batch's statistics, and not the stored ones.
    """

    lr: float = 2.5e-4
    momentum: float = 0.9
    batch_size: int = 64
    order_seed: int = 0
    batch_statistics: bool = True

    def __post_init__(self) -> None:
        # With a maximum of 3 or more, no batch of a stream of several crops has a single crop.
        for name, minimum, expected_type, noun in (
            ("lr", 0, int | float, "a number"),
            ("momentum", 0, int | float, "a number"),
            ("batch_size", 3, int, "an integer"),
            ("order_seed", 0, int, "an integer"),
        ):
            value = getattr(self, name)
            if not (isinstance(value, expected_type) and value >= minimum):
                raise UserError(f"Tent's {name} is {noun} of at least {minimum}; not {value!r}.")

    def check(self, model: FASModel) -> None:
        """Raises if `model` has nothing to adapt."""
        if not any([*layer.parameters()] for layer in _find_norm_layers(model).values()):
            raise UserError(
                f"Tent adapts normalisation layers, and this {type(model.backbone).__name__} has "
                "none. Choose another backbone, or set protocol.test_time_adaptation=None."
            )

    def score_batches(self, model: FASModel, batches: Iterable[Batch]) -> Iterator[Tensor]:
        """Yields each batch's scores [B], from before the update on it. `model` is not changed."""
        parameters: dict[str, Tensor] = {}
        statistics: dict[str, Any] = {}  # BatchNorm without stored statistics uses the batch's
        for prefix, layer in _find_norm_layers(model).items():
            for name, parameter in layer.named_parameters(prefix, recurse=False):
                parameters[name] = parameter.detach().clone().requires_grad_()
            if self.batch_statistics and isinstance(layer, BATCH_NORM_TYPES):
                statistics |= dict.fromkeys([f"{prefix}.running_mean", f"{prefix}.running_var"])
        optimizer = torch.optim.SGD(parameters.values(), self.lr, self.momentum)
        for batch in batches:
            with torch.enable_grad(), enable_mixed_precision(batch.images.device):
                features = functional_call(model, parameters | statistics, (batch,))
                log_probabilities = features.logits.log_softmax(dim=1)
                entropy = -(log_probabilities.exp() * log_probabilities).sum(dim=1).mean()
            optimizer.zero_grad()
            entropy.backward(inputs=[*parameters.values()])
            optimizer.step()
            yield features.scores.detach()
