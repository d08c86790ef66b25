"""MVP-FAS's second loss (Yu et al., 2025). It reads labels, so the score does not use it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.models.heads.slots import UnitClassifier
from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class PatchAlignmentLoss(nn.Module):
    """Classifies the sum of the "patches", weighted by their similarity to the true class's text.

    Args:
        prompt: The name of a prompt that is the same for every image of a class.
        sharpness: Multiplies the cosines, before a sigmoid converts them to weights.
        weight: Multiplies the loss.
    """

    per_class = True

    def __init__(
        self, text_width: int, prompt: str = "classes", sharpness: float = 10.0, weight: float = 1.0
    ) -> None:
        super().__init__()
        self.reads = (prompt, "patches")
        self.sharpness = sharpness
        self.weight = weight
        self.classifier = UnitClassifier(text_width)

    def forward(self, features: Features, batch: Batch) -> Tensor:
        labels = batch.require("labels")
        patches = features.made["patches"]
        text = features.text[self.reads[0]].mean(dim=1, keepdim=True)[labels]
        weights = torch.sigmoid(self.sharpness * F.cosine_similarity(patches, text, dim=-1))
        logits = self.classifier((weights[..., None] * patches).sum(dim=1))
        return self.weight * F.cross_entropy(logits, labels)
