"""Detects that a face's pixels repeat an earlier frame, whether or not they were re-encoded.

A living head is never still: it shifts by a few thousandths of its size within half a second.
Encoding noise can be as large as the pixel differences of such a shift, but it does not correlate
with the image gradient. So the test is for a statistically significant shift.
"""

from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np

from fastk.runtime.prediction.predictions import Box

GRID_SIZE = 24  # cells per side of the face
MIN_SHIFT = 0.0008  # as a fraction of the face's side
MIN_SHIFT_Z_SCORE = 7
# RMS differences of the cells, in grey levels.
MAX_ENCODING_NOISE = 5.0  # from the latest distinct frame
MAX_LOOP_NOISE = 1.0  # from an older one
MAX_BOX_JITTER = 0.15  # between detections in two encodings of a frame, as a fraction of the side
MIN_HISTORY_LENGTH, MAX_HISTORY_LENGTH = 8, 128  # the minimum is compared at any age
MAX_LOOP_SECONDS = 3.0  # an older frame is compared for this long after it was last seen
MIN_NOISE_VARIANCE = 1e-3  # from rounding pixels to integers


@dataclass
class FaceThumbnail:
    """The mean grey level of each cell of `box`, as [GRID_SIZE, GRID_SIZE]."""

    box: Box
    cells: np.ndarray
    last_seen_time: float


def _compute_cells(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """RGB image and boxes [N, 4] -> the mean grey levels [N, GRID_SIZE, GRID_SIZE]."""
    left, top = boxes[:, :2].min(axis=0)
    right, bottom = (boxes[:, :2] + boxes[:, 2:]).max(axis=0)
    region = cv2.cvtColor(image[top:bottom, left:right], cv2.COLOR_RGB2GRAY)
    steps = np.arange(GRID_SIZE + 1)
    columns = np.minimum(boxes[:, [0]] - left + boxes[:, [2]] * steps // GRID_SIZE, region.shape[1])
    rows = np.minimum(boxes[:, [1]] - top + boxes[:, [3]] * steps // GRID_SIZE, region.shape[0])
    corners = cv2.integral(region, sdepth=cv2.CV_64F)[rows[:, :, None], columns[:, None, :]]
    sums = np.diff(np.diff(corners, axis=1), axis=2)
    areas = np.diff(rows)[:, :, None] * np.diff(columns)[:, None, :]
    return (sums / np.maximum(areas, 1)).astype(np.float32)


def _fit_least_squares(
    predictors: list[np.ndarray], values: np.ndarray
) -> tuple[np.ndarray, float]:
    """Returns the coefficients, and the mean squared residual."""
    design = np.stack([predictor.ravel() for predictor in predictors], axis=1).astype(float)
    coefficients = np.linalg.lstsq(design, values.ravel())[0]
    return coefficients, float(np.mean((values.ravel() - design @ coefficients) ** 2))


def _is_same_content(earlier: np.ndarray, current: np.ndarray, min_shift: float) -> bool:
    """Fits current = gain * earlier + offset, and then the same with a shift (Lucas-Kanade)."""
    exposure_terms = [earlier, np.ones_like(earlier)]
    _, static_error = _fit_least_squares(exposure_terms, current)
    if static_error > MAX_ENCODING_NOISE**2:
        return False
    coefficients, error = _fit_least_squares([*np.gradient(earlier), *exposure_terms], current)
    squared_z_score = current.size * (static_error - error) / max(error, MIN_NOISE_VARIANCE)
    is_significant = squared_z_score > MIN_SHIFT_Z_SCORE**2
    return not (is_significant and np.hypot(*coefficients[:2]) >= min_shift * GRID_SIZE)


class RepeatDetector:
    """Stores the faces of one source's latest distinct frames."""

    def __init__(self) -> None:
        self._history: deque[FaceThumbnail] = deque(maxlen=MAX_HISTORY_LENGTH)

    def is_repeat(self, image: np.ndarray, box: Box, time: float) -> bool:
        """Whether the face in `box` of an RGB image repeats a stored one. If not, it is stored."""
        tolerance = MAX_BOX_JITTER * min(box[2:])
        candidates = [
            thumbnail
            for thumbnail in reversed(self._history)
            if all(abs(a - b) <= tolerance for a, b in zip(thumbnail.box, box, strict=True))
        ]
        candidates[MIN_HISTORY_LENGTH:] = [
            thumbnail
            for thumbnail in candidates[MIN_HISTORY_LENGTH:]
            if time - thumbnail.last_seen_time <= MAX_LOOP_SECONDS
        ]
        # The earlier boxes are reused, since the detector's jitter would look like motion.
        boxes = np.array([box, *(thumbnail.box for thumbnail in candidates)])
        current_cells, *candidate_cells = _compute_cells(image, boxes)
        for index, (thumbnail, cells) in enumerate(zip(candidates, candidate_cells, strict=True)):
            is_latest = index == 0
            # A swaying head returns to earlier positions, so an older frame must match closely.
            if not is_latest and (cells - thumbnail.cells).std() > MAX_LOOP_NOISE:
                continue
            if _is_same_content(thumbnail.cells, cells, MIN_SHIFT if is_latest else 0):
                thumbnail.last_seen_time = time
                return True
        self._history.append(FaceThumbnail(box, current_cells.copy(), time))
        return False
