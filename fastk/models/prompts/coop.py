"""Trainable context before each class's name: CoOp and CoCoOp (Zhou et al., 2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.text_encoder import TextEncoder
from fastk.registry import PROMPT_GENERATORS
from fastk.structures import Batch, Features, Prompt


@PROMPT_GENERATORS.register_module()
class CoOpPrompt(nn.Module):
    """Gives [SOS][context][class name][.][EOS] for each class: tokens [2, 1, L], context [M, W].

    Args:
        context: The number M of random context vectors, or the words that initialise them.
        spoof: The name of the spoof class.
        live: The name of the live class.
    """

    reads: tuple[str, ...] = ()
    per_class = True
    tokens: Tensor

    def __init__(
        self,
        text_encoder: TextEncoder,
        context: int | str = 16,
        spoof: str = "fake",
        live: str = "live",
    ) -> None:
        super().__init__()
        is_random = isinstance(context, int)
        words = (
            text_encoder.create_placeholder_text(context) if isinstance(context, int) else context
        )
        context_tokens = text_encoder.tokenize_words(words)
        tokens = text_encoder.tokenize([f"{words} {name}." for name in (spoof, live)])
        if not len(context_tokens) or tokens.shape[-1] >= text_encoder.context_length:
            raise UserError(
                f"{context=}; expected at least one token, and fewer than "
                f"{text_encoder.context_length - 2} together with the class name."
            )
        vectors = text_encoder.token_embedding(context_tokens).detach()
        self.context = nn.Parameter(0.02 * torch.randn_like(vectors) if is_random else vectors)
        self.register_buffer("tokens", tokens[:, None], persistent=False)

    def forward(self, features: Features, batch: Batch) -> Prompt:
        return Prompt(self.tokens, self.context)


@PROMPT_GENERATORS.register_module()
class CoCoOpPrompt(CoOpPrompt):
    """CoOp with a shift computed from each image: tokens [2, 1, L], context [B, 1, 1, M, W].

    Args:
        context: The number M of random context vectors, or the words that initialise them.
        hidden: The hidden width of the network that computes the shift.
        spoof: The name of the spoof class.
        live: The name of the live class.
    """

    reads = ("image",)

    def __init__(
        self,
        width: int,
        text_encoder: TextEncoder,
        context: int | str = "a photo of a",
        hidden: int = 32,
        spoof: str = "fake",
        live: str = "live",
    ) -> None:
        super().__init__(text_encoder, context, spoof, live)
        self.meta_net = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, text_encoder.token_width)
        )

    def forward(self, features: Features, batch: Batch) -> Prompt:
        shift = self.meta_net(F.normalize(features.image, dim=-1))
        return Prompt(self.tokens, self.context + shift[:, None, None, None])  # [B, 1, 1, M, W]
