"""S-Adapter (Cai et al., 2024). docs/methods/s_adapter.md lists the differences."""

from collections.abc import Sequence
from math import isqrt
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import quick_gelu
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones import Backbone
from fastk.models.central_difference import convolve_central_difference
from fastk.registry import ADAPTERS


class TokenHistogram(nn.Module):
    """Adds to a branch's output the local histogram of its input's central differences."""

    reads_input = True

    def __init__(self, width: int, hidden: int, theta: float) -> None:
        super().__init__()
        self.theta = theta
        self.stores_patch_tokens = False
        self.made: dict[str, Tensor] = {}
        self.down = nn.Linear(width, hidden)
        self.up = nn.Linear(hidden, width)
        nn.init.xavier_uniform_(self.down.weight)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)
        self.kernel = nn.Parameter(nn.init.dirac_(torch.empty(hidden, hidden, 3, 3)))
        self.centres = nn.Parameter(torch.zeros(hidden, 1, 1))
        self.sharpness = nn.Parameter(torch.ones(hidden, 1, 1))
        self.dropout = nn.Dropout(0.1)

    def forward(self, output: Tensor, branch_input: Tensor) -> Tensor:
        x = quick_gelu(self.down(branch_input))
        grid_size = isqrt(branch_input.shape[1])
        patch_count = grid_size**2  # the patch tokens follow any class and register tokens
        maps = x[:, -patch_count:].mT.unflatten(2, (grid_size, grid_size))
        differences = convolve_central_difference(maps, self.kernel, self.theta)
        bin_weights = torch.exp(-((self.sharpness * (differences - self.centres)) ** 2))
        histogram = F.avg_pool2d(bin_weights, kernel_size=3, stride=1, padding=1)
        x = torch.cat([x[:, :-patch_count], histogram.flatten(2).mT], dim=1)
        if self.stores_patch_tokens:
            self.made["patch_tokens"] = output[:, -patch_count:]
        return output + self.up(self.dropout(quick_gelu(x)))


@ADAPTERS.register_module()
class StatisticalAdapter(nn.Module):
    """Adds a token histogram parallel to a ViT's attentions and MLPs. It is initially zero.

    It also makes the "patch_tokens" [B, N, W] of its last block's MLP, for `LiveGramLoss`.

    Args:
        hidden: The number of the histogram's channels.
        theta: The weight of the central difference in the convolution.
        blocks: The indices of the blocks to adapt. None means all.
    """

    makes = ("patch_tokens",)

    def __init__(
        self,
        backbone: Backbone,
        hidden: int = 8,
        theta: float = 0.7,
        blocks: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        width = backbone.require_branches(self)
        self.block_indices = backbone.block_indices(blocks)
        if not self.block_indices:
            raise UserError(f"StatisticalAdapter needs at least one block; got {blocks=}.")
        self.sites: Any = nn.ModuleList()
        for index in self.block_indices:
            for branch in backbone.sublayers:
                site = TokenHistogram(width, hidden, theta)
                self.sites.append(site)
                backbone.attach(site, index, branch)
        site.stores_patch_tokens = True  # only the last site

    @property
    def made(self) -> dict[str, Tensor]:
        return self.sites[-1].made
