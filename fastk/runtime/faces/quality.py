"""Measures a face's capture quality, and compares it with a model's limits."""

from collections.abc import Collection, Mapping
from math import isfinite

import cv2
import numpy as np

from fastk.errors import UserError, suggest_name
from fastk.runtime.faces.detectors import Face
from fastk.runtime.faces.visibility import (
    measure_background_sharpness,
    measure_color,
    measure_feature_visibility,
)

Limits = Mapping[str, float] | None
MEASUREMENT_SIZE = 64  # pixels; a face's detail is measured at this size
# In a frame this many faces wide, a screen's edges do not show. A narrower one is a tight crop.
MIN_SELFIE_RATIO, MAX_SELFIE_RATIO = 1.15, 1.9
# By the reason of a retry, what is measured. A limit is the lowest value that is accepted.
MEASURES = {
    "turned": "the detector's confidence in the face, less that in the face at right angles",
    "scene_hidden": "the square root of the area of an overlay's window over the face's",
    "too_close": "the square root of the frame's area over the face's",
    "cut_off": "the fraction of the face's box that is inside the frame",
    "too_small": "the face's shorter side, in pixels",
    "too_dark": "the grey level that a tenth of the face exceeds",
    "too_bright": "255 less the grey level that nine tenths of the face exceed",
    "occluded": "the eyes' brightness or the mouth's redness, relative to the forehead's",
    "blurred": "the face's typical fine detail, as a fraction of its contrast",
    "low_resolution": "the face's shorter side in pixels, if it is framed as a selfie",
    "no_color": "how far the picture's most colourful pixels are from one tint, in grey levels",
    "background_blurred": "the fine contrast around the head, as a fraction of the coarse contrast",
}


def measure_quality(
    image: np.ndarray,
    face: Face,
    uprightness: float = 1.0,
    window_area: float = np.inf,
    limit_names: Collection[str] = MEASURES,
) -> np.ndarray:
    """Returns each of `MEASURES` for a face in an RGB picture.

    A measure is inf if it does not apply, or if it is slow and not among `limit_names`.
    """
    frame_size = np.array(image.shape[1::-1])
    corner, extent = face.box.reshape(2, 2)
    corners = np.round([corner, corner + extent]).clip(0, frame_size).astype(int)
    (left, top), (right, bottom) = corners
    if right <= left or bottom <= top:
        return np.zeros(len(MEASURES), np.float32)
    gray = cv2.cvtColor(image[top:bottom, left:right], cv2.COLOR_RGB2GRAY)
    small = cv2.resize(
        gray, (MEASUREMENT_SIZE, MEASUREMENT_SIZE), interpolation=cv2.INTER_AREA
    ).astype(np.float32)
    low, high = np.percentile(small, [10, 90])
    detail = np.median(np.abs(cv2.Laplacian(small, cv2.CV_32F))) / max(high - low, 1)
    frame_ratio = np.sqrt((frame_size / extent).prod())
    is_selfie = MIN_SELFIE_RATIO <= frame_ratio < MAX_SELFIE_RATIO
    values = {
        "turned": uprightness,
        "scene_hidden": np.sqrt(window_area / extent.prod()),
        "too_close": frame_ratio,
        "cut_off": gray.size / extent.prod(),
        "too_small": extent.min(),
        "too_dark": high,
        "too_bright": 255 - low,
        "blurred": detail,
        "low_resolution": extent.min() if is_selfie else np.inf,
    }
    slow_measures = {
        "no_color": lambda: measure_color(image),
        "background_blurred": lambda: measure_background_sharpness(image, face),
        "occluded": lambda: measure_feature_visibility(image, face),
    }
    for name, measure in slow_measures.items():
        values[name] = measure() if name in limit_names else np.inf
    return np.array([values[name] for name in MEASURES], np.float32)


def check_limits(limits: Limits) -> None:
    for name, value in (limits or {}).items():
        if name not in MEASURES:
            raise UserError(f"limits has no '{name}'. {suggest_name(name, MEASURES)}")
        if value is not None and not (isinstance(value, int | float) and isfinite(value)):
            raise UserError(f"limits.{name} is a number or None, not {value!r}.")


def find_quality_failure(values: np.ndarray, limits: Limits) -> str | None:
    """Returns the name of the first measure that is below its limit."""
    pairs = zip(MEASURES, values.tolist(), strict=True)
    minimums = {name: limit for name, limit in (limits or {}).items() if limit is not None}
    return next((name for name, value in pairs if value < minimums.get(name, -np.inf)), None)
