"""Simulated prints and replays, after FAS-Aug (Cai et al., 2024). Every texture is generated."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.data.augment.base import make_pixel_grid, sample_uniform, to_grey
from fastk.registry import AUGMENTATIONS
from fastk.structures import ATTACKS

DOT_ORDER = (2, 0, 4, 7, 8, 5, 3, 6, 1)  # when each dot of a 3x3 cell turns white, row by row


def _blend_layer(images: Tensor, layer: Tensor, max_weight: float) -> Tensor:
    """Blends in `layer`, with one of FAS-Aug's nine weights between 0.01 and `max_weight`."""
    level = (1 + (9 * sample_uniform(images)).floor()) / 9
    return images.lerp(layer.expand_as(images), 0.01 + level * (max_weight - 0.01))


def apply_print_colors(images: Tensor) -> Tensor:
    """Converts to CMYK and back, with random dot gain and ink impurity."""
    black = 1 - images.amax(dim=1, keepdim=True)
    inks = torch.cat([(1 - images - black) / (1 - black).clamp(min=1e-4), black], dim=1)
    coverage = inks.clamp(0, 1) ** sample_uniform(images, 0.7, 1.0)
    ideal_absorption = torch.eye(4, 3, device=images.device)
    ideal_absorption[3].fill_(1)
    absorbed = (ideal_absorption - 0.25 * torch.rand(len(images), 4, 3, device=images.device)).abs()
    return (1 - coverage[:, :, None] * absorbed[..., None, None]).prod(dim=1)


def add_blue_noise(images: Tensor) -> Tensor:
    """Blends in a stochastic halftone: high-pass filtered noise."""
    noise = torch.randn_like(images[:, :1])
    high_pass = noise - F.avg_pool2d(noise, 3, 1, 1, count_include_pad=False)
    return _blend_layer(images, torch.special.ndtr(high_pass / math.sqrt(8 / 9)), 0.4)


def add_dot_halftone(images: Tensor) -> Tensor:
    """Blends in a halftone of 3x3 cells, with more white dots where the image is brighter."""
    height, width = images.shape[2:]
    grey = F.avg_pool2d(to_grey(images), 3, ceil_mode=True)
    grey = grey - grey.amin(dim=(2, 3), keepdim=True)
    levels = (9 * grey / grey.amax(dim=(2, 3), keepdim=True).clamp(min=1e-6)).round()
    dots = F.pixel_shuffle(
        torch.cat([levels > threshold for threshold in DOT_ORDER], dim=1).float(), 3
    )
    return _blend_layer(images, dots[..., :height, :width], 0.2)


def add_reflection(images: Tensor) -> Tensor:
    """Blends in a specular reflection: bright rectangles over a smooth colour field."""
    size = images.shape[2:]
    colours = torch.rand(len(images), 3, 3, 3, device=images.device)
    is_bright = torch.rand(len(images), 1, 5, 5, device=images.device) > 0.75
    highlights = F.interpolate(F.interpolate(is_bright.float(), 40), size, mode="bilinear")
    background = F.interpolate(colours, size, mode="bilinear")
    return _blend_layer(images, torch.maximum(background, highlights), 0.2)


def add_moire(images: Tensor) -> Tensor:
    """Blends in moire: curved sinusoidal fringes, with a random phase for each channel."""
    x, y = make_pixel_grid(images).unbind(-1)
    angle = sample_uniform(images, 0, math.pi)
    curvature = sample_uniform(images, -0.3, 0.3)
    position = x * angle.cos() + y * angle.sin() + curvature * (x**2 + y**2)
    phases = 2 * math.pi * torch.rand_like(images[..., :1, :1])
    frequency = sample_uniform(images, 20, 120)
    fringes = (1 + torch.cos(frequency * position + phases)) / 2
    return _blend_layer(images, fringes, 0.3)


class SimulatedAttack(nn.Module):
    """The base of augmentations that apply one of their `effects`, and label the image a spoof."""

    relabels = True
    acts_on = "colour"
    attack: str
    effects: Sequence[Callable[[Tensor], Tensor]]

    def __init__(self, probability: float = 0.15) -> None:
        super().__init__()
        self.probability = probability

    def forward(
        self, images: Tensor, labels: Tensor, attacks: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        is_chosen = sample_uniform(images) < self.probability
        augmented = images
        choice = sample_uniform(images, 0, len(self.effects)).floor()
        for effect_index, effect in enumerate(self.effects):
            augmented = torch.where(is_chosen & (choice == effect_index), effect(images), augmented)
        was_live = is_chosen.flatten() & (labels == 1)
        attacks = attacks.masked_fill(was_live, ATTACKS.index(self.attack))
        return augmented.clamp(0, 1), labels.masked_fill(was_live, 0), attacks


@AUGMENTATIONS.register_module()
class SimulatedPrint(SimulatedAttack):
    """With some `probability`, simulates a print: CMYK colour distortion, or a halftone."""

    attack = "print"
    effects = (apply_print_colors, add_blue_noise, add_dot_halftone)


@AUGMENTATIONS.register_module()
class SimulatedReplay(SimulatedAttack):
    """With some `probability`, makes a replay of an image: a reflection, or moire."""

    attack = "replay"
    effects = (add_reflection, add_moire)
