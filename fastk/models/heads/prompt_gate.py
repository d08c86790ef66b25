"""CFPL's head (Liu et al., 2024)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastk.registry import FUSION_HEADS
from fastk.structures import Features


@FUSION_HEADS.register_module()
class PromptGateHead(nn.Module):
    """The prompts' features gate each channel of the image's. A linear layer gives logits [B, 2].

    Args:
        prompts: The names of prompts that are made for each image.
        hidden: The width of the gate's hidden layer.
    """

    def __init__(
        self,
        width: int,
        text_width: int,
        prompts: Sequence[str] = ("content", "style"),
        hidden: int = 32,
    ) -> None:
        super().__init__()
        self.reads = ("image", *prompts)
        self.classifier = nn.Linear(width, 2)
        self.gate = nn.Sequential(
            nn.Linear(len(prompts) * text_width, hidden, bias=False),
            nn.ReLU(),
            nn.Linear(hidden, width, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, features: Features) -> Tensor:
        text = torch.cat([features.text[name] for name in self.reads[1:]], dim=1)
        return self.classifier(self.gate(text) * features.image)
