"""A score term kept to load stored runs. It is no longer fitted: it also raises attack scores."""

import torch
from torch import Tensor, nn

CUTOFF_RADII = 1.5  # the distance from a stored feature, in radii, at which its bonus is zero


class KnownFaces(nn.Module):
    """Raises the score of an image whose feature is close to a stored live capture's.

    Args:
        count: The number of stored captures.
        width: The width of a feature.
    """

    features: Tensor
    bonuses: Tensor
    radii: Tensor

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("features", torch.zeros(count, width), persistent=count > 0)
        self.register_buffer("bonuses", torch.zeros(count), persistent=count > 0)
        self.register_buffer("radii", torch.ones(count), persistent=count > 0)

    def forward(self, x: Tensor) -> Tensor:
        """Maps features [B, width] to the largest distance-weighted bonus, [B, 1]."""
        squared_norms = x.square().sum(1, keepdim=True) + self.features.square().sum(1)
        distances = (squared_norms - 2 * x @ self.features.T).clamp(min=0).sqrt() / self.radii
        weights = ((CUTOFF_RADII - distances) / (CUTOFF_RADII - 1)).clamp(0, 1)
        return (self.bonuses * weights).amax(dim=1, keepdim=True)
