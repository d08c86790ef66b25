"""Augmentations that move or hide pixels."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.data.augment.base import RandomApply, make_pixel_grid, sample_uniform
from fastk.registry import AUGMENTATIONS


def _sample_rectangle(
    images: Tensor, areas: Sequence[float], ratio: float
) -> tuple[Tensor, Tensor]:
    """Returns a random rectangle's half size and centre in -1..1, each [B, 1, 1, 2]."""
    area = sample_uniform(images, *areas)
    aspect = (math.log(ratio) * sample_uniform(images, -1, 1)).exp()
    aspect = aspect.clamp(area, 1 / area)  # so that neither side exceeds the image
    extent = torch.cat([area * aspect, area / aspect], dim=-1).sqrt()
    return extent, (1 - extent) * (2 * torch.rand_like(extent) - 1)


@AUGMENTATIONS.register_module()
class Flip(RandomApply):
    """Mirrors images [B, 3, H, W] left to right, each with some `probability`."""

    acts_on = "all"

    def transform_images(self, images: Tensor) -> Tensor:
        return images.flip(-1)


@AUGMENTATIONS.register_module()
class ResizedCrop(nn.Module):
    """Crops a random window from images [B, 3, H, W], and resizes it to [H, W].

    Args:
        area: The range of the window's area, as a fraction of the image.
        ratio: The largest ratio of its longer side to its shorter. With 1, it is a square.
    """

    acts_on = "all"

    def __init__(self, area: Sequence[float] = (0.08, 1.0), ratio: float = 4 / 3) -> None:
        super().__init__()
        self.area = area
        self.ratio = ratio

    def forward(self, images: Tensor) -> Tensor:
        extent, centre = _sample_rectangle(images, self.area, self.ratio)
        grid = make_pixel_grid(images) * extent + centre
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


@AUGMENTATIONS.register_module()
class Rotation(RandomApply):
    """Rotates images [B, 3, H, W] about their centre.

    Args:
        degrees: The largest angle in either direction.
        probability: The chance that an image is changed.
        black: Whether the corners are black. Otherwise they are filled by reflection.
    """

    acts_on = "all"

    def __init__(
        self, degrees: float = 10.0, probability: float = 0.5, black: bool = False
    ) -> None:
        super().__init__(probability)
        self.degrees = degrees
        self.padding = "zeros" if black else "reflection"

    def transform_images(self, images: Tensor) -> Tensor:
        angle = sample_uniform(images, -self.degrees, self.degrees).deg2rad().flatten()
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        matrices = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
        grid = F.affine_grid(matrices, [*images.shape], align_corners=False)
        return F.grid_sample(images, grid, padding_mode=self.padding, align_corners=False)


@AUGMENTATIONS.register_module()
class Erasing(RandomApply):
    """Fills a random rectangle in images [B, 3, H, W] with a constant (Zhong et al., 2020).

    Args:
        area: The range of the rectangle's area, as a fraction of the image.
        value: The constant, in 0..1; or None for the rectangle's mean colour.
        probability: The chance that an image is changed.
    """

    acts_on = "sensors"

    def __init__(
        self,
        area: Sequence[float] = (0.02, 0.33),
        value: float | None = 0.0,
        probability: float = 0.5,
    ) -> None:
        super().__init__(probability)
        self.area = area
        self.value = value

    def transform_images(self, images: Tensor) -> Tensor:
        extent, centre = _sample_rectangle(images, self.area, ratio=3.3)
        is_inside = ((make_pixel_grid(images) - centre).abs() < extent).all(-1)[:, None]
        if self.value is not None:
            return images.masked_fill(is_inside, self.value)
        total = (images * is_inside).sum(dim=(2, 3), keepdim=True)
        pixel_count = is_inside.sum(dim=(2, 3), keepdim=True)
        return torch.where(is_inside, total / pixel_count.clamp(min=1), images)
