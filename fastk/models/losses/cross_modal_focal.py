"""CMFL's loss (George and Marcel, 2021). docs/methods/cmfl.md lists the differences."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones.streams import stack_modalities
from fastk.registry import LOSSES
from fastk.structures import Batch, Features

EPSILON = 1e-12


@LOSSES.register_module()
class CrossModalFocalLoss(nn.Module):
    """The mean of -(1 - w)^gamma log p over each sample's present modalities; w = 2pq^2 / (p + q).

    p is the probability that a modality's head gives the true class. q is the mean of the other
    present modalities' probabilities, or zero if there are none.

    Args:
        gamma: The exponent. With 0, this is the cross-entropy.
        weight: Multiplies the loss.
    """

    reads = ("modality_scores",)

    def __init__(self, modalities: Sequence[str], gamma: float = 3.0, weight: float = 0.5) -> None:
        super().__init__()
        if gamma < 0:
            raise UserError(f"CrossModalFocalLoss has {gamma=}; expected at least 0.")
        self.modalities = modalities
        self.gamma = gamma
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        present = stack_modalities(features.present, self.modalities).float()
        present_count = present.sum(dim=1, keepdim=True)
        signs = 2 * batch.require("labels")[:, None] - 1
        log_p = F.logsigmoid(signs * features.made["modality_scores"])
        p = log_p.exp() * present
        q = (p.sum(dim=1, keepdim=True) - p) / (present_count - 1).clamp(min=1)
        w = q * 2 * p * q / (p + q).clamp(min=EPSILON)
        losses = -((1 - w).clamp(min=EPSILON) ** self.gamma) * log_p
        return self.weight * (losses * present / present_count).sum(dim=1).mean()
