"""The supervised contrastive loss (Khosla et al., 2020), which several methods build on."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.registry import LOSSES
from fastk.structures import Batch, Features


def compute_supcon_loss(z: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Returns the supervised contrastive loss.

    Args:
        z: Features [views, B, D].
        keys: Integers [views, B] or [B]. Features with equal keys are positive pairs.
        temperature: Divides the dot products.
    """
    keys = keys.expand(z.shape[:2]).flatten()
    z = z.flatten(0, 1).float()
    is_diagonal = torch.eye(len(z), dtype=torch.bool, device=z.device)
    with torch.autocast(z.device.type, enabled=False):  # a low temperature amplifies bf16's error
        similarity = z @ z.T / temperature
    log_denominator = similarity.masked_fill(is_diagonal, -torch.inf).logsumexp(1, keepdim=True)
    pair_losses = log_denominator - similarity
    is_positive = (keys[:, None] == keys) & ~is_diagonal
    return ((pair_losses * is_positive).sum(dim=1) / is_positive.sum(dim=1).clamp(min=1)).mean()


def compute_simclr_loss(z: Tensor, temperature: float) -> Tensor:
    """Returns SimCLR's loss on z [views, B, D]: the views of one image are positive pairs."""
    image_indices = torch.arange(z.shape[1], device=z.device)
    return compute_supcon_loss(F.normalize(z.float(), dim=-1), image_indices, temperature)


def build_projector(width: int, hidden: int, output: int) -> nn.Sequential:
    """Returns SimCLR's projection network, from [B, width] to [B, output]."""
    return nn.Sequential(
        nn.Linear(width, hidden),
        nn.BatchNorm1d(hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.BatchNorm1d(hidden),
        nn.ReLU(),
        nn.Linear(hidden, output),
    )


@LOSSES.register_module()
class SupConLoss(nn.Module):
    """A contrastive loss on normalised features [views, B, D]. Positive pairs share a class.

    Args:
        by_domain: Whether positive pairs must also share a domain, as in SA-FAS and GAC-FAS.
        temperature: Divides the cosines.
        weight: Multiplies the loss.
    """

    reads = ("views",)

    def __init__(
        self, by_domain: bool = True, temperature: float = 0.1, weight: float = 1.0
    ) -> None:
        super().__init__()
        self.by_domain = by_domain
        self.temperature = temperature
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        keys = batch.require("view_labels")
        if self.by_domain:
            keys = keys + 2 * batch.require("domains")
        z = F.normalize(features.views, dim=-1)
        return self.weight * compute_supcon_loss(z, keys, self.temperature)
