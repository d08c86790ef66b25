"""The baseline fusions of CCPE's ablations (Tables III and IV)."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.registry import FUSION_HEADS, FUSIONS
from fastk.structures import Features


def build_classifier(width: int) -> nn.Module:
    """Returns an MLP from a fused feature [B, width] to logits [B, 2] (CCPE, Eq. 8)."""
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2))


class SameWidthFusion(nn.Module):
    """The base of fusions whose inputs and output all have the same width."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        if len(set(widths)) != 1:
            raise UserError(f"{type(self).__name__} needs one width, not {list(widths)}.")
        self.width = widths[0]


@FUSIONS.register_module()
class SumFusion(SameWidthFusion):
    """Adds features [B, D] element-wise."""

    def forward(self, *features: Tensor) -> Tensor:
        return reduce(torch.add, features)


@FUSIONS.register_module()
class ProductFusion(SameWidthFusion):
    """Multiplies features [B, D] element-wise."""

    def forward(self, *features: Tensor) -> Tensor:
        return reduce(torch.mul, features)


@FUSIONS.register_module()
class ConcatFusion(nn.Module):
    """Concatenates features into [B, sum(widths)]."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.width = sum(widths)

    def forward(self, *features: Tensor) -> Tensor:
        return torch.cat(features, dim=-1)


@FUSIONS.register_module()
class TransformerFusion(SameWidthFusion):
    """Runs one transformer block with a token for each feature [B, D], and averages the tokens.

    Args:
        heads: The number of attention heads. It must divide D.
    """

    def __init__(self, widths: Sequence[int], heads: int = 8) -> None:
        super().__init__(widths)
        if heads < 1 or self.width % heads:
            raise UserError(f"TransformerFusion cannot split {self.width} into {heads} heads.")
        self.block = nn.TransformerEncoderLayer(self.width, heads, 4 * self.width, batch_first=True)

    def forward(self, *features: Tensor) -> Tensor:
        return self.block(torch.stack(features, dim=1)).mean(dim=1)


@FUSION_HEADS.register_module()
class FusionHead(nn.Module):
    """Fuses the prompts' text features and the image feature in one step. Gives logits [B, 2].

    Args:
        fusion: A config of `FUSIONS`, for the texts [B, text_width] and the image [B, width].
        prompts: The names of the prompts to read.
    """

    def __init__(
        self,
        width: int,
        text_width: int,
        fusion: Mapping[str, Any],
        prompts: Sequence[str] = ("inherent", "learnable"),
    ) -> None:
        super().__init__()
        self.reads = tuple(prompts)
        self.fusion = FUSIONS.build(fusion, widths=[text_width] * len(prompts) + [width])
        self.projector = build_classifier(self.fusion.width)

    def forward(self, features: Features) -> Tensor:
        texts = (features.text[name] for name in self.reads)
        return self.projector(self.fusion(*texts, features.image))
