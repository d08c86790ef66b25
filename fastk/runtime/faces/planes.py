"""Normalises and crops planes: the depth, infrared and pixel target that go with a colour frame."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from fastk.runtime.faces.geometry import find_content_window, resize_square
from fastk.runtime.media.images import UnreadableError
from fastk.runtime.modalities import DEPTH, INFRARED

MAX_HOLE_VALUE = 1  # of an integer plane, as in Idiap's preprocessing of WMCA
DEPTH_DEVIATION_COUNT = 3  # median absolute deviations from the face's median to either end
CENTER_FRACTION = 0.7  # of each side of the face's box; the rest may be background
ASPECT_TOLERANCE = 0.02


@dataclass(frozen=True)
class FaceRegion:
    """The geometry of a face's main crop.

    Attributes:
        frame_shape: The height and width of the colour frame.
        box: The face's left, top, width and height in that frame.
        crop: Maps any array of `frame_shape` to the main crop's [size, size].
    """

    frame_shape: tuple[int, ...]
    box: np.ndarray
    crop: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def from_window(
        cls, frame_shape: tuple[int, ...], window: tuple[slice, slice], size: int
    ) -> FaceRegion:
        """Returns the region of a face that fills the rows and columns `window` of its frame."""
        rows, columns = window
        box = [columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start]
        return cls(frame_shape[:2], np.array(box), partial(_resize_window, window, size))


def _resize_window(window: tuple[slice, slice], size: int, array: np.ndarray) -> np.ndarray:
    return resize_square(array[window], size)


def _get_full_scale(plane: np.ndarray) -> int:
    """Returns the value of white: 255 for uint8, 65535 for other integers, and 1 for floats."""
    if plane.dtype.kind in "fb":
        return 1
    return 255 if plane.dtype == np.uint8 else 65535


def find_valid_pixels(plane: np.ndarray) -> np.ndarray:
    """Returns a mask of the pixels of `plane` that are not holes, where a sensor gave nothing."""
    if plane.dtype.kind == "f":
        return np.isfinite(plane) & (plane > 0)
    is_valid = plane > MAX_HOLE_VALUE
    return is_valid if plane.dtype == np.uint8 else is_valid & (plane != 65535)


def check_plane_shape(plane_shape: tuple[int, ...], frame_shape: tuple[int, ...]) -> None:
    """Raises UnreadableError if a plane cannot have the field of view of its colour frame."""
    (height, width), (frame_height, frame_width) = plane_shape[:2], frame_shape[:2]
    tolerance = ASPECT_TOLERANCE + 1 / min(height, width)  # its sides are rounded
    if abs(np.log(width * frame_height / (height * frame_width))) > tolerance:
        raise UnreadableError(
            f"it is {width} x {height}, and the colour frame is {frame_width} x {frame_height}. "
            "Register it with the colour frame; only the resolution may differ"
        )


def select_face_values(plane: np.ndarray, region: FaceRegion) -> np.ndarray:
    """Returns the values at the centre of the face's box that are not holes, as float32 [N]."""
    scale = np.divide(plane.shape[::-1], region.frame_shape[::-1])
    center, half_extent = region.box[:2] + region.box[2:] / 2, CENTER_FRACTION * region.box[2:] / 2
    left, top = np.floor((center - half_extent) * scale).clip(0).astype(int)
    right, bottom = np.ceil((center + half_extent) * scale).clip(0).astype(int)
    window = plane[top:bottom, left:right]
    return window[find_valid_pixels(window)].astype(np.float32)


def _crop_values(values: np.ndarray, region: FaceRegion) -> np.ndarray:
    """Resizes float32 `values` to the colour frame, and crops them as the colour is cropped."""
    is_larger = values.shape[0] > region.frame_shape[0]
    method = cv2.INTER_AREA if is_larger else cv2.INTER_LINEAR
    return region.crop(cv2.resize(values, region.frame_shape[::-1], interpolation=method))


def _crop_depth(plane: np.ndarray, region: FaceRegion) -> np.ndarray:
    """Returns 0 for holes and otherwise 1..255, whatever the distance and the unit."""
    is_valid = find_valid_pixels(plane)
    face_values = select_face_values(plane, region)
    if not face_values.size:
        return _crop_values(np.zeros(plane.shape, np.float32), region)
    median = np.median(face_values)
    deviations = np.abs(face_values - median)
    # In a flat or coarsely quantised face, over half of the deviations are 0.
    limit = DEPTH_DEVIATION_COUNT * (np.median(deviations) or deviations.mean() or 1)
    offsets = (np.where(is_valid, plane, median).astype(np.float32) - median).clip(-limit, limit)
    # Interpolating only the valid pixels keeps a hole's edge from looking like a near surface.
    weights = _crop_values(is_valid.astype(np.float32), region)
    offsets = _crop_values(offsets, region) / np.maximum(weights, 0.5)
    return np.where(weights >= 0.5, 128 + 127 * offsets / limit, 0)


def _crop_infrared(plane: np.ndarray, region: FaceRegion) -> np.ndarray:
    """Scales the face's median to 128, which removes the gain, the bit depth and the distance."""
    face_values = select_face_values(plane, region)
    median = np.median(face_values) if face_values.size else _get_full_scale(plane) / 2
    values = np.nan_to_num(plane.astype(np.float32)).clip(0, 2 * median)
    return _crop_values(values / np.float32(median) * 128, region)


def _crop_target(plane: np.ndarray, region: FaceRegion) -> np.ndarray:
    values = np.nan_to_num(plane.astype(np.float32)) / _get_full_scale(plane)
    return 255 * _crop_values(values.clip(0, 1), region)


def crop_plane(name: str, plane: np.ndarray, region: FaceRegion) -> np.ndarray:
    """Returns the input `name` of a face, as uint8 [size, size, 1].

    Args:
        name: "depth", "ir" or "pixel_target".
        plane: Raw values [H, W], with the colour frame's field of view at any resolution.
        region: Where the face's main crop is in the colour frame.
    """
    check_plane_shape(plane.shape, region.frame_shape)
    crop = {DEPTH: _crop_depth, INFRARED: _crop_infrared}.get(name, _crop_target)
    return crop(plane, region).round().clip(0, 255).astype(np.uint8)[..., None]


def crop_unregistered_plane(name: str, plane: np.ndarray, size: int) -> np.ndarray:
    """As `crop_plane`, for a face on black that was cropped separately from its colour frame."""
    # Only 8-bit files are lossy, with ringing in the background.
    window = find_content_window(plane if plane.dtype == np.uint8 else 255 * (plane > 0))
    return crop_plane(name, plane, FaceRegion.from_window(plane.shape, window, size))
