"""Pixel-wise supervision: CDCN's depth regression and DeepPixBiS's binary maps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.registry import LOSSES
from fastk.structures import PIXEL_MAP, PIXEL_TARGET, Batch, Features

BLACK_LEVEL = 0.5 / 255  # a pixel is black if every channel rounds to 0


@LOSSES.register_module()
class DepthMapLoss(nn.Module):
    """The squared error of a map [B, 1, h, w], and of its differences from its eight neighbours.

    An attack's target is zero. A live face's is its `pixel_target`, or without one the mask of
    the image's non-black pixels.

    Args:
        weight: Multiplies the map's term.
        contrast_weight: Multiplies the differences' term.
    """

    reads = (PIXEL_MAP, PIXEL_TARGET)

    def __init__(self, weight: float = 1.0, contrast_weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight
        self.contrast_weight = contrast_weight

    def forward(self, features: Features, batch: Batch) -> dict[str, Tensor]:
        depth = features.made[PIXEL_MAP]
        target = (batch.images[0].amax(dim=1, keepdim=True) > BLACK_LEVEL).float()
        if PIXEL_TARGET in batch.planes:
            is_given = batch.present[PIXEL_TARGET][:, None, None, None]
            target = torch.where(is_given, batch.planes[PIXEL_TARGET][0], target)
        target = F.adaptive_avg_pool2d(target, (depth.shape[2], depth.shape[3]))
        error = depth - target * batch.require("labels")[:, None, None, None]
        windows = F.unfold(error, kernel_size=3)  # [B, 9, positions]; index 4 is the centre
        contrast = (windows - windows[:, 4:5]).square().sum(dim=1).mean() / 8
        return {
            "map": self.weight * error.square().mean(),
            "contrast": self.contrast_weight * contrast,
        }


@LOSSES.register_module()
class BinaryMapLoss(nn.Module):
    """The binary cross-entropy of each position of a map, and of the map's linear classifier.

    Args:
        pixel_weight: Multiplies the mean over positions.
        image_weight: Multiplies the classifier's term.
    """

    reads = ("pixel_logits", "map_logit")

    def __init__(self, pixel_weight: float = 0.5, image_weight: float = 0.5) -> None:
        super().__init__()
        self.pixel_weight = pixel_weight
        self.image_weight = image_weight

    def forward(self, features: Features, batch: Batch) -> dict[str, Tensor]:
        live = batch.require("labels").float()
        logits = features.made["pixel_logits"].flatten(1)
        pixels = F.binary_cross_entropy_with_logits(logits, live[:, None].expand_as(logits))
        image = F.binary_cross_entropy_with_logits(features.made["map_logit"], live)
        return {"pixels": self.pixel_weight * pixels, "image": self.image_weight * image}
