"""MMDG's steps (Lin et al., 2024). docs/methods/mmdg.md lists the differences."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from more_itertools import map_reduce
from torch import Tensor, nn

from fastk.engine.distributed import ranks
from fastk.engine.steps.gradient import GradientStep
from fastk.engine.steps.trainer import Losses, Trainer
from fastk.errors import UserError
from fastk.models.backbones.streams import stack_modalities
from fastk.models.losses import PrototypeLoss
from fastk.registry import STEPS
from fastk.structures import Batch


def project_gradients(reference: Tensor, gradients: Tensor) -> Tensor:
    """Returns the component of `gradients` along `reference` if they agree, and else the remainder.

    Both are [..., size], and their leading dimensions broadcast.
    """
    dot = (reference * gradients).sum(dim=-1, keepdim=True)
    squared_norm = reference.square().sum(dim=-1, keepdim=True)
    parallel = dot / squared_norm.clamp(min=torch.finfo(dot.dtype).tiny) * reference
    return torch.where(dot > 0, parallel, gradients - parallel)


def rebalance_gradients(gradients: Tensor, index: int, certainty: Tensor, losses: Tensor) -> Tensor:
    """Returns ReGrad's gradients [tensors, size] for tensors that belong to the modality `index`.

    Args:
        gradients: The gradient of each modality's prototype loss, [modalities, tensors, size].
        certainty: Each modality's certainty, [modalities].
        losses: Each modality's prototype loss, [modalities]. The least is the fastest modality.
    """
    gradient = gradients[index]
    is_other = (torch.arange(len(gradients), device=gradient.device) != index)[:, None, None]
    others = (gradients * is_other).sum(dim=0)
    if_fastest = certainty[index] * project_gradients(others, gradient) + others
    projections = certainty[:, None, None] * project_gradients(gradient, gradients)
    if_slower = gradient + (projections * is_other).sum(dim=0)
    return torch.where(losses.argmin() == index, if_fastest, if_slower)


def group_modality_parameters(
    model: nn.Module, modalities: Sequence[str]
) -> list[tuple[int, list[nn.Parameter]]]:
    """Returns (modality index, trainable parameters of one size), so that each list stacks.

    A parameter belongs to the first modality in its dotted name. One with none is shared.
    """
    owners = {}
    for name, parameter in model.named_parameters():
        indices = [modalities.index(part) for part in name.split(".") if part in modalities]
        if indices and parameter.requires_grad:
            owners[parameter] = indices[0]
    groups = map_reduce(owners, lambda parameter: (owners[parameter], parameter.shape))
    return [(index, parameters) for (index, _), parameters in groups.items()]


@STEPS.register_module()
class PrototypeStep(GradientStep):
    """A `GradientStep` that starts each epoch by updating prototypes from all the training data.

    Args:
        loss: The name of the model's `PrototypeLoss`.
    """

    def __init__(self, loss: str = "prototype") -> None:
        self.loss = loss
        self.next_update_epoch = 0

    def check(self, model: Any) -> None:
        if not isinstance(getattr(model.losses, self.loss, None), PrototypeLoss):
            raise UserError(
                f"{type(self).__name__} needs model.losses.{self.loss}.type=PrototypeLoss."
            )

    @torch.no_grad()
    def _update_prototypes(self, trainer: Trainer) -> None:
        loss = trainer.model.losses[self.loss]
        sums = torch.zeros_like(loss.prototypes)
        counts = torch.zeros_like(loss.has_prototype, dtype=sums.dtype)
        trainer.model.eval()
        batches = islice(trainer.data.every_batch(), ranks.get_rank(), None, ranks.get_world_size())
        for batch in batches:
            batch_sums, batch_counts = loss.sum_features(trainer.forward(batch), batch)
            sums += batch_sums
            counts += batch_counts
        trainer.model.train()
        ranks.all_reduce([sums, counts])
        loss.update_prototypes(sums, counts)

    def run(self, trainer: Trainer, batch: Batch) -> dict[str, Tensor]:
        if trainer.epoch >= self.next_update_epoch:
            self._update_prototypes(trainer)
            self.next_update_epoch = int(trainer.epoch) + 1
        return super().run(trainer, batch)


@STEPS.register_module()
class ReGradStep(PrototypeStep):
    """A `PrototypeStep` that rebalances the prototype losses' gradients between the modalities.

    It changes the gradient of each parameter that has a modality in its dotted name. With no
    `UncertaintyAdapter`, a present modality's certainty is 1.

    Args:
        loss: The name of the model's `PrototypeLoss`.
    """

    def compute_losses(self, trainer: Trainer, batch: Batch) -> Losses:
        """Returns the model's losses. The gradient of `loss` is ReGrad's."""
        modalities = trainer.model.modalities
        features = trainer.forward(batch)
        losses = trainer.losses(batch, features)
        terms = [losses[f"{self.loss}.{name}"] for name in modalities]
        groups = group_modality_parameters(trainer.model, modalities)
        if not groups or not terms[0].requires_grad:
            return losses
        parameters = [parameter for _, group in groups for parameter in group]
        term_gradients = []
        for term in terms:
            gradients = torch.autograd.grad(
                term, parameters, retain_graph=True, materialize_grads=True
            )
            term_gradients.append(dict(zip(parameters, gradients, strict=True)))

        present = stack_modalities(features.present, modalities)
        certainty = features.made.get("certainty", present).float().mean(dim=0)
        # A modality that no sample has would otherwise be the fastest, with a loss of zero.
        term_values = torch.where(present.any(dim=0), torch.stack(terms).detach(), torch.inf)
        # The gradient of <correction, parameter> is the correction.
        products = []
        for index, group in groups:
            stacked = torch.stack(
                [by_parameter[p] for by_parameter in term_gradients for p in group]
            )
            stacked = stacked.reshape(len(modalities), len(group), -1)
            rebalanced = rebalance_gradients(stacked, index, certainty, term_values)
            correction = rebalanced - stacked.sum(dim=0)
            products.append((correction.flatten() * torch.stack([*group]).flatten()).sum())
        surrogate = torch.stack(products).sum()
        return losses | {"loss": losses["loss"] + (surrogate - surrogate.detach())}
