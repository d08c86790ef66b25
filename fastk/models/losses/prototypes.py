"""MMDG's single-side prototypical loss (Lin et al., 2024)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones.streams import stack_modalities
from fastk.registry import LOSSES
from fastk.structures import Batch, Features

MASKED_LOGIT = -1e9  # finite, so that a modality with no prototype has a finite loss


def _get_prototype_indices(batch: Batch) -> Tensor:
    """Returns 0 for a live face, and 1 + its domain for a spoof."""
    return (1 - batch.require("labels")) * (1 + batch.require("domains"))


@LOSSES.register_module()
class PrototypeLoss(nn.Module):
    """A term for each modality: the cross-entropy of its feature's negated distances to prototypes.

    A prototype is the mean feature of all live faces, or of one domain's spoofs. `PrototypeStep`
    updates them. A sample is skipped if it lacks the modality, or if its class has no prototype.

    Args:
        momentum: The previous prototype's weight in an update.
        weight: Multiplies each term.
    """

    reads = ("modality_features",)
    required_step = "PrototypeStep"
    prototypes: Tensor  # [modalities, 1 + domains, width]
    has_prototype: Tensor  # [modalities, 1 + domains]

    def __init__(
        self,
        width: int,
        modalities: Sequence[str],
        num_domains: int,
        momentum: float = 0.2,
        weight: float = 0.3,
    ) -> None:
        super().__init__()
        if not 0 <= momentum < 1:
            raise UserError(f"PrototypeLoss has {momentum=}; expected at least 0 and below 1.")
        self.modalities = modalities
        self.domains = num_domains
        self.momentum = momentum
        self.weight = weight
        shape = (len(modalities), 1 + num_domains)
        self.register_buffer("prototypes", torch.zeros(*shape, width // len(modalities)))
        self.register_buffer("has_prototype", torch.zeros(shape, dtype=torch.bool))

    def _get_membership(self, features: Features, batch: Batch) -> Tensor:
        """Returns [B, modalities, 1 + domains]: whether a present feature is of that class."""
        indices = _get_prototype_indices(batch)
        in_class = indices[:, None] == torch.arange(1 + self.domains, device=indices.device)
        return stack_modalities(features.present, self.modalities)[..., None] & in_class[:, None]

    def sum_features(self, features: Features, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the batch's sum of features, and their count, for each prototype."""
        membership = self._get_membership(features, batch).float()
        sums = torch.einsum("bmc,bmw->mcw", membership, features.made["modality_features"])
        return sums, membership.sum(dim=0)

    def update_prototypes(self, sums: Tensor, counts: Tensor) -> None:
        """Moves the prototypes towards `sums / counts` in place. A count of zero changes none."""
        is_seen = counts > 0
        rates = (1 - self.momentum * self.has_prototype) * is_seen
        self.prototypes.lerp_(sums / counts.clamp(min=1)[..., None], rates[..., None])
        self.has_prototype |= is_seen

    def forward(self, features: Features, batch: Batch) -> dict[str, Tensor]:
        differences = features.made["modality_features"][:, :, None] - self.prototypes
        logits = torch.where(self.has_prototype, -differences.norm(dim=-1), MASKED_LOGIT)
        targets = self._get_membership(features, batch) & self.has_prototype
        sums = -(F.log_softmax(logits, dim=-1) * targets).sum(dim=(0, 2))
        means = self.weight * sums / targets.sum(dim=(0, 2)).clamp(min=1)
        return dict(zip(self.modalities, means.unbind(), strict=True))
