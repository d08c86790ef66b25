"""MVP-FAS's prompt (Yu et al., 2025): several names for each class, after one shared context."""

from collections.abc import Sequence

import torch
from torch import nn

from fastk.errors import UserError
from fastk.models.prompts.template import TemplatePrompt
from fastk.models.text_encoder import TextEncoder
from fastk.registry import PROMPT_GENERATORS
from fastk.structures import Batch, Features, Prompt


@PROMPT_GENERATORS.register_module()
class ParaphrasePrompt(TemplatePrompt):
    """Gives [SOS][context][name][EOS] for each name.

    Unlike in CoOp, the context has no position embedding, and does not shift the name's positions.

    Args:
        spoof: Names for a spoof.
        live: The same number of names for a live face.
        context: The number of context vectors.
    """

    def __init__(
        self,
        text_encoder: TextEncoder,
        spoof: Sequence[str],
        live: Sequence[str],
        context: int = 16,
    ) -> None:
        placeholders = text_encoder.create_placeholder_text(context)
        texts = ([placeholders + name for name in names] for names in (spoof, live))
        super().__init__(text_encoder, *texts)
        if context < 1 or self.tokens.shape[-1] >= text_encoder.context_length:
            raise UserError(
                f"ParaphrasePrompt has {context=}; expected at least 1, and fewer than "
                f"{text_encoder.context_length - 2} tokens together with each name."
            )
        if not text_encoder.ignores_padding:  # the padding's positions are shifted too
            self.tokens = text_encoder.pad_tokens(self.tokens)
        self.context = nn.Parameter(torch.randn(context, text_encoder.token_width))
        self._encoder = (text_encoder,)

    def forward(self, features: Features, batch: Batch) -> Prompt:
        (encoder,) = self._encoder
        start, count = encoder.context_start, len(self.context)
        positions = encoder.positional_embedding[start : self.tokens.shape[-1]]
        names = encoder.token_embedding(self.tokens[..., start + count :]) + positions[:-count]
        vectors = torch.cat([self.context.expand(*names.shape[:2], -1, -1), names], dim=-2)
        return Prompt(self.tokens, vectors - positions)  # the encoder adds `positions` back
