"""The base class and the helper functions of the augmentations."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def sample_uniform(images: Tensor, low: float = 0, high: float = 1) -> Tensor:
    """Returns one value [B, 1, 1, 1] for each of `images`, uniform between `low` and `high`."""
    return low + (high - low) * torch.rand(len(images), 1, 1, 1, device=images.device)


def to_grey(images: Tensor) -> Tensor:
    """Returns the luma [B, 1, H, W] of RGB `images` [B, 3, H, W]."""
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def make_pixel_grid(images: Tensor) -> Tensor:
    """Returns the (x, y) of each pixel of `images` in -1..1, [1, H, W, 2]."""
    identity = torch.eye(2, 3, device=images.device)[None]
    return F.affine_grid(identity, [1, *images.shape[1:]], align_corners=False)


class RandomApply(nn.Module):
    """Base class of augmentations that transform each image with some `probability`."""

    def __init__(self, probability: float = 0.5) -> None:
        super().__init__()
        self.probability = probability

    def transform_images(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return torch.where(
            sample_uniform(images) < self.probability, self.transform_images(images), images
        )


class RandomColourApply(RandomApply):
    """Base class of those that move no pixel, and so leave depth and infrared unchanged."""

    acts_on = "colour"
