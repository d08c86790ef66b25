"""Low-rank adaptation of a ViT's attention (Hu et al., 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from fastk.errors import UserError
from fastk.models.backbones.backbone import AdapterWrapper, Backbone
from fastk.registry import ADAPTERS

FUSED_WEIGHTS = ("qkv.weight", "in_proj_weight")  # in timm's attention and open_clip's


class LowRankUpdate(nn.Module):
    """W + scale * B A for each of `projections`. W stacks the projections in `stacked`."""

    def __init__(
        self,
        weight: Tensor,
        stacked: str,
        projections: str,
        rank: int,
        scale: float,
        dropout: float,
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.scale = scale
        self.stacked = stacked
        output_width = len(weight) // len(stacked)
        width = weight.shape[1]
        down = {name: torch.empty(rank, width).uniform_(-1, 1) / width**0.5 for name in projections}
        self.down = nn.ParameterDict(down)
        self.up = nn.ParameterDict({name: torch.zeros(output_width, rank) for name in projections})

    def forward(self, weight: Tensor) -> Tensor:
        qkv_weights = dict(zip(self.stacked, weight.chunk(len(self.stacked)), strict=True))
        for name, down in self.down.items():
            dropout_mask = self.dropout(torch.ones_like(down[0]))
            update = self.scale * self.up[name] @ (dropout_mask * down)
            qkv_weights[name] = qkv_weights[name] + update
        return torch.cat([*qkv_weights.values()])


def _find_weights(attention: nn.Module, projections: str) -> dict[str, str]:
    """Returns the names of the parameters that hold `projections`, by the letters that they stack.

    The result is empty if `attention` does not hold them as plain parameters.
    """
    names = dict(attention.named_parameters()).keys()
    for name in names & FUSED_WEIGHTS:
        return {"qkv": name}
    separate_names = {letter: f"{letter}_proj.weight" for letter in projections}
    return separate_names if names >= {*separate_names.values()} else {}


@ADAPTERS.register_module()
class LoRA(nn.Module):
    """Adds a trainable low-rank matrix to a ViT's attention weights. It is initially zero.

    Args:
        rank: The rank of each added matrix.
        alpha: The matrix is scaled by `alpha / rank`.
        projections: Which of the query, key and value to adapt, as letters of "qkv".
        blocks: The indices of the blocks to adapt. None means all.
        dropout: The probability of dropping an input channel of the added matrix, per batch.
    """

    def __init__(
        self,
        backbone: Backbone,
        rank: int = 8,
        alpha: float = 8.0,
        projections: str = "qv",
        blocks: Sequence[int] | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if rank < 1 or not projections or not {*projections} <= {*"qkv"}:
            raise UserError(
                "LoRA needs rank >= 1, and projections among the letters of 'qkv'; got "
                f"{rank=}, {projections=}."
            )
        backbone.require_tokens(self)
        self.block_indices = backbone.block_indices(blocks)
        self.layers = nn.ModuleList()
        for index in self.block_indices:
            block = backbone.blocks[index]
            attention = getattr(block, backbone.sublayers[0], nn.Identity())
            while isinstance(attention, AdapterWrapper):
                attention = attention.module
            if not (weight_names := _find_weights(attention, projections)):
                raise UserError(
                    f"LoRA finds no query, key and value weights in block {index}, a "
                    f"{type(block).__name__}: they are fused with the MLP's, or have another LoRA."
                )
            for stacked, name in weight_names.items():
                adapted = "".join(letter for letter in projections if letter in stacked)
                weight = attention.get_parameter(name)
                layer = LowRankUpdate(weight, stacked, adapted, rank, alpha / rank, dropout)
                self.layers.append(layer)
                module_name, _, weight_name = name.rpartition(".")
                register_parametrization(
                    attention.get_submodule(module_name),
                    weight_name,
                    AdapterWrapper(nn.Identity(), layer),
                )
