"""An export, extended with the captioner and dataset access that the runtime lacks."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastk.runs.saved_model import SavedModel
from fastk.runtime.calibration.record import read_calibration
from fastk.runtime.common.construction import construct_from_options
from fastk.runtime.export import SETTINGS_FILE, Export
from fastk.runtime.hooks import Overrides

if TYPE_CHECKING:
    from fastk.models.tokenizer import Tokenizer


class SavedExport(Export, SavedModel):
    def __init__(self, path: str | Path, overrides: Overrides = None) -> None:
        super().__init__(path, overrides, self._tokenize_captions)
        self.results = self.settings["results"]
        self.trained_on = set(self.settings["trained_on"])
        self.calibration = read_calibration(
            self.results, self.threshold, self.location / SETTINGS_FILE
        )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        from fastk.models.tokenizer import Tokenizer

        return construct_from_options(Tokenizer, self.config.get("tokenizer", {}))

    def _tokenize_captions(self, captions: Sequence[str], length: int) -> np.ndarray:
        return self._tokenizer(captions, length).numpy()
