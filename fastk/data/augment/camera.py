"""Augmentations that imitate a low-quality camera."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fastk.data.augment.base import RandomColourApply, sample_uniform, to_grey
from fastk.registry import AUGMENTATIONS


@AUGMENTATIONS.register_module()
class Blur(RandomColourApply):
    """Applies a Gaussian blur to images [B, 3, H, W].

    Args:
        sigma: The range of the standard deviation, in pixels.
        probability: The chance that an image is changed.
    """

    def __init__(self, sigma: Sequence[float] = (0.1, 2.0), probability: float = 0.5) -> None:
        super().__init__(probability)
        self.sigma = sigma
        self.radius = math.ceil(3 * max(sigma))

    def transform_images(self, images: Tensor) -> Tensor:
        offsets = torch.arange(-self.radius, self.radius + 1, device=images.device)
        kernels = (-0.5 * (offsets / sample_uniform(images, *self.sigma)) ** 2).softmax(dim=-1)
        x = F.pad(images, [self.radius] * 4, mode="replicate").transpose(0, 1)  # images as channels
        for kernel in (kernels, kernels.mT):
            x = F.conv2d(x, kernel, groups=len(images))
        return x.transpose(0, 1).clamp(0, 1)


def _build_resampling_matrices(size: int, scale: Tensor) -> Tensor:
    """Returns matrices [B, 1, size, size] that scale an axis about 0, with antialiasing."""
    centres = torch.arange(size, device=scale.device) + 0.5
    source_positions = (centres[:, None] / scale).clamp(max=size)
    weights = (1 - (source_positions - centres).abs() * scale.clamp(max=1)).clamp(min=0)
    return weights / weights.sum(dim=-1, keepdim=True)


def simulate_jpeg(images: Tensor, step: Tensor) -> Tensor:
    """Imitates JPEG: quantises the cosine transform of 8x8 blocks, more coarsely for colour.

    Args:
        images: [B, 3, H, W] in 0..1. The result has the same shape, and is not clamped.
        step: The quantisation step of the lowest frequency, [B, 1, 1, 1].
    """
    height, width = images.shape[-2:]
    k = torch.arange(8, device=images.device)
    dct_basis = F.normalize(torch.cos(math.pi * k[:, None] * (k + 0.5) / 8), dim=1)
    images = F.pad(images, [0, -width % 8, 0, -height % 8], mode="replicate")
    grey = to_grey(images)
    planes = torch.cat([grey, (images - grey) / 3], dim=1)
    blocks = rearrange(planes, "b c (h y) (w x) -> b c h w y x", y=8, x=8)
    steps = step[..., None, None] * (1 + 0.6 * (k[:, None] + k))
    coefficients = dct_basis @ blocks @ dct_basis.T
    quantized = (coefficients / steps).round() * steps
    blocks = dct_basis.T @ quantized @ dct_basis
    planes = rearrange(blocks, "b c h w y x -> b c (h y) (w x)")[..., :height, :width]
    return planes[:, :1] + 3 * planes[:, 1:]


@AUGMENTATIONS.register_module()
class PoorCamera(RandomColourApply):
    """Imitates a cheap camera: shrinks images [B, 3, H, W], adds noise, compresses and enlarges.

    Args:
        scale: The range of the reduced size, as a fraction of the original.
        noise: The largest standard deviation of the noise.
        compression: The largest quantisation step for the lowest frequency.
        probability: The chance that an image is changed.
    """

    def __init__(
        self,
        scale: Sequence[float] = (0.3, 1.0),
        noise: float = 0.025,
        compression: float = 0.05,
        probability: float = 0.5,
    ) -> None:
        super().__init__(probability)
        self.scale = scale
        self.noise = noise
        self.compression = compression

    def transform_images(self, images: Tensor) -> Tensor:
        def resize_images(x: Tensor, scale: Tensor) -> Tensor:
            return (
                _build_resampling_matrices(x.shape[-2], scale)
                @ x
                @ _build_resampling_matrices(x.shape[-1], scale).mT
            )

        scale = sample_uniform(images, *map(math.log, self.scale)).exp()
        reduced = resize_images(images, scale)  # in the corner of an image of the same shape
        reduced = reduced + self.noise * sample_uniform(images) ** 2 * torch.randn_like(
            reduced[:, :1]
        )
        reduced = simulate_jpeg(reduced, 1e-5 + self.compression * sample_uniform(images) ** 2)
        return resize_images(reduced.clamp(0, 1), 1 / scale).clamp(0, 1)
