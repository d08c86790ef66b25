"""MVP-FAS's head (Yu et al., 2025): slot attention from the patches to the classes' texts."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastk.models.backbones import Backbone
from fastk.registry import FUSION_HEADS
from fastk.structures import Features


def _build_mlp(
    input_width: int, hidden: int, output_width: int, activation: nn.Module
) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_width, hidden), activation, nn.Linear(hidden, output_width)
    )


class UnitClassifier(nn.Linear):
    """A linear layer to two logits, with weight rows normalised to unit length."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 2)
        self.weight.data = F.normalize(self.weight.data.normal_())
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, F.normalize(self.weight), self.bias)


@FUSION_HEADS.register_module()
class SlotHead(nn.Module):
    """Each of a ViT's patches is a slot, which the texts update. Their mean gives logits [B, 2].

    It also makes the projected "patches" [B, N, text_width] for `PatchAlignmentLoss`.

    Args:
        prompt: The name of a prompt that is the same for every image of a class.
        rounds: The number of slot updates. All use the same weights.
        prefix_token_count: The number of leading tokens that are not slots. By default, all the
            backbone's class and register tokens. Runs of formats 1 and 2 have 1.
    """

    per_class = True
    makes = ("patches",)

    def __init__(
        self,
        backbone: Backbone,
        text_width: int,
        prompt: str = "classes",
        rounds: int = 3,
        prefix_token_count: int | None = None,
    ) -> None:
        super().__init__()
        self.reads = (prompt, "image", "tokens")
        self.rounds = rounds
        if prefix_token_count is None:
            prefix_token_count = backbone.prefix_token_count
        self.prefix_token_count = prefix_token_count
        width = text_width
        self.whole = _build_mlp(backbone.width, width, width, nn.GELU())  # for the pooled feature
        self.patches = _build_mlp(backbone.require_tokens(self), width, width, nn.GELU())
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.gru = nn.GRUCell(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *_build_mlp(width, width, width, nn.ReLU()))
        self.classifier = _build_mlp(width, width // 2, width, nn.GELU())
        self.classifier.append(UnitClassifier(width))

    def forward(self, features: Features) -> Tensor:
        patches = self.patches(features.blocks[-1][:, self.prefix_token_count :])
        features.made["patches"] = patches
        texts = features.text[self.reads[0]].flatten(0, 1)
        keys, values = self.key_value(texts).chunk(2, dim=1)
        slots = patches + self.whole(features.image)[:, None]
        for _ in range(self.rounds):
            attention_logits = self.query(slots) @ keys.T / keys.shape[1] ** 0.5  # [B, N, texts]
            attention = attention_logits.softmax(dim=1) + 1e-8
            updates = attention / attention.sum(dim=2, keepdim=True) @ values
            slots = self.gru(updates.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
            slots = slots + self.mlp(slots)
        return self.classifier(slots.mean(dim=1))
