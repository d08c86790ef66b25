"""CCPE's Cross-modal Guidance Module (Eq. 6 to 8). docs/methods/ccpe.md lists the choices."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.heads.plain_fusion import SameWidthFusion, build_classifier
from fastk.registry import FUSION_HEADS, FUSIONS
from fastk.structures import Features


@FUSIONS.register_module()
class GatedFusion(SameWidthFusion):
    """A weighted sum of features [B, D], with weights computed from their means (Eq. 6)."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__(widths)
        count = len(widths)
        self.gate = nn.Sequential(
            nn.Linear(count, count), nn.Linear(count, count), nn.GELU(), nn.Sigmoid()
        )

    def forward(self, *features: Tensor) -> Tensor:
        stacked = torch.stack(features, dim=-1)  # [B, D, count]
        return (stacked * self.gate(stacked.mean(dim=1, keepdim=True))).sum(dim=-1)


def multiply_circulant(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies each `b` by the circulant matrix R(a), whose row i is `a` rotated right by i."""
    n = a.shape[-1]
    # Window k of the concatenation [a, a] is `a` rotated left by k, which is row n - k of R(a).
    windows = torch.cat([a, a], dim=-1).unfold(-1, n, 1)[:, 1:]
    return (windows @ b[..., None])[..., 0].flip(-1)


@FUSIONS.register_module()
class CirculantFusion(nn.Module):
    """Fuses a text feature s and an image feature v, each [B, D], into [B, width] (Eq. 7).

    Args:
        width: The size to which both features are first projected.
        cross_modal: Computes Wu and Han's R(s)v + R(v)s instead of the paper's R(s)s + R(v)v.
    """

    def __init__(self, widths: Sequence[int], width: int = 128, cross_modal: bool = False) -> None:
        super().__init__()
        if len(widths) != 2:
            raise UserError(f"CirculantFusion joins two features, not {len(widths)}.")
        self.width = width
        self.cross_modal = cross_modal
        text_width, image_width = widths
        self.reduce_text = nn.Linear(text_width, width, bias=False)
        self.reduce_image = nn.Linear(image_width, width, bias=False)

    def forward(self, text: Tensor, image: Tensor) -> Tensor:
        s = self.reduce_text(text)
        v = self.reduce_image(image)
        if self.cross_modal:
            return multiply_circulant(s, v) + multiply_circulant(v, s)
        return multiply_circulant(s, s) + multiply_circulant(v, v)


@FUSION_HEADS.register_module()
class CGM(nn.Module):
    """Fuses the prompts' text features with each other, then with the image. Gives logits [B, 2].

    Args:
        language: A config of `FUSIONS`, for the text features [B, text_width].
        modality: A config of `FUSIONS`, for that result and the image feature [B, width].
        prompts: The names of the prompts to read.
    """

    def __init__(
        self,
        width: int,
        text_width: int,
        language: Mapping[str, Any],
        modality: Mapping[str, Any],
        prompts: Sequence[str] = ("inherent", "learnable"),
    ) -> None:
        super().__init__()
        self.reads = tuple(prompts)
        self.language = FUSIONS.build(language, widths=[text_width] * len(prompts))
        self.modality = FUSIONS.build(modality, widths=[self.language.width, width])
        self.projector = build_classifier(self.modality.width)

    def forward(self, features: Features) -> Tensor:
        text = self.language(*(features.text[name] for name in self.reads))
        return self.projector(self.modality(text, features.image))
