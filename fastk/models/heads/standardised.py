"""A linear probe for features whose scales differ widely."""

import torch
from torch import Tensor, nn

from fastk.registry import FUSION_HEADS
from fastk.structures import Features


@FUSION_HEADS.register_module()
class StandardisedHead(nn.Module):
    """A linear classifier on the standardised image feature [B, width]. Gives logits [B, 2].

    The feature is scaled to about unit length. With SquaredErrorLoss and weight decay this is
    ridge regression, and the same decay suits any width.

    Args:
        batches: The mean and variance are estimated from this many first training batches. They
            are then fixed, so that later training on one camera does not shift them.
        eps: A constant added to the variance.
    """

    reads: tuple[str, ...] = ("image",)
    running_mean: Tensor
    running_var: Tensor
    seen: Tensor  # the number of training batches so far

    def __init__(self, width: int, batches: int = 20, eps: float = 1e-4) -> None:
        super().__init__()
        self.width = width
        self.batches = batches
        self.eps = eps
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        self.register_buffer("seen", torch.zeros(()))
        self.classifier = nn.Linear(width, 1)
        nn.init.zeros_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)

    @torch.no_grad()
    def _update_statistics(self, x: Tensor) -> None:
        is_estimating = self.seen < self.batches  # a tensor, which avoids a host synchronisation
        self.seen.add_(1)
        weight = is_estimating / self.seen
        mean = x.mean(dim=0)
        variance = (x - mean).square().mean(dim=0)
        mean_shift = mean - self.running_mean
        self.running_var.lerp_(variance + (1 - weight) * mean_shift**2, weight)
        self.running_mean.lerp_(mean, weight)

    def standardize_features(self, x: Tensor) -> Tensor:
        """Centres features [B, width], and scales each channel to a variance of 1 / width."""
        return (x - self.running_mean) * (self.width * (self.running_var + self.eps)).rsqrt()

    def forward(self, features: Features) -> Tensor:
        if self.training:
            self._update_statistics(features.image)
        half_score = self.classifier(self.standardize_features(features.image)) / 2
        return torch.cat([-half_score, half_score], dim=1)
