"""FLIP-MCL's losses between two augmented views (Srivatsan et al., 2023).

The head classifies the first view; these losses read the second and the third.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.losses.contrastive import build_projector, compute_simclr_loss
from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class SimCLRLoss(nn.Module):
    """The contrastive loss between two views' features, each [B, width] (Chen et al., 2020).

    Args:
        hidden: The width of the projection network's two hidden layers.
        output: The size of the projected feature.
        temperature: Divides the cosines.
        weight: Multiplies the loss.
    """

    reads = ("views",)
    views = 3

    def __init__(
        self,
        width: int,
        hidden: int = 4096,
        output: int = 256,
        temperature: float = 0.1,
        weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.weight = weight
        self.projector = build_projector(width, hidden, output)

    def forward(self, features: Features, batch: Batch) -> Tensor:
        z = torch.stack([self.projector(view) for view in features.views[1:3]])
        return self.weight * compute_simclr_loss(z, self.temperature)


@LOSSES.register_module()
class ViewConsistencyLoss(nn.Module):
    """The squared difference between two views' cosines [B] with the text of their class.

    Each view is compared with a different random half of the class's sentences.

    Args:
        prompt: The name of a prompt with at least two sentences for each class.
        weight: Multiplies the loss.
    """

    per_class = True
    views = 3
    compares_with_text = ("image",)

    def __init__(self, prompt: str = "classes", weight: float = 1.0) -> None:
        super().__init__()
        self.reads = (prompt, "views")
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        classes = features.text[self.reads[0]]
        if classes.ndim != 3 or classes.shape[1] < 2:
            raise UserError(
                "ViewConsistencyLoss needs two or more fixed sentences per class, but prompt="
                f"{self.reads[0]!r} gives features of shape {[*classes.shape]}."
            )
        sentences = classes[batch.require("labels")]  # [B, S, D]
        order = torch.rand_like(sentences[..., :1]).argsort(dim=1)
        in_first_half = order < sentences.shape[1] // 2
        masks = in_first_half, ~in_first_half
        cosines = [
            F.cosine_similarity(view, (sentences * mask).sum(dim=1))
            for view, mask in zip(features.views[1:3], masks, strict=True)
        ]
        return self.weight * F.mse_loss(cosines[0], cosines[1])
