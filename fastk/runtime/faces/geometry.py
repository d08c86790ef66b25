"""Crops a square region around a face."""

import math

import cv2
import numpy as np

from fastk.runtime.faces.detectors import Face

# The positions of the five landmarks, as x + iy, in a unit square that spans brows to lower lip.
TEMPLATE = np.array([0.23 + 0.21j, 0.77 + 0.21j, 0.5 + 0.53j, 0.26 + 0.78j, 0.74 + 0.78j])
MIDDLE = 0.5 + 0.5j
BLACK_LEVEL = 16  # JPEG leaves this much ringing in a blacked-out background
PADDINGS = {"reflect": cv2.BORDER_REFLECT_101, "black": cv2.BORDER_CONSTANT}


def resize_square(image: np.ndarray, size: int) -> np.ndarray:
    # Average when downscaling: aliasing would add moire, a replay cue, to a live face.
    method = cv2.INTER_AREA if max(image.shape[:2]) > size else cv2.INTER_LINEAR
    return cv2.resize(image, (size, size), interpolation=method)


def _align_landmarks(
    image: np.ndarray, landmarks: np.ndarray, size: int, margin: float
) -> np.ndarray:
    # The least-squares similarity from the template to the frame is z -> az + centre.
    a, center = np.polyfit(TEMPLATE - MIDDLE, landmarks @ [1, 1j], 1)
    # The square is reduced and shifted to fit the frame. Padding would add false cues: black
    # bars resemble a phone's bezel, and replicated edges a screen's streaks.
    height, width = image.shape[:2]
    side = min(abs(a) * (1 + 2 * margin), height, width)
    x = np.clip(center.real, side / 2, width - side / 2)
    y = np.clip(center.imag, side / 2, height - side / 2)
    top_edge = side * a / abs(a)
    pixels = size * math.ceil(side / size)  # warp without shrinking, then resize
    columns = np.array([top_edge / pixels, 1j * top_edge / pixels, x + 1j * y - top_edge * MIDDLE])
    warped = cv2.warpAffine(
        image,
        np.array([columns.real, columns.imag]),
        (pixels, pixels),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,  # for the corners of a tilted square
    )
    return resize_square(warped, size)


def _crop_around(image: np.ndarray, center: np.ndarray, side: float, size: int) -> np.ndarray:
    left, top = np.maximum(0, np.round(center - side / 2)).astype(int)
    right, bottom = np.round(center + side / 2).astype(int)
    return resize_square(image[top:bottom, left:right], size)


def crop_aligned_face(image: np.ndarray, face: Face, size: int, margin: float) -> np.ndarray:
    """Returns the upright face, [size, size, 3]. `margin` is a fraction of the face's width."""
    if face.landmarks is not None:
        return _align_landmarks(image, face.landmarks, size, margin)
    # A detector's box already includes forehead and chin, so it needs a smaller margin.
    corner, extent = face.box[:2], face.box[2:]
    return _crop_around(image, corner + extent / 2, extent.max() * (1 + margin / 2), size)


def crop_center(image: np.ndarray, size: int) -> np.ndarray:
    """Returns the largest central square, resized to [size, size, 3]."""
    extent = np.array(image.shape[1::-1])
    return _crop_around(image, extent / 2, extent.min(), size)


def find_content_window(image: np.ndarray) -> tuple[slice, slice]:
    """Returns the rows and columns of a face on a black background; all of a black image."""
    is_content = np.atleast_3d(image).max(axis=2) > BLACK_LEVEL
    left, top, width, height = cv2.boundingRect(is_content.astype(np.uint8))
    height, width = (height, width) if width else image.shape[:2]
    return slice(top, top + height), slice(left, left + width)


def trim_black_borders(image: np.ndarray, size: int) -> np.ndarray:
    """Removes the borders around a face on a black background, and resizes it."""
    return resize_square(image[find_content_window(image)], size)


def crop_box(
    image: np.ndarray, face: Face, scale: float, size: int, antialias: bool = True
) -> np.ndarray:
    """Returns the face's box, enlarged `scale` times and resized to [size, size, 3].

    The region keeps the box's aspect ratio, and is reduced and shifted to fit the frame.
    """
    max_position, extent = np.array(image.shape[1::-1]) - 1, face.box[2:]
    crop_extent = extent * min(scale, *(max_position / extent))
    corner = (face.box[:2] + (extent - crop_extent) / 2).clip(
        0, np.maximum(max_position - crop_extent, 0)
    )
    (left, top), (right, bottom) = corner.astype(int), (corner + crop_extent).astype(int) + 1
    region = image[top:bottom, left:right]
    return resize_square(region, size) if antialias else cv2.resize(region, (size, size))


def crop_square(
    image: np.ndarray, face: Face, scale: float, size: int, padding: str, antialias: bool = True
) -> np.ndarray:
    """Returns a padded square of `scale` times the box's longer side, around its centre."""
    side = max(1, int(scale * face.box[2:].max()))
    corner = (face.box[:2] + (face.box[2:] - side) / 2).astype(int)
    left, top = (-corner).clip(0)
    right, bottom = (corner + side - image.shape[1::-1]).clip(0)
    x, y = corner.clip(0)
    far_x, far_y = corner + side
    region = cv2.copyMakeBorder(
        image[y:far_y, x:far_x], top, bottom, left, right, PADDINGS[padding]
    )
    return resize_square(region, size) if antialias else cv2.resize(region, (size, size))
