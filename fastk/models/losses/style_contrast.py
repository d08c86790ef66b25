"""SSAN's contrastive loss on shuffled styles (Wang et al., 2022)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class StyleContrastLoss(nn.Module):
    """Shuffles styles in a batch. A feature should change only if the style's class differs.

    Args:
        weight: Multiplies the loss.
    """

    reads = ("content", "style", "assembled")

    def __init__(self, head: Any, weight: float = 1.0) -> None:
        super().__init__()
        self._head = (head,)
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        labels = batch.require("labels")
        made = features.made
        permutation = torch.rand(len(labels), device=labels.device).argsort()
        shuffled = self._head[0].assemble_features(made["content"], made["style"][permutation])
        cosines = F.cosine_similarity(made["assembled"].detach(), shuffled.float())
        return self.weight * torch.where(labels == labels[permutation], -cosines, cosines).mean()
