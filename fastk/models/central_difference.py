"""The central difference convolution (Yu et al., 2020)."""

import torch.nn.functional as F
from torch import Tensor, nn


def convolve_central_difference(x: Tensor, kernel: Tensor, theta: float) -> Tensor:
    """Returns the 3 x 3 convolution of `x`, less `theta` times that with the kernel's sums.

    The second is a 1 x 1 convolution, so it is folded into the centre of `kernel` [O, I, 3, 3].
    """
    centre = F.pad(kernel.sum(dim=(2, 3), keepdim=True), (1, 1, 1, 1))
    return F.conv2d(x, kernel - theta * centre, padding=1)


class CentralDifferenceConv2d(nn.Conv2d):
    """A 3 x 3 central difference convolution with no bias. With `theta=0` it is a plain one."""

    def __init__(self, in_channels: int, out_channels: int, theta: float) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=False)
        self.theta = theta

    def forward(self, x: Tensor) -> Tensor:
        return convolve_central_difference(x, self.weight, self.theta)
