"""SSDG's losses (Jia et al., 2020), which align live faces across domains, but not spoofs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.models.losses.adversarial import DomainAdversarialLoss
from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class AsymmetricTripletLoss(nn.Module):
    """The triplet loss on the head's "embedding" [B, D], averaged over the nonzero triplets.

    All live faces form one class. The spoofs of each domain form a class of their own.

    Args:
        margin: The minimum by which a negative's distance should exceed a positive's.
        weight: Multiplies the loss.
    """

    reads = ("embedding",)

    def __init__(self, margin: float = 0.1, weight: float = 1.0) -> None:
        super().__init__()
        self.margin = margin
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        labels, domains = batch.require("labels"), batch.require("domains")
        embedding = features.made["embedding"]
        classes = (1 - labels) * (1 + domains)  # 0 for live, and 1 + domain for a spoof
        distance = (embedding[:, None] - embedding).norm(dim=-1)
        is_same_class = classes[:, None] == classes
        is_diagonal = torch.eye(len(embedding), dtype=torch.bool, device=embedding.device)
        is_positive = is_same_class & ~is_diagonal
        # [anchor, positive, negative]
        losses = F.relu(distance[:, :, None] - distance[:, None] + self.margin)
        losses = losses * (is_positive[:, :, None] & ~is_same_class[:, None])
        return self.weight * losses.sum() / (losses > 0).sum().clamp(min=1)


@LOSSES.register_module()
class SingleSideAdversarialLoss(DomainAdversarialLoss):
    """`DomainAdversarialLoss` for the live faces alone, with the same options."""

    def __init__(
        self, head: nn.Module, ramp: int = 4000, domains: int = 32, weight: float = 0.5
    ) -> None:
        super().__init__(head, ramp, domains, weight)
        for layer, std in ((self.discriminator[0], 0.01), (self.discriminator[-1], 0.3)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def reduce_losses(self, losses: Tensor, labels: Tensor) -> Tensor:
        return (losses * labels).sum() / labels.sum().clamp(min=1)
