"""Early fusion: the baseline that multi-modal papers put in front of RGB methods.

No release defines its widths or initial weights. Here it starts as the identity on RGB, plus a
tint from each other modality. From zero weights, a learning rate such as FLIP's 1e-6 would leave
those modalities invisible.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.runtime.modalities import DEPTH, INFRARED, RGB

INITIAL_TINTS = {DEPTH: (0.5, 0.5, 0.0), INFRARED: (0.0, 0.5, 0.5)}  # added to R, G and B


class EarlyFusion(nn.Module):
    """A 1x1 convolution from the stacked modalities to the three channels of an RGB backbone.

    Its weights are the difference from the identity, so weight decay keeps the colour image.
    """

    def __init__(self, modalities: Sequence[str]) -> None:
        super().__init__()
        self.modalities = modalities
        tints = torch.tensor([INITIAL_TINTS[name] for name in modalities[1:]])
        self.weight = nn.Parameter(torch.cat([torch.zeros(3, 3), tints.T], dim=1)[..., None, None])
        self.bias = nn.Parameter(torch.zeros(3))

    def forward(self, inputs: Mapping[str, Tensor], present: Mapping[str, Tensor]) -> Tensor:
        """Maps inputs [N, 3 or 1, H, W] and masks [N] to [N, 3, H, W].

        An absent modality adds nothing, and so differs from a black one.
        """
        channels = [
            (inputs[name] - 0.5) * present[name][:, None, None, None] for name in self.modalities
        ]
        return inputs[RGB] + F.conv2d(torch.cat(channels, dim=1), self.weight, self.bias)
