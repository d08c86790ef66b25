"""An additional crop of the face, and the network that encodes it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones import Backbone
from fastk.registry import BACKBONES
from fastk.runtime.faces.inputs import BoxCrop, CropRule, InputSpec


class Branch(nn.Module):
    """Encodes the face's enlarged bounding box, which is neither aligned nor augmented.

    Args:
        default_backbone: The model's main backbone. `FASModel` passes it.
        scale: The factor by which the box is enlarged. A backbone with a `crop_rule` takes none.
        backbone: A config of `BACKBONES`. With None, the branch shares `default_backbone`.
    """

    def __init__(
        self,
        default_backbone: Backbone,
        scale: float | None = None,
        backbone: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.backbone: Backbone = BACKBONES.build(backbone) if backbone else default_backbone
        self.scale = scale
        rule: CropRule | None = getattr(self.backbone, "crop_rule", None)
        if rule and scale is not None:
            name = type(self.backbone).__name__
            raise UserError(f"A branch has scale={scale}, but {name} has its own crop rule.")
        if not rule and (scale is None or scale <= 0):
            raise UserError(f"A branch has scale={scale}; expected a value above 0.")
        self.input_spec = InputSpec(
            rule or BoxCrop(scale or 1, self.backbone.antialias), self.backbone.input_size
        )

    def approximate_input(self, images: Tensor) -> Tensor:
        """Returns the input for a caller that has only the main crops, `images` [B, 3, H, W]."""
        return images if isinstance(self.input_spec.rule, BoxCrop) else torch.zeros_like(images)

    def forward(self, x: Tensor) -> Tensor:
        """Maps images [B, 3, H, W] in 0..1 to [B, width]. Returns a cached feature unchanged."""
        if x.ndim == 2:
            return x
        size = self.backbone.input_size
        if x.shape[-1] != size:
            x = F.interpolate(x, (size, size), mode="bilinear")
        return self.backbone(x)
