"""Fixed sentences for each class, as in CLIP and FLIP."""

from collections.abc import Sequence

from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.text_encoder import TextEncoder
from fastk.registry import PROMPT_GENERATORS
from fastk.structures import Batch, Features, Prompt


@PROMPT_GENERATORS.register_module()
class TemplatePrompt(nn.Module):
    """Gives fixed sentences for each class, as tokens [2, sentences, L].

    Args:
        spoof: Sentences that describe a spoof.
        live: The same number of sentences that describe a live face.
    """

    reads = ()
    per_class = True
    tokens: Tensor

    def __init__(
        self, text_encoder: TextEncoder, spoof: Sequence[str], live: Sequence[str]
    ) -> None:
        super().__init__()
        if not live or len(live) != len(spoof):
            raise UserError(
                "TemplatePrompt needs as many live as spoof sentences, at least one; got "
                f"{len(live)} live and {len(spoof)} spoof."
            )
        tokens = text_encoder.tokenize([*spoof, *live]).unflatten(0, (2, -1))
        self.register_buffer("tokens", tokens, persistent=False)

    def forward(self, features: Features, batch: Batch) -> Prompt:
        return Prompt(self.tokens)
