"""CFPL's two prompts (Liu et al., 2024). docs/methods/cfpl.md lists the choices."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastk.models.adapters.feature_maps import sample_style_mixing
from fastk.models.backbones import Backbone
from fastk.models.prompts.qformer import QFormerPrompt
from fastk.models.text_encoder import TextEncoder
from fastk.registry import PROMPT_GENERATORS
from fastk.structures import Batch, Features, Prompt


@PROMPT_GENERATORS.register_module()
class ContentPrompt(QFormerPrompt):
    """A Q-Former on a ViT's last tokens, with each channel standardised over the tokens.

    It also makes its "queries" [B, queries, W] for `PromptMatchingLoss`.

    Args:
        queries: The number of query vectors.
    """

    makes = ("queries",)

    def __init__(self, backbone: Backbone, text_encoder: TextEncoder, queries: int = 16) -> None:
        super().__init__(backbone, text_encoder, queries, attend_to="tokens")

    def get_encoder_states(self, features: Features) -> Tensor:
        return F.instance_norm(features.blocks[-1].mT).mT

    def forward(self, features: Features, batch: Batch) -> Prompt:
        prompt = super().forward(features, batch)
        assert prompt.context is not None
        features.made["queries"] = prompt.context
        return prompt


@PROMPT_GENERATORS.register_module()
class StylePrompt(QFormerPrompt):
    """A Q-Former on the mean and standard deviation of a ViT's tokens, averaged over blocks.

    Args:
        queries: The number of query vectors.
        blocks: The indices of the blocks to read. None means all.
        probability: The probability that a training batch's styles are mixed with each other.
        alpha: The mixing weight is drawn from Beta(alpha, alpha).
    """

    def __init__(
        self,
        backbone: Backbone,
        text_encoder: TextEncoder,
        queries: int = 16,
        blocks: Sequence[int] | None = None,
        probability: float = 0.5,
        alpha: float = 0.1,
    ) -> None:
        super().__init__(backbone, text_encoder, queries)
        self.blocks = backbone.block_indices(blocks)
        self.probability = probability
        self.alpha = alpha
        self.reads = tuple(f"blocks.{index}" for index in self.blocks)

    def get_encoder_width(self, backbone: Backbone) -> int:
        return 2 * backbone.require_tokens(self)

    def get_encoder_states(self, features: Features) -> Tensor:
        outputs = (features.blocks[index] for index in self.blocks)
        styles = [torch.cat([x.mean(dim=1), (x.var(dim=1) + 1e-6).sqrt()], dim=1) for x in outputs]
        style = torch.stack(styles).mean(dim=0)
        if self.training:
            permutation, weight = sample_style_mixing(style, self.probability, self.alpha)
            style = style.lerp(style[permutation], weight)
        return style[:, None]
