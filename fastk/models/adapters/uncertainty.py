"""MMDG's U-Adapter (Lin et al., 2024). docs/methods/mmdg.md lists the differences."""

from collections.abc import Sequence
from math import isqrt, sqrt
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import quick_gelu
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones import Backbone
from fastk.models.backbones.streams import SharedStreams, StreamState
from fastk.models.central_difference import CentralDifferenceConv2d
from fastk.registry import ADAPTERS
from fastk.structures import RGB


def compute_certainty(tokens: Tensor, dropout: float, sharpness: float) -> Tensor:
    """Returns the channel mean of exp(-sharpness * s) for `tokens` [..., W], with no gradient.

    s is the standard deviation of dropout(tokens), which is the limit of Monte Carlo sampling.
    """
    deviation = tokens.detach().float().abs() * sqrt(dropout / (1 - dropout))
    return torch.exp(-sharpness * deviation).mean(dim=-1)


class CertaintyEstimator(nn.Module):
    """Stores the certainty of an attention's output in `state`, and returns that output."""

    def __init__(self, state: StreamState, dropout: float, sharpness: float) -> None:
        super().__init__()
        self.state = state
        self.dropout = dropout
        self.sharpness = sharpness

    def forward(self, output: Tensor) -> Tensor:
        present = self.state.present
        certainty = compute_certainty(output, self.dropout, self.sharpness)
        certainty = certainty.unflatten(0, (-1, present.shape[1]))  # [B, modalities, N]
        self.state.certainty = certainty * present[..., None]
        return output


class CrossStreamAdapter(nn.Module):
    """Computes a stream's residual [B, N, W] from its tokens and another stream's queries."""

    def __init__(self, width: int, hidden: int, heads: int, theta: float, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.down = nn.Linear(width, hidden)
        self.other_down = nn.Linear(width, hidden)
        self.query = nn.Linear(hidden, hidden)
        self.key = nn.Linear(hidden, hidden, bias=False)  # softmax would cancel a bias
        self.value = nn.Linear(hidden, hidden)
        self.output = nn.Linear(hidden, hidden)
        self.norm = nn.LayerNorm(hidden)
        self.conv = CentralDifferenceConv2d(hidden, hidden, theta)
        self.dropout = nn.Dropout(dropout)
        self.up = nn.Linear(hidden, width)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def _convolve_tokens(self, tokens: Tensor, prefix_token_count: int) -> Tensor:
        """Convolves the grid of patch tokens, and each prefix token as a 1 x 1 image."""
        grid_size = isqrt(tokens.shape[1] - prefix_token_count)
        maps = tokens[:, prefix_token_count:].mT.unflatten(2, (grid_size, grid_size))
        images = [tokens[:, index, :, None, None] for index in range(prefix_token_count)]
        return torch.cat([self.conv(image).flatten(2) for image in (*images, maps)], dim=2).mT

    def forward(
        self, tokens: Tensor, other_tokens: Tensor, other_certainty: Tensor, prefix_token_count: int
    ) -> Tensor:
        x = quick_gelu(self.down(tokens))
        # Scaling a query scales its logits.
        queries = self.query(quick_gelu(self.other_down(other_tokens)))
        queries = queries * other_certainty[..., None].to(queries.dtype)
        query, key, value = (
            projection.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in (queries, self.key(x), self.value(x))
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = self._convolve_tokens(self.norm(x + self.output(attended)), prefix_token_count)
        return self.up(self.dropout(quick_gelu(x)))


class StreamExchange(nn.Module):
    """Adds `streams.NAME.OTHER` to an MLP's output: RGB pairs with each other modality."""

    reads_input = True

    def __init__(self, backbone: SharedStreams, **options: Any) -> None:
        super().__init__()
        self.state = backbone.stream_state
        self.modalities = backbone.modalities
        self.prefix_token_count = backbone.prefix_token_count
        self.stores_certainty = False
        self.outputs: dict[str, Tensor] = {}
        self.streams: Any = nn.ModuleDict()
        for name in self.modalities:
            others = [other for other in self.modalities if (name == RGB) != (other == RGB)]
            adapters = {other: CrossStreamAdapter(**options) for other in others}
            self.streams[name] = nn.ModuleDict(adapters)

    def forward(self, output: Tensor, mlp_input: Tensor) -> Tensor:
        names = self.modalities
        certainty = self.state.certainty
        if self.stores_certainty:
            self.outputs["certainty"] = certainty[..., 0]
        tokens = dict(zip(names, mlp_input.unflatten(0, (-1, len(names))).unbind(1), strict=True))
        certainties = dict(zip(names, certainty.unbind(1), strict=True))
        residuals: list[Any] = [
            sum(
                adapter(tokens[name], tokens[other], certainties[other], self.prefix_token_count)
                for other, adapter in self.streams[name].items()
            )
            for name in names
        ]
        return output + torch.stack(residuals, dim=1).flatten(0, 1)


@ADAPTERS.register_module()
class UncertaintyAdapter(nn.Module):
    """Adds cross-modal attention beside the MLPs of `SharedStreams`. It is initially zero.

    An uncertain token attends uniformly, and so passes nothing to the other stream. An absent
    modality's certainty is zero. It also makes the first token's "certainty" [B, modalities] in
    its last block, for `ReGradStep`.

    Args:
        hidden: The bottleneck's width.
        heads: The number of attention heads. It must divide `hidden`.
        theta: The weight of the central difference in the convolution.
        dropout: The dropout probability before the projection back to the token width.
        certainty_dropout: The dropout probability whose deviation measures uncertainty.
        sharpness: Multiplies that deviation in the certainty's exponent.
        blocks: The indices of the blocks to adapt. None means all.
    """

    makes = ("certainty",)

    def __init__(
        self,
        backbone: Backbone,
        hidden: int = 8,
        heads: int = 8,
        theta: float = 0.5,
        dropout: float = 0.2,
        certainty_dropout: float = 0.3,
        sharpness: float = 2.25,
        blocks: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(backbone, SharedStreams) or len(backbone.modalities) < 2:
            raise UserError(
                "UncertaintyAdapter needs model.backbone.type=SharedStreams, and at least two "
                "names in model.modalities."
            )
        if heads < 1 or hidden < 1 or hidden % heads:
            raise UserError(f"UncertaintyAdapter has {hidden=}; expected a multiple of {heads=}.")
        if not 0 <= certainty_dropout < 1:
            raise UserError(
                f"UncertaintyAdapter has {certainty_dropout=}; expected at least 0 and below 1."
            )
        width = backbone.require_branches(self)
        self.block_indices = backbone.block_indices(blocks)
        if not self.block_indices:
            raise UserError(f"UncertaintyAdapter needs at least one block; got {blocks=}.")
        self.estimator = CertaintyEstimator(backbone.stream_state, certainty_dropout, sharpness)
        self.sites: Any = nn.ModuleList()
        attention, mlp = backbone.sublayers
        for index in self.block_indices:
            site = StreamExchange(
                backbone, width=width, hidden=hidden, heads=heads, theta=theta, dropout=dropout
            )
            self.sites.append(site)
            backbone.attach(self.estimator, index, attention)
            backbone.attach(site, index, mlp)
        site.stores_certainty = True  # only the last site

    @property
    def made(self) -> dict[str, Tensor]:
        return self.sites[-1].outputs
