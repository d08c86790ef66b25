"""Heads that read no text."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastk.registry import FUSION_HEADS
from fastk.structures import Features


@FUSION_HEADS.register_module()
class LinearHead(nn.Module):
    """A linear classifier from the image feature [B, width] to logits [B, 2].

    Args:
        layer_norm: Whether to apply a LayerNorm first.
        unit: Whether to scale the feature to length 1 first.
    """

    reads = ("image",)

    def __init__(self, width: int, layer_norm: bool = False, unit: bool = False) -> None:
        super().__init__()
        self.unit = unit
        self.norm = nn.LayerNorm(width) if layer_norm else nn.Identity()
        self.classifier = nn.Linear(width, 2)

    def forward(self, features: Features) -> Tensor:
        feature = self.norm(features.image)
        return self.classifier(F.normalize(feature) if self.unit else feature)


@FUSION_HEADS.register_module()
class MLPHead(nn.Module):
    """The head of SSDG (Jia et al., 2020), ViTAF and FLIP-V: from [B, width] to logits [B, 2].

    It also makes an "embedding" [B, hidden] for losses to read.

    Args:
        hidden: The embedding's size.
        dropout: The dropout probability of the embedding.
    """

    reads = ("image",)
    makes = ("embedding",)

    def __init__(self, width: int, hidden: int = 512, dropout: float = 0.5) -> None:
        super().__init__()
        bottleneck = nn.Linear(width, hidden)
        nn.init.normal_(bottleneck.weight, std=0.005)
        nn.init.constant_(bottleneck.bias, 0.1)
        self.embed = nn.Sequential(bottleneck, nn.ReLU(), nn.Dropout(dropout))
        self.embedding_width = hidden
        self.classifier = nn.Linear(hidden, 2)
        # Unit-norm initial columns give the same effective learning rate as the released code.
        self.classifier.weight.data = F.normalize(self.classifier.weight.data.normal_(), dim=0)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, features: Features) -> Tensor:
        feature = self.embed(features.image)
        feature = feature / (2 * feature.norm(dim=1, keepdim=True).clamp(min=1e-12)).sqrt()
        features.made["embedding"] = feature
        return F.linear(feature, F.normalize(self.classifier.weight, dim=0), self.classifier.bias)
