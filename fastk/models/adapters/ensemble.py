"""ViTAF's ensemble adapters (Huang et al., 2022). docs/methods/vitaf.md lists the differences."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones import Backbone
from fastk.registry import ADAPTERS

NORM_EPSILON = 1e-4  # relative to |h|^2; bounds the cosine's gradient when outputs are near zero


def _build_bottleneck(width: int, hidden: int, init_std: float) -> nn.Module:
    down, up = nn.Linear(width, hidden), nn.Linear(hidden, width)
    for layer in (down, up):
        nn.init.normal_(layer.weight, std=init_std)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(down, nn.GELU(), up)


class ParallelAdapters(nn.Module):
    """Several adapters h + Up(GELU(Down h)) on one residual branch.

    Args:
        summed: Sums the adapters' outputs instead of averaging them.
        computes_cosine: Sets `squared_cosine` in each training forward pass.
        cosine_with_skip: Whether the cosine includes the skip connection h.
    """

    def __init__(
        self,
        bottlenecks: Sequence[nn.Module],
        summed: bool,
        computes_cosine: bool,
        cosine_with_skip: bool,
    ) -> None:
        super().__init__()
        self.bottlenecks = nn.ModuleList(bottlenecks)
        self.summed = summed
        self.computes_cosine = computes_cosine
        self.cosine_with_skip = cosine_with_skip
        self.squared_cosine: Tensor | None = None

    def _compute_squared_cosine(self, h: Tensor, residuals: Sequence[Tensor]) -> Tensor:
        """Returns the squared cosine between adapter outputs, averaged over tokens and pairs."""
        h = h.float()
        if self.cosine_with_skip:
            outputs = [h + residual for residual in residuals]
        else:
            outputs = [residual.float() for residual in residuals]
        epsilon = NORM_EPSILON * h.detach().square().sum(dim=-1) + 1e-12
        squared_norms = [output.square().sum(dim=-1) + epsilon for output in outputs]
        squared_cosines = [
            (outputs[i] * outputs[j]).sum(dim=-1) ** 2 / (squared_norms[i] * squared_norms[j])
            for i, j in combinations(range(len(outputs)), 2)
        ]
        return torch.stack(squared_cosines).mean()

    def forward(self, h: Tensor) -> Tensor:
        residuals = [bottleneck(h) for bottleneck in self.bottlenecks]
        if self.training and self.computes_cosine:
            self.squared_cosine = self._compute_squared_cosine(h, residuals)
        count = len(residuals)
        total = sum(residuals[1:], start=residuals[0])
        return count * h + total if self.summed else h + total / count


@ADAPTERS.register_module()
class EnsembleAdapter(nn.Module):
    """Adds bottleneck adapters after a ViT block's attention and MLP. They keep tokens [B, N, W].

    Args:
        count: The number of parallel adapters on each residual branch.
        hidden: The bottleneck's width.
        blocks: The indices of the blocks to adapt. None means all.
        init_std: The standard deviation of the initial weights.
        summed: Sums the adapters with their skip connections, as the released code does,
            instead of averaging them.
        cosine_weight: The weight of the loss that decorrelates parallel adapters.
        cosine_with_skip: Whether that loss compares the outputs with their skip connections.
    """

    def __init__(
        self,
        backbone: Backbone,
        count: int = 2,
        hidden: int = 64,
        blocks: Sequence[int] | None = None,
        init_std: float = 2e-4,
        summed: bool = False,
        cosine_weight: float = 0.1,
        cosine_with_skip: bool = False,
    ) -> None:
        super().__init__()
        width = backbone.require_branches(self)
        self.block_indices = backbone.block_indices(blocks)
        if count < 1 or hidden < 1 or not self.block_indices:
            raise UserError(
                "EnsembleAdapter needs count >= 1, hidden >= 1 and at least one block; got "
                f"{count=}, {hidden=}, {blocks=}."
            )
        self.cosine_weight = cosine_weight
        computes_cosine = count > 1 and bool(cosine_weight)
        self.sites: Any = nn.ModuleList()
        for index in self.block_indices:
            for branch in backbone.branches:
                bottlenecks = [_build_bottleneck(width, hidden, init_std) for _ in range(count)]
                site = ParallelAdapters(bottlenecks, summed, computes_cosine, cosine_with_skip)
                self.sites.append(site)
                backbone.attach(site, index, branch)

    def loss(self) -> Tensor | None:
        """Returns the summed cosine loss of the last forward pass, and clears it."""
        terms = [site.squared_cosine for site in self.sites if site.squared_cosine is not None]
        for site in self.sites:
            site.squared_cosine = None
        return self.cosine_weight * torch.stack(terms).sum() if terms else None
