"""Fits a linear head in closed form."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastk.engine.distributed import ranks
from fastk.engine.ridge_regression import solve_ridge
from fastk.engine.steps.trainer import Trainer
from fastk.errors import UserError
from fastk.models.fas_model import FASModel
from fastk.models.heads import HeadWithPrior, StandardisedHead
from fastk.models.losses import SquaredErrorLoss
from fastk.registry import STEPS
from fastk.structures import Batch


def _iter_features(trainer: Trainer) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the features, [B, D], of each fixed view, and their groups, 2 * domain + label."""
    for batch in trainer.data.every_batch():
        groups = 2 * batch.require("domains") + batch.require("labels")
        yield trainer.forward(batch).image, groups


def _sum_by_group(trainer: Trainer, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each group's row count, [G], and its sums of features and of squares, [G, width]."""
    group_count = 2 * len(trainer.data.domain_names)
    # On the CPU, because MPS has no float64.
    counts = torch.zeros(group_count, dtype=torch.float64, device="cpu")
    sums = counts.new_zeros(group_count, width)
    squared_sums = torch.zeros_like(sums)
    for features, groups in _iter_features(trainer):
        features = features.cpu().double()
        membership = torch.eye(group_count)[groups.cpu()].T.double()  # [G, B]
        counts += membership.sum(dim=1)
        sums += membership @ features
        squared_sums += membership @ features.square()
    return counts, sums, squared_sums


def _compute_row_weights(counts: Tensor) -> Tensor:
    """Returns the weight of one row of each group, [G]: equal for classes, then for domains."""
    is_present = counts.view(-1, 2) > 0  # [domains, classes]
    group_weights = is_present / is_present.sum(dim=0).clamp(min=1) / 2
    return group_weights.flatten() / counts.clamp(min=1)


@STEPS.register_module()
class RidgeStep:
    """Ridge regression on all the training data, in one step.

    It sets a `StandardisedHead` to the minimum of `SquaredErrorLoss` under the optimizer's
    `weight_decay`, with classes and domains weighted as `BalancedSampler` draws them. The prior
    of a `HeadWithPrior` has no part in the fit.
    """

    is_fitted = False

    def check(self, model: FASModel) -> None:
        trainable_modules = {
            name.partition(".")[0]
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        loss_types = [type(loss) for loss in model.losses.values()]
        has_linear_head = type(model.head) in (StandardisedHead, HeadWithPrior)
        is_linear = trainable_modules == {"head"} and has_linear_head and not model.has_correction
        if not is_linear or loss_types != [SquaredErrorLoss]:
            raise UserError(
                "RidgeStep trains only a StandardisedHead, with one SquaredErrorLoss. For anything "
                "else, set train_cfg.step.type=GradientStep, a learning rate and more steps."
            )

    @torch.no_grad()
    def run(self, trainer: Trainer, batch: Batch) -> dict[str, Tensor]:
        trainer.model.eval()
        if not self.is_fitted:
            self._fit_head(trainer, trainer.model.head, *trainer.model.losses.values())
            self.is_fitted = True
        return trainer.losses(batch)

    def _fit_head(self, trainer: Trainer, head: Any, loss: Any) -> None:
        weight_decay = trainer.optimizer.param_groups[0].get("weight_decay", 0)
        penalty = weight_decay / loss.weight
        if not penalty > 0:
            raise UserError(
                "RidgeStep needs train_cfg.optimizer.weight_decay above 0, and a positive loss "
                f"weight; got weight_decay={weight_decay} and weight={loss.weight}."
            )
        counts, sums, squared_sums = _sum_by_group(trainer, head.width)
        row_weights = _compute_row_weights(counts)
        mean = row_weights @ sums
        head.running_mean.copy_(mean)
        head.running_var.copy_((row_weights @ squared_sums - mean.square()).clamp(min=0))
        head.seen.fill_(head.batches)

        def iter_weighted_rows() -> Iterator[tuple[Tensor, Tensor]]:
            for features, groups in _iter_features(trainer):
                features = head.standardize_features(features)
                rows = torch.cat([features, torch.ones_like(features[:, :1])], dim=1)
                targets = loss.target * (2 * (groups % 2) - 1)
                scales = row_weights.sqrt().float().to(rows.device)[groups]
                yield rows * scales[:, None], targets * scales

        use_dual_form = bool(counts.sum() <= head.width)
        solution = solve_ridge(iter_weighted_rows(), penalty, use_dual_form)
        ranks.broadcast([solution])
        head.classifier.weight.copy_(solution[:-1])
        head.classifier.bias.copy_(solution[-1])
