"""S-Adapter's token style regularisation (Cai et al., 2024)."""

import torch
from torch import Tensor, nn

from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class LiveGramLoss(nn.Module):
    """The mean squared distance between the Gram matrices of live faces' "patch_tokens".

    The k-th live face of each domain is paired with the k-th of every other.

    Args:
        weight: Multiplies the loss.
    """

    reads = ("patch_tokens",)

    def __init__(self, weight: float = 0.1) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        is_live = batch.require("labels").bool()
        domains = batch.require("domains")
        # For a live face, its 1-based index among the live faces of its domain.
        live_index = ((domains[:, None] == domains) & is_live).tril().sum(dim=1)
        are_both_live = is_live[:, None] & is_live
        is_pair = are_both_live & (live_index[:, None] == live_index) & (domains[:, None] < domains)
        x = features.made["patch_tokens"].float()
        with torch.autocast(x.device.type, enabled=False):  # avoids cancellation error in bf16
            grams = (x.mT @ x).flatten(1) / x[0].numel()
            products = grams @ grams.T
        distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
        return self.weight * (distances * is_pair).sum() / is_pair.sum().clamp(min=1)
