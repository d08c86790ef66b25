"""Quantises the weights of one matrix multiplication to int8, using its calibration inputs.

Inputs are centred, and channels are rescaled so that a transformer's outlier channels do not
determine the quantisation step (SmoothQuant; Xiao et al., 2023). Each row of weights compensates
for the rounding error of the preceding rows (GPTQ; Frantar et al., 2023).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Processors without VNNI add the products of rows 2k and 2k + 1 in 16 bits, which overflow unless
# the sum of the two weights has the same bound.
MAX_WEIGHT = 127
DAMPING = 0.01  # as a fraction of the mean variance; small eigenvalues are poorly estimated
BLOCK_SIZE = 128  # rows whose errors are propagated in one matrix multiplication
EPSILON = 1e-12


class InputStatistics:
    """Running statistics of a matrix multiplication's input rows, each of `width` channels."""

    def __init__(self, width: int) -> None:
        self.row_count = 0
        self.sum = torch.zeros(width)
        self.gram_matrix = torch.zeros(width, width)
        self.minimum = torch.full((width,), torch.inf)
        self.maximum = torch.full((width,), -torch.inf)

    def add_rows(self, values: np.ndarray) -> None:
        """Accumulates `values`, [..., width]."""
        rows = torch.from_numpy(values).flatten(0, -2)
        self.row_count += len(rows)
        self.sum += rows.sum(dim=0)
        self.gram_matrix.addmm_(rows.T, rows)
        self.minimum = self.minimum.minimum(rows.amin(0))
        self.maximum = self.maximum.maximum(rows.amax(0))


@dataclass(frozen=True)
class QuantizedMatrix:
    """x @ W is approximately ((x - mean) * input_scale) @ (weights * weight_scale) + bias."""

    mean: np.ndarray  # [inputs]
    input_scale: np.ndarray  # [inputs]
    weights: np.ndarray  # int8 [inputs, outputs]
    weight_scale: np.ndarray  # [outputs]
    bias: np.ndarray  # [outputs]


def _round_with_gptq(weights: Tensor, covariance: Tensor) -> Tensor:
    """Rounds `weights` [inputs, outputs] row by row, given the inputs' `covariance`."""
    identity = torch.eye(len(covariance))
    damping = DAMPING * covariance.diagonal().mean().clamp(min=EPSILON)
    damped_covariance = covariance + damping * identity
    # The upper Cholesky factor of the inverse, from one factorisation in reverse order.
    factor = torch.linalg.cholesky(damped_covariance.flip(0, 1)).flip(0, 1)
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=True)
    weights = weights.clone()
    for start in range(0, len(weights), BLOCK_SIZE):
        stop = start + BLOCK_SIZE
        block = weights[start:stop]
        block_factor = inverse_factor[start:stop, start:stop]
        errors = torch.empty_like(block)
        for i, row in enumerate(block):
            rounded = row.round().clamp(-MAX_WEIGHT, MAX_WEIGHT)
            if i % 2:
                rounded.clamp_(-MAX_WEIGHT - block[i - 1], MAX_WEIGHT - block[i - 1])
            errors[i] = (row - rounded) / block_factor[i, i]
            block[i + 1 :].addr_(block_factor[i, i + 1 :], errors[i], alpha=-1)
            block[i] = rounded
        weights[stop:].addmm_(inverse_factor[start:stop, stop:].T, errors, alpha=-1)
    return weights.to(torch.int8)


def _clamp_magnitudes(magnitudes: Tensor) -> Tensor:
    """Clamps to 5% of the mean: a channel near zero in calibration can be large at inference."""
    return magnitudes.maximum(0.05 * magnitudes.mean()).clamp(min=EPSILON)


def quantize_matrix(matrix: np.ndarray, statistics: InputStatistics) -> QuantizedMatrix:
    """Quantises `matrix`, [inputs, outputs], for inputs with these `statistics`."""
    weights = torch.tensor(matrix)
    mean = statistics.sum / statistics.row_count
    max_deviation = (statistics.maximum - mean).maximum(mean - statistics.minimum)
    weight_rms = weights.square().mean(dim=1).sqrt()
    input_scale = (_clamp_magnitudes(weight_rms) / _clamp_magnitudes(max_deviation)).sqrt()

    covariance = statistics.gram_matrix / statistics.row_count - mean.outer(mean)
    scaled_covariance = covariance * input_scale.outer(input_scale)
    scaled_weights = weights / input_scale[:, None]
    pair_sums = scaled_weights[:-1:2] + scaled_weights[1::2]
    max_magnitude = torch.cat([scaled_weights, pair_sums]).abs().amax(dim=0)
    weight_scale = max_magnitude.clamp(min=EPSILON) / MAX_WEIGHT
    return QuantizedMatrix(
        mean=mean.numpy(),
        input_scale=input_scale.numpy(),
        weights=_round_with_gptq(scaled_weights / weight_scale, scaled_covariance).numpy(),
        weight_scale=weight_scale.numpy(),
        bias=(mean @ weights).numpy(),
    )
