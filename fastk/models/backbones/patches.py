"""The patch embedding layer of a ViT."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class PatchProjection(nn.Module):
    """A convolution with non-overlapping windows, computed as one matrix multiplication."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight = conv.weight
        self.bias = conv.bias

    @classmethod
    def from_layer(cls, layer: Any) -> nn.Module:
        """Converts `layer` if it is an unpadded, non-overlapping convolution; else returns it."""
        is_unpadded = type(layer) is nn.Conv2d and layer.padding == (0, 0)
        return cls(layer) if is_unpadded and layer.stride == layer.kernel_size else layer

    def forward(self, images: Tensor) -> Tensor:
        height, width = self.weight.shape[2:]
        rows, columns = images.shape[2] // height, images.shape[3] // width
        cropped = images[:, :, : rows * height, : columns * width]
        patches = cropped.reshape(-1, 3, rows, height, columns, width).permute(0, 2, 4, 1, 3, 5)
        return F.linear(patches.flatten(3), self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)
