"""An augmentation that changes labels."""

import torch
from torch import Tensor, nn

from fastk.registry import AUGMENTATIONS
from fastk.structures import ATTACKS


@AUGMENTATIONS.register_module()
class FadedPrint(nn.Module):
    """Gives some live faces the few colours of a cheap print, and labels them as one."""

    relabels = True

    def __init__(self, probability: float = 0.25, levels: int = 4) -> None:
        super().__init__()
        self.probability, self.levels = probability, levels

    def forward(self, images: Tensor, labels: Tensor, attacks: Tensor) -> tuple[Tensor, ...]:
        chosen = (labels == 1) & (torch.rand(len(images), device=images.device) < self.probability)
        printed = (images * self.levels).round() / self.levels
        return (
            torch.where(chosen[:, None, None, None], printed, images),
            torch.where(chosen, 0, labels),
            torch.where(chosen, ATTACKS.index("print"), attacks),
        )
