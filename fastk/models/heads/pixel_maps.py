"""Heads whose score is the mean of a map: CDCN's and DeepPixBiS's."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones import Backbone
from fastk.models.backbones.cdcn import build_layers, check_widths
from fastk.models.central_difference import CentralDifferenceConv2d
from fastk.registry import FUSION_HEADS
from fastk.structures import PIXEL_MAP, Features

MAP_STRIDE = 8
MIN_MAP_SIZE = 3  # the loss compares a position with its neighbours
LOG_OFFSET = 1e-3  # keeps the score of an all-zero map finite


def _require_feature_maps(backbone: Backbone, head: nn.Module) -> None:
    if not backbone.feature_maps:
        raise UserError(
            f"{type(head).__name__} needs feature maps, as CDCN, ResNets and DenseNets have."
        )


class SpatialGate(nn.Module):
    """Multiplies maps [B, C, H, W] by a sigmoid of a convolution of their mean and maximum."""

    def __init__(self, kernel_size: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv(torch.stack([x.mean(dim=1), x.amax(dim=1)], dim=1)).sigmoid()


@FUSION_HEADS.register_module()
class DepthMapHead(nn.Module):
    """Estimates a depth map from every block's output. Its mean is the probability of live.

    It makes the "pixel_map" [B, 1, h, w], at an eighth of the image's resolution.

    Args:
        widths: The number of channels of each hidden layer.
        gate_sizes: For each block, the kernel size of CDCN++'s spatial gate. None means no gates.
        theta: The weight of the central difference.
    """

    makes = (PIXEL_MAP,)

    def __init__(
        self,
        backbone: Backbone,
        widths: Sequence[int] = (128, 64),
        gate_sizes: Sequence[int] | None = None,
        theta: float = 0.7,
    ) -> None:
        super().__init__()
        _require_feature_maps(backbone, self)
        check_widths("widths", widths)
        self.map_size = max(backbone.input_size // MAP_STRIDE, MIN_MAP_SIZE)
        indices = backbone.block_indices(None)
        self.reads = tuple(f"blocks.{index}" for index in indices)
        self.gates: Any = nn.ModuleList(nn.Identity() for _ in indices)
        if gate_sizes is not None:
            sizes = gate_sizes if isinstance(gate_sizes, list | tuple) else ()
            is_odd = all(type(size) is int and size > 0 and size % 2 for size in sizes)
            if len(sizes) != len(indices) or not is_odd:
                raise UserError(f"{gate_sizes=}; expected {len(indices)} odd kernel sizes.")
            self.gates = nn.ModuleList(map(SpatialGate, sizes))
        in_channels = sum(backbone.block_shape(index)[0] for index in indices)
        self.layers = build_layers([in_channels, *widths], theta)
        output = CentralDifferenceConv2d(widths[-1], 1, theta)
        # The map starts near 0.5. With random weights much of it is below 0, with no gradient.
        nn.init.zeros_(output.weight)
        nn.init.constant_(output.weight[:, :, 1, 1], 4 / widths[-1])
        self.layers.extend([output, nn.ReLU()])

    def forward(self, features: Features) -> Tensor:
        gated = (gate(features.blocks[index]) for index, gate in enumerate(self.gates))
        resized = [F.interpolate(maps, self.map_size, mode="bilinear") for maps in gated]
        features.made[PIXEL_MAP] = depth = self.layers(torch.cat(resized, dim=1))
        live = depth.mean(dim=(1, 2, 3))  # it can exceed 1, where the score must still increase
        return (torch.stack([F.relu(1 - live), live], dim=1) + LOG_OFFSET).log()


@FUSION_HEADS.register_module()
class BinaryMapHead(nn.Module):
    """Classifies each position of the last block's output. The mean probability is that of live.

    It makes the "pixel_map" [B, 1, h, w], its "pixel_logits", and a linear function of the map,
    "map_logit" [B], which only the loss uses.
    """

    reads = ("blocks.-1",)
    makes = (PIXEL_MAP, "pixel_logits", "map_logit")

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        _require_feature_maps(backbone, self)
        channel_count, height, width = backbone.block_shape(-1)
        self.conv = nn.Conv2d(channel_count, 1, kernel_size=1)
        self.linear = nn.Linear(height * width, 1)

    def forward(self, features: Features) -> Tensor:
        features.made["pixel_logits"] = logits = self.conv(features.blocks[-1])
        features.made[PIXEL_MAP] = probabilities = logits.sigmoid()
        features.made["map_logit"] = self.linear(probabilities.flatten(1))[:, 0]
        # The log of each class's summed probability, which does not saturate as the mean does.
        log_probabilities = -F.softplus(torch.cat([logits, -logits], dim=1))
        return log_probabilities.flatten(2).logsumexp(dim=2)
