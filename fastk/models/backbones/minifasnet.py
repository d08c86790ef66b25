"""MiniFASNet, the pruned MobileFaceNet of Minivision's Silent-Face-Anti-Spoofing.

The original takes BGR. The first layer's weights are reordered here, so that it takes RGB.
"""

from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones.backbone import Backbone, check_input_size
from fastk.models.weights import load_weights_strictly, read_weights
from fastk.registry import BACKBONES
from fastk.runtime.model_files import resolve_model_file

STAGE_WIDTHS = (32, 64, 128, 128)  # of the stem and of each stage
HIDDEN_WIDTHS = {  # of each bottleneck, by stage; the first of a stage halves the resolution
    "V2": [(103, 13, 13, 13, 13), (231, 231, 52, 26, 77, 26, 26), (308, 26, 26)],
    "V1SE": [(103, 13, 26, 13, 52), (231, 154, 52, 26, 52, 26, 26), (308, 26, 26)],
}
INPUT_SIZE, STRIDE = 80, 16
FINAL_CONV_WIDTH = 512
EMBEDDING_WIDTH = 128
CLASS_COUNT = 3


def _build_conv_bn(
    in_channels: int, out_channels: int, kernel_size: int = 1, **options: int
) -> list[nn.Module]:
    """Returns a convolution and a batch norm. With `kernel_size` > 1, it defaults to depthwise."""
    groups = in_channels if kernel_size > 1 else 1
    settings: dict[str, Any] = {"groups": groups, "padding": kernel_size // 2, **options}
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, bias=False, **settings)
    return [conv, nn.BatchNorm2d(out_channels)]


class Bottleneck(nn.Module):
    """Pointwise, depthwise and pointwise convolutions, with a skip connection at stride 1.

    Args:
        use_se: Whether to add a squeeze-and-excitation gate.
    """

    def __init__(
        self, in_channels: int, hidden: int, out_channels: int, stride: int, use_se: bool
    ) -> None:
        super().__init__()
        self.is_residual = stride == 1
        self.layers = nn.Sequential(
            *_build_conv_bn(in_channels, hidden),
            nn.PReLU(hidden),
            *_build_conv_bn(hidden, hidden, 3, stride=stride),
            nn.PReLU(hidden),
            *_build_conv_bn(hidden, out_channels),
        )
        self.gate = None
        if use_se:
            self.gate = nn.Sequential(
                nn.AdaptiveAvgPool2d(1),
                *_build_conv_bn(out_channels, out_channels // 4),
                nn.ReLU(),
                *_build_conv_bn(out_channels // 4, out_channels),
            )

    def forward(self, x: Tensor) -> Tensor:
        y = self.layers(x)
        if self.gate:
            y = y * self.gate(y).sigmoid()
        return x + y if self.is_residual else y


def _resample_kernel(convolution: Any, size: int) -> None:
    """Resizes the kernel in place, and scales it by the ratio of the areas."""
    weight = convolution.weight.detach()
    if weight.shape[-1] != size:
        scale = (weight.shape[-1] / size) ** 2
        resampled = F.interpolate(weight, (size, size), mode="bilinear", antialias=True)
        convolution.weight = nn.Parameter(scale * resampled)
        convolution.kernel_size = (size, size)


@BACKBONES.register_module()
class MiniFASNet(Backbone):
    """Images [B, 3, 80, 80] to an embedding [B, 128], through three blocks of feature maps.

    Args:
        variant: "V2" or "V1SE".
        pretrained: The name or path of the original weights file, or None for random weights.
        classifier: Returns the original classifier's logits [B, 3] instead. Index 1 is live.
        input_size: The images' width and height. The last kernel, which covers the whole feature
            map, is resampled to fit.
    """

    antialias = False  # as in its training: the network uses aliasing as a feature

    def __init__(
        self,
        variant: str,
        pretrained: str | None,
        classifier: bool = False,
        input_size: int = INPUT_SIZE,
    ) -> None:
        check_input_size(input_size, STRIDE)
        if variant not in HIDDEN_WIDTHS:
            raise UserError(f"MiniFASNet has {variant=}; expected {' or '.join(HIDDEN_WIDTHS)}.")
        stem_width = STAGE_WIDTHS[0]
        stem = nn.Sequential(
            *_build_conv_bn(3, stem_width, 3, stride=2, groups=1),
            nn.PReLU(stem_width),
            *_build_conv_bn(stem_width, stem_width, 3),
            nn.PReLU(stem_width),
        )
        stages = []
        for index, (first_hidden, *other_hiddens) in enumerate(HIDDEN_WIDTHS[variant]):
            in_channels, width = STAGE_WIDTHS[index : index + 2]
            stage = [Bottleneck(in_channels, first_hidden, width, stride=2, use_se=False)]
            for number, hidden in enumerate(other_hiddens, 1):
                use_se = variant == "V1SE" and number == len(other_hiddens)
                stage.append(Bottleneck(width, hidden, width, stride=1, use_se=use_se))
            stages.append(nn.Sequential(*stage))
        pool = nn.Sequential(
            *_build_conv_bn(STAGE_WIDTHS[-1], FINAL_CONV_WIDTH),
            nn.PReLU(FINAL_CONV_WIDTH),
            *_build_conv_bn(FINAL_CONV_WIDTH, FINAL_CONV_WIDTH, 5, padding=0),
            nn.Flatten(),
            nn.Linear(FINAL_CONV_WIDTH, EMBEDDING_WIDTH, bias=False),
            nn.BatchNorm1d(EMBEDDING_WIDTH),
            nn.Linear(EMBEDDING_WIDTH, CLASS_COUNT, bias=False),
        )
        if pretrained:
            network = nn.Sequential(stem, *stages, pool)
            original_weights = read_weights(resolve_model_file(pretrained))
            # The original has the same tensors in the same order, under different keys.
            weights = dict(zip(network.state_dict(), original_weights.values(), strict=False))
            weights["0.0.weight"] = torch.flip(weights["0.0.weight"], [1])  # BGR to RGB
            load_weights_strictly(network, weights, pretrained)
        _resample_kernel(pool[3], ceil(input_size / STRIDE))
        super().__init__(
            stem,
            stages,
            pool if classifier else pool[:-1],
            width=CLASS_COUNT if classifier else EMBEDDING_WIDTH,
            input_size=input_size,
            mean=[0.0] * 3,
            std=[1 / 255] * 3,
            feature_maps=True,
        )
