"""Squared errors: of the score from its label, and of a predicted text feature."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class SquaredErrorLoss(nn.Module):
    """Half the mean squared error between the scores [B] and a fixed target for each class.

    Cross-entropy's gradient vanishes once the classes are separated. This loss also reduces the
    variation within a class, which comes from the person, the camera and the augmentation.

    Args:
        target: The score that live faces should get. Spoofs should get its negative.
        weight: Multiplies the loss.
    """

    reads = ("logits",)

    def __init__(self, target: float = 4.0, weight: float = 1.0) -> None:
        super().__init__()
        self.target = target
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        targets = self.target * (2.0 * batch.require("labels") - 1)
        return self.weight * F.mse_loss(features.scores, targets) / 2


@LOSSES.register_module()
class TextRegressionLoss(nn.Module):
    """The mean squared error between two prompts' features [B, D], relative to the actual one.

    Args:
        predicted: The name of the prompt that predicts.
        actual: The name of the prompt to match. The error is divided by its mean square.
        weight: Multiplies the loss.
    """

    def __init__(
        self, predicted: str = "inherent", actual: str = "caption", weight: float = 1.0
    ) -> None:
        super().__init__()
        self.reads = (predicted, actual)
        self.weight = weight

    def forward(self, features: Features, batch: Batch) -> Tensor:
        predicted, actual = (features.text[name] for name in self.reads)
        return self.weight * F.mse_loss(predicted, actual) / actual.square().mean()
