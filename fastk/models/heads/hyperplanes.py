"""Heads that separate the classes with a hyperplane: SA-FAS's and GAC-FAS's."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastk.registry import FUSION_HEADS
from fastk.structures import Features


@FUSION_HEADS.register_module()
class DomainHeads(nn.Module):
    """A logistic classifier for each training domain. The score is the mean of their scores.

    It also makes "domain_scores" [views, B, domains] for `DomainMeanLoss`.
    """

    reads = ("views",)
    makes = ("domain_scores",)

    def __init__(self, width: int, num_domains: int) -> None:
        super().__init__()
        self.classifiers = nn.Linear(width, num_domains)

    def forward(self, features: Features) -> Tensor:
        scores = self.classifiers(features.views)
        features.made["domain_scores"] = scores
        return F.pad(scores[0].mean(dim=1, keepdim=True), (1, 0))


@FUSION_HEADS.register_module()
class CosineHead(nn.Module):
    """The score is the scaled cosine of the image feature [B, width] with one trainable vector.

    Args:
        scale: Multiplies the cosine.
    """

    reads = ("image",)

    def __init__(self, width: int, scale: float = 12.0) -> None:
        super().__init__()
        self.scale = scale
        self.direction = nn.Linear(width, 1, bias=False)

    def forward(self, features: Features) -> Tensor:
        cosine = F.linear(F.normalize(features.image), F.normalize(self.direction.weight))
        return F.pad(self.scale * cosine, (1, 0))
