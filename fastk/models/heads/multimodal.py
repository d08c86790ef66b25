"""Heads that fuse the streams of several modalities: Flex-Modal's and CMFL's."""

from collections.abc import Sequence
from math import isqrt
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import SqueezeExcite
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones import Backbone
from fastk.models.backbones.streams import stack_modalities
from fastk.registry import FUSION_HEADS
from fastk.structures import Features

FUSION_NAMES = ("cross_attention", "concatenation", "squeeze_excitation")


@FUSION_HEADS.register_module()
class MapFusionHead(nn.Module):
    """Flex-Modal's head (Yu et al., 2023): from each modality's patch tokens to logits [B, 2].

    Args:
        fusion: "cross_attention" adds to RGB's map its channels as each other modality attends to
            them. "concatenation" stacks the maps, and "squeeze_excitation" first gates each.
        dropout: The dropout probability of the fused map's channels, and of the pooled feature.
    """

    reads = ("modality_tokens",)

    def __init__(
        self,
        backbone: Backbone,
        modalities: Sequence[str],
        fusion: str = "cross_attention",
        dropout: float = 0.3,
    ) -> None:
        super().__init__()
        if fusion not in FUSION_NAMES:
            raise UserError(f"MapFusionHead has {fusion=}; expected one of {[*FUSION_NAMES]}.")
        width = backbone.require_tokens(self)
        self.modalities = modalities
        self.fusion = fusion
        self.gates = nn.ModuleList(
            SqueezeExcite(width, rd_ratio=1 / 8)
            if fusion == "squeeze_excitation"
            else nn.Identity()
            for _ in modalities
        )
        fused_width = width if fusion == "cross_attention" else width * len(modalities)
        self.convolve = nn.Sequential(
            nn.Dropout2d(dropout),
            nn.Conv2d(fused_width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
        )
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(width, 2)

    def forward(self, features: Features) -> Tensor:
        channels = features.made["modality_tokens"].mT  # [B, modalities, W, patches]
        grid = (isqrt(channels.shape[-1]),) * 2
        if self.fusion == "cross_attention":
            rgb = channels[:, :1]
            attended = (channels[:, 1:] @ rgb.mT).softmax(dim=-1) @ rgb
            present = stack_modalities(features.present, self.modalities)[:, 1:, None, None]
            fused = (rgb[:, 0] + torch.where(present, attended, 0).sum(dim=1)).unflatten(2, grid)
        else:
            maps = channels.unflatten(3, grid)
            fused = torch.cat([gate(maps[:, i]) for i, gate in enumerate(self.gates)], dim=1)
        return self.classifier(self.dropout(self.convolve(fused).mean(dim=(2, 3))))


@FUSION_HEADS.register_module()
class ModalityHeads(nn.Module):
    """CMFL's heads (George and Marcel, 2021): one for each modality, and a joint one.

    The score is the joint head's if all modalities are present, and otherwise the mean score of
    those that are. It also makes "modality_scores" [B, modalities] for `CrossModalFocalLoss`.
    """

    reads = ("modality_features",)
    makes = ("modality_scores",)

    def __init__(self, width: int, modalities: Sequence[str]) -> None:
        super().__init__()
        self.modalities = modalities
        self.joint = nn.Linear(width, 1)
        self.classifiers: Any = nn.ModuleDict(
            {name: nn.Linear(width // len(modalities), 1) for name in modalities}
        )

    def forward(self, features: Features) -> Tensor:
        x = features.made["modality_features"].sigmoid()
        scores = torch.cat([head(x[:, i]) for i, head in enumerate(self.classifiers.values())], 1)
        features.made["modality_scores"] = scores
        present = stack_modalities(features.present, self.modalities).float()
        present_count = present.sum(dim=1, keepdim=True)
        mean_score = (scores * present).sum(dim=1, keepdim=True) / present_count
        is_complete = present_count == len(self.modalities)
        return F.pad(torch.where(is_complete, self.joint(x.flatten(1)), mean_score), (1, 0))
