"""GAC-FAS's step (Le and Woo, 2024). docs/methods/gac_fas.md lists the differences."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from fastk.engine.distributed import ranks
from fastk.engine.steps.gradient import GradientStep
from fastk.engine.steps.trainer import Trainer
from fastk.errors import UserError
from fastk.models.losses import DomainMeanLoss
from fastk.registry import STEPS
from fastk.structures import Batch


@contextmanager
def _restore_on_exit(tensors: Sequence[Tensor]) -> Iterator[None]:
    saved_values = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, saved_values, strict=True):
            tensor.data.copy_(value)


def _copy_gradients(weights: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()
        for weight in weights
    ]


@STEPS.register_module()
class DomainAscentStep(GradientStep):
    """Adds to the gradient its mean over perturbed weights, one ascent point per domain.

    Args:
        start: The stage's epoch, from 0, before which this is a `GradientStep`.
        radius: The norm of the ascent, relative to the weights' magnitudes.
        descent: The learning rate of a descent on all domains' loss, added to each perturbation.
        loss: The name of the model's `DomainMeanLoss`.
    """

    def __init__(
        self,
        start: float = 0,
        radius: float = 0.1,
        descent: float = 2e-4,
        loss: str = "classification",
    ) -> None:
        self.start = start
        self.radius = radius
        self.descent = descent
        self.loss = loss

    def check(self, model: Any) -> None:
        if not isinstance(getattr(model.losses, self.loss, None), DomainMeanLoss):
            raise UserError(f"DomainAscentStep needs model.losses.{self.loss}.type=DomainMeanLoss.")

    def run(self, trainer: Trainer, batch: Batch) -> dict[str, Tensor]:
        if trainer.epoch < self.start:
            return super().run(trainer, batch)
        losses = trainer.backward(batch)
        named_weights = {
            name: parameter
            for name, parameter in trainer.model.named_parameters()
            if parameter.grad is not None
        }
        weights = [*named_weights.values()]

        def compute_gradients(*term_names: str) -> list[Tensor]:
            def sum_terms(micro_batch: Batch) -> dict[str, Tensor]:
                terms = trainer.losses(micro_batch)
                return {"loss": torch.stack([terms[name] for name in term_names]).sum()}

            trainer.backward(batch, sum_terms)
            return _copy_gradients(weights)

        total_gradients = _copy_gradients(weights)
        domain_terms = [name for name in losses if name.startswith(f"{self.loss}.")]
        domain_losses = torch.stack([losses[name] for name in domain_terms])
        ranks.all_reduce([domain_losses])
        # A domain that is in no rank's batch has a loss of zero.
        present_terms = list(compress(domain_terms, domain_losses.tolist()))
        scales = [
            weight.detach().abs() if "weight" in name else 1
            for name, weight in named_weights.items()
        ]
        with _restore_on_exit([*trainer.model.buffers()]):  # such as BatchNorm's statistics
            domain_gradients = [compute_gradients(name) for name in present_terms]
            descents = [self.descent * sum(terms) for terms in zip(*domain_gradients, strict=True)]
            for gradients in domain_gradients:
                ascents = [scale * grad for scale, grad in zip(scales, gradients, strict=True)]
                step_size = self.radius / get_total_norm(ascents).clamp(min=1e-12)
                with _restore_on_exit(weights):
                    for index, weight in enumerate(weights):
                        weight.data += step_size * scales[index] * ascents[index] - descents[index]
                    perturbed_gradients = compute_gradients(*domain_terms)
                    for total, gradient in zip(total_gradients, perturbed_gradients, strict=True):
                        total += gradient / len(domain_gradients)
        for weight, gradient in zip(weights, total_gradients, strict=True):
            weight.grad = gradient
        trainer.update()
        return losses
