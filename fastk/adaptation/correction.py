"""What adaptation fits: a linear function of the image feature, added to the score.

It applies to any head, including one without parameters. Its closed-form solution makes
cross-validation cheap.
"""

from dataclasses import dataclass

import numpy as np
import torch

from fastk.engine.ridge_regression import solve_ridge
from fastk.models.fas_model import FASModel

RIDGE_PENALTY = 0.1  # relative to features of unit norm
THRESHOLD_UPDATE_RATE = 0.2  # below 1, because a few captures give a noisy threshold estimate


@dataclass(frozen=True)
class Correction:
    """The score offset `features @ weight + bias`, and the threshold for corrected scores."""

    weight: np.ndarray
    bias: float
    threshold: float

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight + self.bias

    @torch.no_grad()
    def add_to_model(self, model: FASModel) -> None:
        linear = model.ensure_correction()
        linear.weight.add_(linear.weight.new_tensor(self.weight))
        linear.bias.add_(self.bias)


def fit_correction(
    features: np.ndarray,
    scores: np.ndarray,
    is_live: np.ndarray,
    anchors: np.ndarray,
    threshold: float,
    margin: float,
) -> Correction:
    """Fits a ridge regression that moves each score to `margin` from the threshold.

    The regression target is 0 for a score that already has that margin, and for each anchor.

    Args:
        features: The new camera's crops, [N, D].
        scores: Their current scores, [N].
        is_live: Their labels, [N].
        anchors: Features of source crops whose scores should not change, [M, D].
        threshold: The current threshold. It moves THRESHOLD_UPDATE_RATE of the distance to the
            midpoint of the corrected class means.
        margin: The required distance from the threshold, on the side of the crop's class.
    """
    signs = np.where(is_live, 1, -1)
    offsets = signs * np.maximum(0, margin - signs * (scores - threshold))
    targets = np.concatenate([offsets, np.zeros(len(anchors))])

    rows = np.concatenate([features, anchors]).astype(float)
    mean = rows.mean(axis=0)
    variance = rows.var(axis=0)
    scale = 1 / np.sqrt(len(mean) * (variance + 0.1 * variance.mean() + 1e-12))
    design_matrix = np.column_stack([(rows - mean) * scale, np.ones(len(rows))])
    chunk = torch.from_numpy(design_matrix), torch.from_numpy(targets)
    solution = solve_ridge([chunk], RIDGE_PENALTY, use_dual_form=True).numpy()
    weight = solution[:-1] * scale
    bias = solution[-1] - mean @ weight

    corrected_scores = scores + features @ weight + bias
    midpoint = (corrected_scores[is_live].mean() + corrected_scores[~is_live].mean()) / 2
    new_threshold = threshold + THRESHOLD_UPDATE_RATE * (midpoint - threshold)
    return Correction(weight, float(bias), float(new_threshold))
