"""Domain-adversarial training (Ganin and Lempitsky, 2015), as in SSAN and SSDG."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class DomainAdversarialLoss(nn.Module):
    """Trains a discriminator to predict a face's domain from the head's "embedding" [B, D].

    The gradient with respect to the embedding is reversed.

    Args:
        ramp: The number of steps over which the reversed gradient grows to full strength. With
            None, it is the stage's length.
        domains: The discriminator's number of outputs. Only the domains in the batch enter the
            softmax, so one model fits any protocol.
        weight: Multiplies the loss.
    """

    reads = ("embedding",)

    def __init__(
        self, head: nn.Module, ramp: int | None = None, domains: int = 32, weight: float = 1.0
    ) -> None:
        super().__init__()
        self.ramp = ramp
        self.domains = domains
        self.weight = weight
        width = getattr(head, "embedding_width", 1)  # FASModel rejects a head that makes none
        self.discriminator: Any = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.5), nn.Linear(width, domains)
        )

    def reduce_losses(self, losses: Tensor, labels: Tensor) -> Tensor:
        """Reduces per-image losses [B] to a scalar."""
        return losses.mean()

    def forward(self, features: Features, batch: Batch) -> Tensor:
        labels, domains = batch.require("labels"), batch.require("domains")
        progress = batch.require("step") / self.ramp if self.ramp else batch.require("progress")
        strength = 2 * torch.sigmoid(10 * progress) - 1
        embedding = features.made["embedding"]
        # Gradient reversal: the value of `embedding`, with its gradient multiplied by -strength.
        reversed_embedding = embedding.detach() - strength * (embedding - embedding.detach())
        logits = self.discriminator(reversed_embedding)
        domain_indices = torch.arange(self.domains, device=embedding.device)
        is_present = (domains[:, None] == domain_indices).any(dim=0)
        logits = logits.masked_fill(~is_present, -torch.inf)
        losses = F.cross_entropy(logits, domains, reduction="none")
        return self.weight * self.reduce_losses(losses, labels)
