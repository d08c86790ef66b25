"""Maximum mean discrepancy between source and target features, as in DAN (Long et al., 2015).

DAN learns the kernels' weights and uses a linear-time estimate on several layers. This loss
weights the kernels equally, and uses the quadratic estimate on the pooled feature.
"""

import torch
from torch import Tensor, nn

from fastk.registry import LOSSES
from fastk.structures import Batch, Features

BANDWIDTH_FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0)  # of the batch's mean squared distance


@LOSSES.register_module()
class MMDLoss(nn.Module):
    """The squared MMD between the labelled images' features [B, D] and the unlabelled ones'.

    Args:
        weight: Multiplies the loss.
    """

    reads = ("image", "unlabeled")

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        source, target = features.image, features.unlabeled.image
        pooled = torch.cat([source, target])
        pooled = pooled - pooled.mean(dim=0)  # reduces cancellation in the squared distances
        with torch.autocast(pooled.device.type, enabled=False):
            products = pooled @ pooled.T
        norms = products.diagonal()
        distances = (norms[:, None] + norms - 2 * products).clamp(min=0)  # [2B, 2B], squared
        pair_count = len(pooled) * (len(pooled) - 1)
        bandwidth = (distances.sum() / pair_count).clamp(min=1e-12)
        kernels = [(-distances / (factor * bandwidth)).exp() for factor in BANDWIDTH_FACTORS]
        kernel = torch.stack(kernels).mean(dim=0)
        size = len(source)
        within = kernel[:size, :size].mean() + kernel[size:, size:].mean()
        return self.weight * (within - 2 * kernel[:size, size:].mean())
