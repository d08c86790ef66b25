"""Tells a head how much of its frame a face fills, which no resized crop shows."""

from torch import Tensor, nn

from fastk.models.backbones.backbone import Backbone
from fastk.registry import BACKBONES
from fastk.runtime.faces.inputs import FaceCloseness


class MeanValue(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.mean(dim=(1, 2, 3))[:, None]


@BACKBONES.register_module()
class ClosenessInput(Backbone):
    """A branch's backbone with no weights: the face's side over the frame's, [B, 1], up to 1."""

    crop_rule = FaceCloseness()

    def __init__(self) -> None:
        super().__init__(
            nn.Identity(),
            [MeanValue()],
            nn.Identity(),
            width=1,
            input_size=8,
            mean=(0.0, 0.0, 0.0),
            std=(1.0, 1.0, 1.0),
        )
