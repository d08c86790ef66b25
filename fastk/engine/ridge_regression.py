"""The closed-form ridge solver that training and adaptation share."""

from collections.abc import Iterable

import torch
from torch import Tensor


def solve_ridge(
    chunks: Iterable[tuple[Tensor, Tensor]], penalty: float, use_dual_form: bool
) -> Tensor:
    """Returns the weights w, [D], that minimise |Xw - y|^2 + penalty |w|^2.

    Args:
        chunks: Consecutive rows of X, [rows, D], with their targets y, [rows]. N rows in total.
        penalty: The positive coefficient of the squared norm.
        use_dual_form: Solves the N x N system, which is the smaller one if N < D. Otherwise
            accumulates the D x D system, with one chunk in memory at a time.
    """
    if use_dual_form:
        features, targets = map(torch.cat, zip(*chunks, strict=True))
        return _solve_regularized(features @ features.T, targets, penalty) @ features
    remaining_chunks = iter(chunks)
    features, targets = next(remaining_chunks)
    gram = features.T @ features
    right_side = targets @ features
    for features, targets in remaining_chunks:
        gram.addmm_(features.T, features)
        right_side += targets @ features
    return _solve_regularized(gram, right_side, penalty)


def _solve_regularized(gram: Tensor, right_side: Tensor, penalty: float) -> Tensor:
    """Solves (gram + penalty I) x = right_side. Modifies `gram` in place."""
    gram.diagonal().add_(penalty)
    return torch.cholesky_solve(right_side[:, None], torch.linalg.cholesky(gram))[:, 0]
