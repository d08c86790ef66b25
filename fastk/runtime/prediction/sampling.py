"""Selects the frames of a video or an animation that are scored."""

from collections import deque
from dataclasses import dataclass
from statistics import fmean

import cv2
import numpy as np

MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT, SAMPLES_PER_SECOND = 24, 240, 2
# Mean absolute difference of consecutive thumbnails, in grey levels.
CERTAIN_CUT_DIFFERENCE, MIN_CUT_DIFFERENCE = 20, 3
# The frame rate is variable if more than this fraction of the time is in unequal durations.
VARIABLE_RATE_FRACTION = 0.1
NEIGHBOR_SECONDS, NEIGHBORS_PER_SIDE = 0.125, 2


def _compute_difference(first: np.ndarray, second: np.ndarray) -> float:
    return float(cv2.absdiff(first, second).mean())


class CutDetector:
    """Detects frames that differ from the previous frame by more than motion explains."""

    def __init__(self) -> None:
        self._thumbnails: deque[np.ndarray] = deque(maxlen=2)
        self._differences: deque[float] = deque(maxlen=8)

    def is_cut(self, thumbnail: np.ndarray) -> bool:
        """Takes the thumbnail of each frame, in order."""
        is_cut = False
        if self._thumbnails:
            difference = _compute_difference(thumbnail, self._thumbnails[-1])
            # Two interleaved clips differ in every frame, but not from the frame before last.
            baseline = min(
                fmean(self._differences or [difference]),
                _compute_difference(thumbnail, self._thumbnails[0]),
            )
            is_cut = difference > min(CERTAIN_CUT_DIFFERENCE, MIN_CUT_DIFFERENCE + 3 * baseline)
            self._differences.append(difference)
        self._thumbnails.append(thumbnail)
        return is_cut


@dataclass(frozen=True)
class FrameSampler:
    """Stratified samples of a clip's frame indices.

    Attributes:
        durations: [frames], in seconds.
        seed: A digest of the file, so that a clip cannot be edited around the sampled frames.
    """

    durations: np.ndarray
    seed: int

    @property
    def _sample_count(self) -> int:
        sample_count = round(SAMPLES_PER_SECOND * self.durations.sum())
        return max(MIN_SAMPLE_COUNT, min(MAX_SAMPLE_COUNT, sample_count))

    def _find_frames(self, seconds: np.ndarray) -> np.ndarray:
        """Returns the index of the frame that is shown at each time."""
        return np.searchsorted(self.durations.cumsum()[:-1], seconds, side="right")

    def sample_by_index(self) -> list[int]:
        """Returns the first frame, the last, and one from each of equally many frames."""
        frame_count = len(self.durations)
        segment_count = min(frame_count, self._sample_count)
        edges = np.arange(segment_count + 1) * frame_count // segment_count
        sampled = np.random.default_rng(self.seed).integers(edges[:-1], edges[1:])
        return sorted({0, frame_count - 1, *sampled.tolist()})

    def sample_by_time(self) -> list[int]:
        """Returns one frame from each equal time interval; a long frame occurs repeatedly.

        The list is empty at a constant frame rate, where `sample_by_index` is equivalent.
        """
        total_seconds = self.durations.sum()
        deviation = np.abs(self.durations - self.durations.mean()).sum() / 2
        if deviation <= VARIABLE_RATE_FRACTION * total_seconds:
            return []
        offsets = np.random.default_rng(self.seed).random(self._sample_count)
        fractions = (np.arange(self._sample_count) + offsets) / self._sample_count
        return self._find_frames(fractions * total_seconds).tolist()

    def sample_neighbors(self, frame_index: int) -> list[int]:
        """Returns `frame_index` and the frames around it, at least NEIGHBOR_SECONDS apart."""
        middle_seconds = self.durations[:frame_index].sum() + self.durations[frame_index] / 2
        steps = np.arange(-NEIGHBORS_PER_SIDE, NEIGHBORS_PER_SIDE + 1)
        offsets = self._find_frames(middle_seconds + NEIGHBOR_SECONDS * steps) - frame_index
        indices = frame_index + np.sign(steps) * np.maximum(abs(offsets), abs(steps))
        return sorted({*indices.clip(0, len(self.durations) - 1).tolist()})
