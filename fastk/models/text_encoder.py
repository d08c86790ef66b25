"""The text encoder of an image-text model, for prompts that mix words and trainable vectors."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.tokenizer import Tokenizer
from fastk.structures import Prompt

PLACEHOLDER_WORD = "the"  # a single letter is two tokens in the first SigLIP's vocabulary
TEXT_ENCODER_ADVICE = (
    "Use a CLIP or a SigLIP as the backbone. Or set model.text_encoder = "
    "dict(name='ViT-B-16-quickgelu', pretrained='openai'), with a head that learns to map between "
    "the two feature spaces, such as SimilarityHead with projection=True."
)


class TextEncoder(nn.Module):
    """Tokenizes sentences, and encodes a `Prompt` as the model's own library would.

    The output does not depend on how much padding a prompt has. A causal encoder that pools at EOS
    skips the padding; any other pads each prompt to `context_length`, as in its pretraining.

    Args:
        tokenizer: Maps sentences to indices of `token_embedding`.
        token_embedding: Has one vector of `token_width` for each token id.
        positional_embedding: [context_length, token_width].
        blocks: The transformer's layers.
        norm: The final normalisation.
        projection: A matrix [token_width, width], a linear layer, or None.
        run_block: Called as `run_block(block, x, mask)`, with an additive mask [L, L] or None.
        is_causal: Whether a token attends only to itself and to earlier tokens.
        pooling: The position whose output is the feature: the first EOS, or the last position.
        log_scale: The logarithm of the model's scale for image-text cosines.

    Attributes:
        width: The size of a text feature.
        token_width: The size of a context vector.
        context_length: The maximum number of tokens in a prompt.
        context_start: The index of a sentence's first word: 1 after SOS, or 0 if there is no SOS.
    """

    causal_mask: Tensor | None

    def __init__(
        self,
        tokenizer: Tokenizer,
        token_embedding: nn.Embedding,
        positional_embedding: nn.Parameter,
        blocks: nn.ModuleList,
        norm: nn.Module,
        projection: nn.Parameter | nn.Linear | None,
        *,
        run_block: Callable[[Any, Tensor, Tensor | None], Tensor],
        is_causal: bool,
        pooling: Literal["eos", "last"],
        log_scale: float,
    ) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.token_embedding = token_embedding
        self.positional_embedding = positional_embedding
        self.blocks = blocks
        self.norm = norm
        self.projection = projection
        self.run_block = run_block
        self.pooling = pooling
        self.log_scale = log_scale
        self.context_length, self.token_width = positional_embedding.shape
        with torch.no_grad():
            self.width: int = self._project(torch.zeros(1, self.token_width)).shape[1]
        mask = torch.full((self.context_length,) * 2, -torch.inf).triu(1) if is_causal else None
        self.register_buffer("causal_mask", mask, persistent=False)
        self.ignores_padding = is_causal and pooling == "eos"
        self.eos_id, self.pad_id = tokenizer.eos_id, tokenizer.pad_id
        (empty,) = self.tokenize([""])
        (two_words,) = self.tokenize([self.create_placeholder_text(2)])
        if len(two_words) != len(empty) + 2:
            raise UserError(
                f"The tokenizer of '{tokenizer.name}' does not encode the word "
                f"{PLACEHOLDER_WORD!r} as one token. Check that the checkpoint has its tokenizer's "
                "files."
            )
        self.context_start = int(empty[0] == two_words[0])
        self._special_token_count = len(empty)

    def tokenize(self, sentences: Sequence[str]) -> Tensor:
        """Returns tokens [N, L] for N sentences, padded only to the longest one."""
        return self.trim_padding(self.tokenizer(sentences, self.context_length))

    def tokenize_words(self, text: str) -> Tensor:
        """Returns the tokens [M] of `text`, without SOS, EOS or padding."""
        (tokens,) = self.tokenize([text])
        return tokens.narrow(0, self.context_start, len(tokens) - self._special_token_count)

    def create_placeholder_text(self, token_count: int) -> str:
        """Returns words that take `token_count` tokens, for a prompt's context to replace."""
        return f"{PLACEHOLDER_WORD} " * token_count

    def trim_padding(self, tokens: Tensor) -> Tensor:
        """Removes the trailing columns of `tokens` [N, L] that hold only padding. Reads back."""
        used_columns = (tokens != self.pad_id).any(dim=0).nonzero().flatten().tolist()
        length = max(used_columns, default=-1) + 1
        if self.pad_id == self.eos_id:  # the first of them is the longest sentence's EOS
            length += 1
        return tokens[:, :length].contiguous()

    def pad_tokens(self, tokens: Tensor) -> Tensor:
        """Pads `tokens` [..., L] to `context_length`."""
        return F.pad(tokens, (0, self.context_length - tokens.shape[-1]), value=self.pad_id)

    def _project(self, x: Tensor) -> Tensor:
        if isinstance(self.projection, nn.Module):
            return self.projection(x)
        return x if self.projection is None else x @ self.projection

    def forward(self, prompt: Prompt) -> Tensor:
        """Returns text features [..., width], with the prompt's leading dimensions."""
        tokens = prompt.tokens if self.ignores_padding else self.pad_tokens(prompt.tokens)
        x = self.token_embedding(tokens)
        if prompt.context is not None:
            leading_shape = torch.broadcast_shapes(tokens.shape[:-1], prompt.context.shape[:-2])
            tokens = tokens.expand(*leading_shape, -1)
            x = x.expand(*leading_shape, -1, -1)
            context = prompt.context.to(x.dtype).expand(*leading_shape, -1, -1)
            start, stop = self.context_start, self.context_start + context.shape[-2]
            x = torch.cat([x[..., :start, :], context, x[..., stop:, :]], dim=-2)
        length = tokens.shape[-1]
        x = x.reshape(-1, length, self.token_width) + self.positional_embedding[:length]
        mask = None if self.causal_mask is None else self.causal_mask[:length, :length]
        for block in self.blocks:
            x = self.run_block(block, x, mask)
        if self.pooling == "eos":
            eos_indices = (tokens == self.eos_id).int().argmax(dim=-1).reshape(-1, 1, 1)
            x = x.gather(1, eos_indices.expand(-1, 1, self.token_width))
        else:
            x = x[:, -1:]
        return self._project(self.norm(x)).reshape(*tokens.shape[:-1], self.width)
