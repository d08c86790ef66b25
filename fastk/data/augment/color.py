"""Augmentations of colour and brightness."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastk.data.augment.base import RandomColourApply, sample_uniform, to_grey
from fastk.registry import AUGMENTATIONS


def _scale_about_origin(images: Tensor, origin: Tensor | float, strength: float) -> Tensor:
    """Scales each pixel's distance from `origin` by a factor within `strength` of 1."""
    return (images + sample_uniform(images, -strength, strength) * (images - origin)).clamp(0, 1)


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Shifts the hue of images [B, 3, H, W] by `turns` [B, 1, 1, 1] of the colour wheel."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    non_red_hue = torch.where(value == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    hue_sixths = (
        torch.where(value == red, green - blue, non_red_hue) / chroma.clamp(min=1e-8) + 6 * turns
    )
    sectors = torch.cat([hue_sixths + 5, hue_sixths + 3, hue_sixths + 1], dim=1) % 6
    return value - chroma * torch.minimum(sectors, 4 - sectors).clamp(0, 1)


@AUGMENTATIONS.register_module()
class Grey(RandomColourApply):
    """Converts images [B, 3, H, W] to three equal channels, each with some `probability`."""

    def transform_images(self, images: Tensor) -> Tensor:
        return to_grey(images)


@AUGMENTATIONS.register_module()
class Saturation(RandomColourApply):
    """Scales the saturation of images [B, 3, H, W].

    Args:
        strength: The factor is drawn from `1 - strength` to `1 + strength`.
        probability: The chance that an image is changed.
    """

    def __init__(self, strength: float = 0.2, probability: float = 0.5) -> None:
        super().__init__(probability)
        self.strength = strength

    def transform_images(self, images: Tensor) -> Tensor:
        return _scale_about_origin(images, to_grey(images), self.strength)


@AUGMENTATIONS.register_module()
class ColourJitter(RandomColourApply):
    """torchvision's ColorJitter for images [B, 3, H, W], applied in the order of the arguments.

    Args:
        brightness: The factor is drawn from `1 - brightness` to `1 + brightness`.
        contrast: The same, for contrast.
        saturation: The same, for saturation.
        hue: The largest shift in either direction, as a fraction of the colour wheel.
        probability: The chance that an image is changed.
    """

    def __init__(
        self,
        brightness: float = 0.4,
        contrast: float = 0.4,
        saturation: float = 0.4,
        hue: float = 0.1,
        probability: float = 0.8,
    ) -> None:
        super().__init__(probability)
        self.brightness = brightness
        self.contrast = contrast
        self.saturation = saturation
        self.hue = hue

    def transform_images(self, images: Tensor) -> Tensor:
        images = _scale_about_origin(images, 0, self.brightness)
        images = _scale_about_origin(
            images, to_grey(images).mean(dim=(2, 3), keepdim=True), self.contrast
        )
        images = _scale_about_origin(images, to_grey(images), self.saturation)
        return shift_hue(images, sample_uniform(images, -self.hue, self.hue))


@AUGMENTATIONS.register_module()
class Gamma(RandomColourApply):
    """Raises images [B, 3, H, W] to a power.

    Args:
        power: The range of the exponent.
        probability: The chance that an image is changed.
    """

    def __init__(self, power: Sequence[float] = (0.8, 1.8), probability: float = 0.5) -> None:
        super().__init__(probability)
        self.power = power

    def transform_images(self, images: Tensor) -> Tensor:
        return images ** sample_uniform(images, *self.power)


@AUGMENTATIONS.register_module()
class ChannelShift(RandomColourApply):
    """Adds a constant to each colour channel of images [B, 3, H, W].

    Args:
        largest: The largest shift in either direction.
        probability: The chance that an image is changed.
    """

    def __init__(self, largest: float = 0.08, probability: float = 0.5) -> None:
        super().__init__(probability)
        self.largest = largest

    def transform_images(self, images: Tensor) -> Tensor:
        shifts = self.largest * (2 * torch.rand_like(images[..., :1, :1]) - 1)  # [B, 3, 1, 1]
        return (images + shifts).clamp(0, 1)
