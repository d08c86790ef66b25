"""SSAN-R's head (Wang et al., 2022). docs/methods/ssan.md lists the differences."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones import Backbone
from fastk.registry import FUSION_HEADS
from fastk.structures import Features


def _build_conv(in_channels: int, out_channels: int, stride: int = 2) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)


class AdaINBlock(nn.Module):
    def __init__(self, width: int, released: bool) -> None:
        super().__init__()
        conv_count = 0 if released else 2
        self.convs = nn.ModuleList(_build_conv(width, width, stride=1) for _ in range(conv_count))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        gamma, beta = style[..., None, None].chunk(2, dim=1)
        y = x
        if self.convs:
            y = self.convs[1](F.relu(gamma * F.instance_norm(self.convs[0](x)) + beta))
        return x + gamma * F.instance_norm(y) + beta


@FUSION_HEADS.register_module()
class StyleAssemblyHead(nn.Module):
    """Splits a ResNet's first three stages into content and style, which give logits [B, 2].

    For losses it makes the "content" maps, their mean as "embedding", the "style", and "assembled".

    Args:
        released: Omits the assembly's convolutions, which have no effect in the released code.
    """

    reads = ("blocks.0", "blocks.1", "blocks.2")
    makes = ("content", "embedding", "style", "assembled")

    def __init__(self, backbone: Backbone, released: bool = False) -> None:
        super().__init__()
        if not backbone.feature_maps:
            raise UserError("StyleAssemblyHead needs feature maps, as a timm ResNet has.")
        width0, width1, width = (backbone.block_shape(index)[0] for index in range(3))
        self.embedding_width = width
        self.content = nn.Sequential(_build_conv(width, width), nn.BatchNorm2d(width), nn.ReLU())
        self.pyramid = nn.ModuleList(
            [_build_conv(width0, width1), _build_conv(width1, width), _build_conv(width, width)]
        )
        self.style = nn.Sequential(
            nn.Linear(width, width, bias=False), nn.ReLU(), nn.Linear(width, 2 * width, bias=False)
        )
        self.blocks: Any = nn.ModuleList(AdaINBlock(width, released) for _ in range(2))
        self.final = nn.Sequential(_build_conv(width, 2 * width), nn.BatchNorm2d(2 * width))
        self.classifier = nn.Linear(2 * width, 2)

    def assemble_features(self, content: Tensor, style: Tensor) -> Tensor:
        """Maps `content` [B, C, H, W] and `style` [B, 2C], gamma then beta, to [B, 2C]."""
        for block in self.blocks:
            content = block(content, style)
        return self.final(content).mean(dim=(2, 3))

    def forward(self, features: Features) -> Tensor:
        x = features.blocks[0]
        for index in (0, 1):
            x = F.relu(F.instance_norm(self.pyramid[index](x))) + features.blocks[index + 1]
        style = self.style(F.instance_norm(self.pyramid[2](x)).amax(dim=(2, 3)))
        content = self.content(features.blocks[2])
        features.made["content"] = content
        features.made["embedding"] = content.mean(dim=(2, 3))
        features.made["style"] = style
        features.made["assembled"] = self.assemble_features(content, style)
        return self.classifier(features.made["assembled"])
