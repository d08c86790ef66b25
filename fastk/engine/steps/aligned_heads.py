"""SA-FAS's step (Sun et al., 2023), which aligns the domains' hyperplanes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastk.engine.steps.gradient import GradientStep
from fastk.engine.steps.trainer import Trainer
from fastk.errors import UserError
from fastk.models.heads import DomainHeads
from fastk.registry import STEPS
from fastk.structures import Batch


@STEPS.register_module()
class AlignedHeadsStep(GradientStep):
    """After the gradient step, rotates each of `DomainHeads` towards the least similar head.

    Args:
        start: The stage's epoch, from 0, at which alignment starts.
        rate: The other head's interpolation weight in the new direction.
    """

    def __init__(self, start: float = 20, rate: float = 0.005) -> None:
        self.start = start
        self.rate = rate

    def check(self, model: Any) -> None:
        if not isinstance(model.head, DomainHeads):
            raise UserError(
                "AlignedHeadsStep needs model.head.type=DomainHeads, "
                f"not {type(model.head).__name__}."
            )

    def run(self, trainer: Trainer, batch: Batch) -> dict[str, Tensor]:
        losses = super().run(trainer, batch)
        weights = trainer.model.head.classifiers.weight  # (domains, width)
        if trainer.epoch >= self.start and weights.requires_grad:
            with torch.no_grad():
                directions = F.normalize(weights)
                least_similar = (directions @ directions.T).argmin(dim=1)
                aligned = directions.lerp(directions[least_similar], self.rate)
                weights.copy_(F.normalize(aligned) * weights.norm(dim=1, keepdim=True))
        return losses
