"""Averages a face's spectrum over a clip's frames: a screen's grid persists, and noise does not."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastk.runtime.prediction.predictions import Box
from fastk.runtime.prediction.tracking import match_boxes

# Over more frames, the camera's fixed-pattern noise forms peaks too.
AVERAGED_FRAME_COUNT = 4
MAX_HISTORY_LENGTH = 64  # faces


class _Entry(NamedTuple):
    spectra: Mapping[str, np.ndarray]
    box: Box
    frame_index: int
    shot_index: int


class SpectrumHistory:
    """The spectra of the latest faces of one capture."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=MAX_HISTORY_LENGTH)

    def average_spectra(
        self, spectra: Mapping[str, np.ndarray], box: Box, frame_index: int, shot_index: int
    ) -> dict[str, np.ndarray]:
        """Records `spectra`, and returns each one's mean with the same face's in earlier frames."""
        if not spectra:
            return {}
        earlier = [
            entry.spectra
            for entry in self._entries
            if entry.shot_index == shot_index
            and entry.frame_index < frame_index
            and match_boxes([entry.box], [box])
        ]
        self._entries.append(_Entry(spectra, box, frame_index, shot_index))
        window = [*earlier, spectra][-AVERAGED_FRAME_COUNT:]
        return {
            name: np.mean([frame[name] for frame in window], axis=0).round().astype(np.uint8)
            for name in spectra
        }
