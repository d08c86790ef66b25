"""The feature-wise transformation of ViTAF, after Tseng et al. (2020)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.models.backbones import Backbone
from fastk.registry import ADAPTERS

SOFTPLUS_BETA = 100


class RandomAffine(nn.Module):
    """In training, applies a random scale and shift to each channel."""

    def __init__(self, width: int, gamma: float, beta: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), float(gamma)))
        self.beta = nn.Parameter(torch.full((width,), float(beta)))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        scale = torch.randn_like(self.gamma) * F.softplus(self.gamma, SOFTPLUS_BETA)
        shift = torch.randn_like(self.beta) * F.softplus(self.beta, SOFTPLUS_BETA)
        return (1 + scale) * x + shift


@ADAPTERS.register_module()
class FeatureWiseTransform(nn.Module):
    """Randomly scales and shifts each channel of tokens [B, N, W], equally for the whole batch.

    The noise's standard deviations are parameters. It is active only while it is trainable.

    Args:
        gamma: The initial standard deviation of the scale, before a softplus.
        beta: The initial standard deviation of the shift, before a softplus.
        blocks: The indices of the blocks whose output is changed. None means all.
    """

    def __init__(
        self,
        backbone: Backbone,
        gamma: float = 0.3,
        beta: float = 0.5,
        blocks: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        width = backbone.require_tokens(self)
        self.block_indices = backbone.block_indices(blocks)
        self.layers = nn.ModuleList(RandomAffine(width, gamma, beta) for _ in self.block_indices)
        for index, layer in zip(self.block_indices, self.layers, strict=True):
            backbone.attach(layer, index)
