"""Classification losses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class CrossEntropyLoss(nn.Module):
    """The cross-entropy of the logits [B, 2] and the labels [B] (CCPE, Eq. 8).

    Args:
        weight: Multiplies the loss.
    """

    reads = ("logits",)

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        return self.weight * F.cross_entropy(features.logits, batch.require("labels"))


@LOSSES.register_module()
class OneHotLoss(CrossEntropyLoss):
    """FoundPAD's loss: the mean binary cross-entropy of each of the two logits [B, 2].

    Args:
        weight: Multiplies the loss.
    """

    def forward(self, features: Features, batch: Batch) -> Tensor:
        live = batch.require("labels").float()
        targets = torch.stack([1 - live, live], dim=1)
        return self.weight * F.binary_cross_entropy_with_logits(features.logits, targets)
