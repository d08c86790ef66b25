"""CCPE's knowledge-guided loss (Eq. 5)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class KnowledgeGuidedLoss(nn.Module):
    """Aligns the "learnable" prompt's feature with a linear map of the "inherent" one's.

    Both are [B, text_width]. The loss is one minus their mean cosine.

    Args:
        weight: Multiplies the loss.
    """

    reads = ("inherent", "learnable")

    def __init__(self, text_width: int, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight
        self.monitor = nn.Linear(text_width, text_width, bias=False)

    def forward(self, features: Features, batch: Batch) -> Tensor:
        target = self.monitor(features.text["inherent"])
        return self.weight * (1 - F.cosine_similarity(target, features.text["learnable"]).mean())
