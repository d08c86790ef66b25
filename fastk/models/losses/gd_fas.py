"""GD-FAS's losses (Jung et al., 2025). docs/methods/gd_fas.md lists the differences."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.models.losses.contrastive import (
    build_projector,
    compute_simclr_loss,
    compute_supcon_loss,
)
from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class GroupScaledLoss(nn.Module):
    """Every view's cross-entropy, weighted towards the groups with the higher losses.

    A group is one class of one domain.

    Args:
        spread: The group weights are between 1 - spread / 2 and 1 + spread / 2.
    """

    reads = ("view_logits",)

    def __init__(self, num_domains: int, spread: float = 1.5) -> None:
        super().__init__()
        self.domains = num_domains
        self.spread = spread

    def forward(self, features: Features, batch: Batch) -> Tensor:
        labels = batch.require("view_labels")
        groups = (labels + 2 * batch.require("domains")).flatten()
        in_group = groups[:, None] == torch.arange(2 * self.domains, device=groups.device)
        logits = features.view_logits.flatten(0, 1)
        losses = F.cross_entropy(logits, labels.flatten(), reduction="none")
        group_losses = (losses[:, None] * in_group).mean(dim=0)
        is_present = in_group.any(dim=0)
        group_count = is_present.sum()
        centred = (group_losses - group_losses.sum() / group_count).detach() * is_present
        std = (centred.square().sum() / group_count).sqrt().clamp(min=1e-8)
        temperature = math.log(max(self.domains, 2)) / 2
        weights = 1 + self.spread * (torch.sigmoid(centred / std / temperature) - 0.5)
        return (group_losses * weights).sum()


def _project_onto(x: Tensor, direction: Tensor) -> Tensor:
    """Returns the component of `x` [..., D] along `direction` [D]."""
    return (x * direction).sum(dim=-1, keepdim=True) * direction / direction.square().sum()


@LOSSES.register_module()
class OrthogonalDomainLoss(nn.Module):
    """A contrastive loss by domain, on the feature component orthogonal to the class texts.

    Args:
        prompt: The name of a prompt that is the same for every image of a class.
        temperature: Divides the dot products of those components, which are not normalised.
        weight: Multiplies the loss.
    """

    per_class = True
    compares_with_text = ("image",)

    def __init__(
        self, prompt: str = "classes", temperature: float = 0.1, weight: float = 0.8
    ) -> None:
        super().__init__()
        self.reads = (prompt, "views")
        self.temperature = temperature
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        views = features.views
        spoof, live = features.text[self.reads[0]].mean(dim=-2)
        orthogonal_live = live - _project_onto(live, spoof)  # Gram-Schmidt
        text_component = _project_onto(views, spoof) + _project_onto(views, orthogonal_live)
        residual = views - text_component.detach()
        loss = compute_supcon_loss(residual, batch.require("domains"), self.temperature)
        feature_count = views.shape[0] * views.shape[1]
        return self.weight * loss / (feature_count - 1)


@LOSSES.register_module()
class ProjectedViewLoss(nn.Module):
    """Two terms on a projection of every view: SimCLR's loss, and a classifier's cross-entropy.

    Args:
        hidden: The width of the projection network's two hidden layers.
        output: The size of the projected feature.
        temperature: Divides the cosines.
        view_weight: Multiplies SimCLR's loss.
    """

    reads = ("views",)
    views = 2

    def __init__(
        self,
        width: int,
        hidden: int = 4096,
        output: int = 256,
        temperature: float = 0.8,
        view_weight: float = 0.1,
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.view_weight = view_weight
        self.projector = build_projector(width, hidden, output)
        self.projector.extend([nn.BatchNorm1d(output), nn.ReLU()])
        self.classifier = nn.Linear(output, 2)

    def forward(self, features: Features, batch: Batch) -> dict[str, Tensor]:
        labels = batch.require("view_labels")
        projected = self.projector(features.views.flatten(0, 1))
        simclr_loss = compute_simclr_loss(projected.unflatten(0, labels.shape), self.temperature)
        return {
            "views": self.view_weight * simclr_loss,
            "classes": F.cross_entropy(self.classifier(projected), labels.flatten()),
        }
