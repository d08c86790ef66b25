"""Augmentation of a convolutional network's feature maps, in training only."""

from collections.abc import Sequence

import torch
from timm.layers import drop_block_2d
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones import Backbone
from fastk.registry import ADAPTERS


def sample_style_mixing(styles: Tensor, probability: float, alpha: float) -> tuple[Tensor, Tensor]:
    """Samples how to mix `styles` [B, C, ...] within a batch.

    Returns:
        A permutation [B], and the weights [B, 1, ...] of the permuted styles. The weights are
        drawn from Beta(alpha, alpha) with `probability`, and are otherwise all zero.
    """
    alphas = torch.full_like(styles[:, :1], alpha)
    weight = torch.distributions.Beta(alphas, alphas, validate_args=False).sample()
    weight = weight * (torch.rand((), device=styles.device) < probability)
    return torch.rand(len(styles), device=styles.device).argsort(), weight


class MapAugmentation(nn.Module):
    """The base of adapters that apply `augment_maps` to the output of `blocks` during training."""

    def __init__(self, backbone: Backbone, blocks: Sequence[int]) -> None:
        super().__init__()
        if not backbone.feature_maps:
            raise UserError(f"{type(self).__name__} needs feature maps, as a timm ResNet has.")
        self.block_indices = backbone.block_indices(blocks)
        for index in self.block_indices:
            backbone.attach(self, index)

    def augment_maps(self, maps: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, maps: Tensor) -> Tensor:
        return self.augment_maps(maps) if self.training else maps


@ADAPTERS.register_module()
class MixStyle(MapAugmentation):
    """Mixes the channel statistics of maps [B, C, H, W] across images (Zhou et al., 2021).

    Args:
        blocks: The indices of the blocks whose output is changed.
        probability: The probability that a batch is changed.
        alpha: The mixing weight is drawn from Beta(alpha, alpha).
    """

    def __init__(
        self,
        backbone: Backbone,
        blocks: Sequence[int] = (0, 1, 2),
        probability: float = 0.5,
        alpha: float = 0.1,
    ) -> None:
        super().__init__(backbone, blocks)
        self.probability = probability
        self.alpha = alpha

    def augment_maps(self, maps: Tensor) -> Tensor:
        variance, mean = torch.var_mean(maps.detach().float(), dim=(-2, -1), keepdim=True)
        std = (variance + 1e-6).sqrt()
        permutation, weight = sample_style_mixing(mean, self.probability, self.alpha)
        scale = std.lerp(std[permutation], weight) / std
        return ((maps - mean) * scale + mean.lerp(mean[permutation], weight)).to(maps.dtype)


@ADAPTERS.register_module()
class DropBlock(MapAugmentation):
    """Sets random squares of feature maps [B, C, H, W] to zero (Ghiasi et al., 2018).

    Args:
        blocks: The indices of the blocks whose output is changed.
        share: The approximate fraction of each map to drop.
        size: The width and height of a square.
    """

    def __init__(
        self,
        backbone: Backbone,
        blocks: Sequence[int] = (-2, -1),
        share: float = 0.1,
        size: int = 7,
    ) -> None:
        super().__init__(backbone, blocks)
        self.fraction = share
        self.size = size

    def augment_maps(self, maps: Tensor) -> Tensor:
        # timm samples block centres over the whole map, at a rate computed for the interior only.
        height, width = maps.shape[2:]
        interior_area = (max(height - self.size, 0) + 1) * (max(width - self.size, 0) + 1)
        gamma_scale = interior_area / (height * width)
        return drop_block_2d(maps, self.fraction, self.size, gamma_scale, couple_channels=False)
