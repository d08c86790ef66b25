"""The encoder of CDCN and CDCN++ (Yu et al., 2020). docs/methods/cdcn.md lists the differences."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from fastk.errors import UserError
from fastk.models.backbones.backbone import Backbone, check_input_size
from fastk.models.central_difference import CentralDifferenceConv2d
from fastk.registry import BACKBONES


def check_widths(name: str, widths: object) -> None:
    """Raises unless `widths`, the option `name`, is a list of one or more channel counts."""
    is_list = isinstance(widths, list | tuple) and widths
    if not (is_list and all(type(width) is int and width > 0 for width in widths)):  # type: ignore[attr-defined]
        raise UserError(f"{name}={widths!r}; expected a list of positive channel counts.")


def build_layers(widths: Sequence[int], theta: float) -> nn.Sequential:
    """Returns a convolution, a batch norm and a ReLU from each of `widths` to the next."""
    layers = nn.Sequential()
    for in_channels, out_channels in pairwise(widths):
        layers.append(CentralDifferenceConv2d(in_channels, out_channels, theta))
        layers.extend([nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)])
    return layers


@BACKBONES.register_module()
class CDCN(Backbone):
    """Blocks of central difference convolutions, each of which halves the resolution.

    Args:
        stem_width: The number of the first layer's channels.
        block_widths: For each block, the number of channels of each of its layers.
        theta: The weight of the central difference. With 0 the convolutions are plain.
        input_size: The images' width and height.
        pretrained: Must be None: the weights start random. `load_from` starts from a run.
    """

    def __init__(
        self,
        stem_width: int = 64,
        block_widths: Sequence[Sequence[int]] = ((128, 196, 128),) * 3,
        theta: float = 0.7,
        input_size: int = 256,
        pretrained: None = None,
    ) -> None:
        if pretrained:
            raise UserError(
                f"CDCN has {pretrained=}; expected None. To start from a run, set load_from."
            )
        if not (isinstance(block_widths, list | tuple) and block_widths):
            raise UserError(f"{block_widths=}; expected a list of channel counts for each block.")
        if type(stem_width) is not int or stem_width < 1:
            raise UserError(f"{stem_width=}; expected a positive channel count.")
        check_input_size(input_size, 2 ** len(block_widths))
        stem = build_layers([3, stem_width], theta)
        blocks = []
        width = stem_width
        for index, widths in enumerate(block_widths):
            check_widths(f"block_widths[{index}]", widths)
            block = build_layers([width, *widths], theta)
            blocks.append(block.append(nn.MaxPool2d(3, stride=2, padding=1)))
            width = widths[-1]
        super().__init__(
            stem,
            blocks,
            nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            width=width,
            input_size=input_size,
            mean=[127.5 / 255] * 3,
            std=[128 / 255] * 3,
            feature_maps=True,
        )
