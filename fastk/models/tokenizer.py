"""The tokenizer of a text encoder, as a record that an export can store."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import open_clip
from open_clip.tokenizer import HFTokenizer
from torch import Tensor

from fastk.models.hub import translate_checkpoint_errors

CLIP_EOS_ID, CLIP_PAD_ID = 49407, 0


@dataclass(frozen=True)
class Tokenizer:
    """Maps sentences to token ids. It reads its vocabulary on first use.

    Attributes:
        name: The hub repository or directory of a transformers tokenizer. None is CLIP's.
        revision: The branch, tag or commit of that repository.
        clean: open_clip's text normalisation: "whitespace", "lower" or "canonicalize".
        strip_sep_token: Whether padding replaces the separator token, as for CLIPA.
    """

    name: str | None = None
    revision: str = "main"
    clean: str = "whitespace"
    strip_sep_token: bool = False

    @cached_property
    def _backend(self) -> HFTokenizer:
        assert self.name
        with translate_checkpoint_errors("tokenizer", self.name):
            return HFTokenizer(
                self.name,
                clean=self.clean,
                strip_sep_token=self.strip_sep_token,
                revision=self.revision,
                trust_remote_code=False,
            )

    @property
    def eos_id(self) -> int:
        return self._backend.eos_token_id if self.name else CLIP_EOS_ID

    @property
    def pad_id(self) -> int:
        return self._backend.pad_token_id if self.name else CLIP_PAD_ID

    def __call__(self, sentences: Sequence[str], length: int) -> Tensor:
        """Returns tokens [sentences, length], truncated or padded on the right."""
        tokenize = self._backend if self.name else open_clip.tokenize
        return tokenize(list(sentences), length)
