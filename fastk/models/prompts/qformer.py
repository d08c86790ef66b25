"""CCPE's learnable content prompt (Eq. 3), with BLIP-2's Q-Former (Li et al., 2023).

The paper does not give the prompt's layout; here it is [SOS][queries][EOS].
"""

import torch
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones import Backbone
from fastk.models.text_encoder import TextEncoder
from fastk.registry import PROMPT_GENERATORS
from fastk.structures import Batch, Features, Prompt

HEAD_WIDTH = 64


@PROMPT_GENERATORS.register_module()
class QFormerPrompt(nn.Module):
    """Trainable queries attend to the image, giving tokens [L] and context [B, queries, W].

    Args:
        queries: The number of query vectors.
        depth: The number of Q-Former layers.
        attend_to: "image" for the pooled feature, as in the paper, or "tokens" for a ViT's
            tokens. With "image" there is only one key, so the cross-attention's query and key
            weights get no gradient.
    """

    tokens: Tensor

    def __init__(
        self,
        backbone: Backbone,
        text_encoder: TextEncoder,
        queries: int = 8,
        depth: int = 1,
        attend_to: str = "image",
    ) -> None:
        from transformers import Blip2QFormerConfig, Blip2QFormerModel

        super().__init__()
        if attend_to not in ("image", "tokens"):
            raise UserError(f"QFormerPrompt has {attend_to=}; expected 'image' or 'tokens'.")
        max_queries = text_encoder.context_length - 2  # SOS and EOS take two positions
        if depth < 1 or not 1 <= queries <= max_queries:
            raise UserError(
                f"QFormerPrompt needs depth >= 1 and from 1 to {max_queries} queries; got "
                f"{depth=}, {queries=}."
            )
        self.reads: tuple[str, ...] = (attend_to,)
        width = text_encoder.token_width
        config = Blip2QFormerConfig(
            hidden_size=width,
            num_hidden_layers=depth,
            num_attention_heads=max(1, width // HEAD_WIDTH),
            intermediate_size=4 * width,
            encoder_hidden_size=self.get_encoder_width(backbone),
        )
        self.qformer = Blip2QFormerModel(config)
        self.queries = nn.Parameter(config.initializer_range * torch.randn(queries, width))
        # One placeholder word for each query, between SOS and EOS.
        (tokens,) = text_encoder.tokenize([text_encoder.create_placeholder_text(queries)])
        self.register_buffer("tokens", tokens, persistent=False)

    def get_encoder_width(self, backbone: Backbone) -> int:
        return backbone.require_tokens(self) if "tokens" in self.reads else backbone.width

    def get_encoder_states(self, features: Features) -> Tensor | None:
        """Returns the input of the cross-attention's keys and values, [B, N, encoder width]."""
        return features.tokens if "tokens" in self.reads else features.image[:, None]

    def forward(self, features: Features, batch: Batch) -> Prompt:
        queries = self.queries.expand(features.image.shape[0], -1, -1)
        output = self.qformer(
            query_embeds=queries, encoder_hidden_states=self.get_encoder_states(features)
        )
        return Prompt(self.tokens, context=output.last_hidden_state)
