"""Rounds weight matrices to 4 bits, which an export then stores in a seventh of the space."""

import torch
from torch import Tensor, nn

GROUP_SIZE = 32  # consecutive inputs that share a scale
MIN_CODE, MAX_CODE = -8, 7


def encode_matrix(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Encodes `matrix` [outputs, inputs], with inputs a multiple of GROUP_SIZE.

    Returns:
        The codes, int8 [outputs, groups, GROUP_SIZE], and their scales, float16 [outputs, groups,
        1]. Their product is the rounded matrix, and encoding that again loses nothing.
    """
    groups = matrix.unflatten(1, (-1, GROUP_SIZE))
    extremes = groups.gather(2, groups.abs().argmax(dim=2, keepdim=True))
    scales = (extremes / MIN_CODE).half()
    codes = (groups / scales).nan_to_num(0).round().clamp(MIN_CODE, MAX_CODE)
    return codes.to(torch.int8), scales


def decode_matrix(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes * scales.float()).flatten(1)


@torch.no_grad()
def round_matrices(module: nn.Module) -> None:
    """Rounds each weight matrix of `module` in place, if its inputs are whole groups."""
    for parameter in module.parameters():
        if parameter.ndim == 2 and parameter.shape[1] % GROUP_SIZE == 0:
            parameter.copy_(decode_matrix(*encode_matrix(parameter)))
