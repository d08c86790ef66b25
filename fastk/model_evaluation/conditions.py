"""The synthetic conditions of a stress test. Each edits one frame."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from fastk.runtime.faces.detectors import Face

HEAD_SCALE = 1.4  # the size of a head with its hair, in face boxes
# (RGB frame, its face, level) -> the degraded frame
Degradation = Callable[[np.ndarray, Face, float], np.ndarray]


def _blur_image(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), level / 100 * face.box[2:].min())


def _darken_image(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=level / 100)


def _compress_jpeg(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    _, encoded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(level)])
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


def _downscale_image(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    scale = min(1, level / face.box[2:].min())
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def _crop_around_face(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    centre = face.box[:2] + face.box[2:] / 2
    half_size = level * face.box[2:] / 2
    corners = np.round([centre - half_size, centre + half_size]).clip(0).astype(int)
    (left, top), (right, bottom) = corners
    return image[top:bottom, left:right]


def _rotate_image(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    if level % 90 == 0:
        return np.rot90(image, int(level // 90))
    matrix = cv2.getRotationMatrix2D((face.box[:2] + face.box[2:] / 2).tolist(), level, 1)
    return cv2.warpAffine(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REFLECT)


def _add_bars(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    height = round(level / 100 * len(image))
    return cv2.copyMakeBorder(image, height, height, 0, 0, cv2.BORDER_CONSTANT)


def _pad_close_crop(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    width = round(face.box[2])
    crop = _crop_around_face(image, face, level)
    return cv2.copyMakeBorder(crop, width, width, width, width, cv2.BORDER_CONSTANT)


def _draw_oval_mask(image: np.ndarray, face: Face, scale: float) -> np.ndarray:
    """Returns [H, W] floats that are 1 in an ellipse of `scale` times the face's box."""
    center = face.box[:2] + face.box[2:] / 2
    ellipse = center.tolist(), (scale * face.box[2:]).tolist(), 0
    return cv2.ellipse(np.zeros(image.shape[:2], np.float32), ellipse, 1, cv2.FILLED)


def _add_guide_oval(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    mask = _draw_oval_mask(image, face, level)
    return cv2.blendLinear(image, np.full_like(image, 255), mask, 1 - mask)


def _blur_background(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    kernel_size = 2 * round(2.5 * level / 100 * face.box[2:].min()) + 1  # sigma is a fifth of it
    blurred = cv2.stackBlur(image, (kernel_size, kernel_size))
    mask = cv2.blur(_draw_oval_mask(image, face, HEAD_SCALE), (kernel_size // 4 + 1,) * 2)
    return cv2.blendLinear(image, blurred, mask, 1 - mask)


def _desaturate_image(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    gray = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(gray, level / 100, image, 1 - level / 100, 0)


def _draw_card(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    """Draws an identity card, `level` faces wide, on the side of the face that has more space."""
    image, (left, top, width, height) = image.copy(), face.box
    size = level * width * np.array([1, 0.63])
    is_left = 2 * left + width > image.shape[1]
    corner = np.array([left - 1.05 * size[0] if is_left else left + 1.05 * width, top + height / 2])
    rectangles: list[tuple[Sequence[float], Sequence[float], Sequence[int]]] = [
        ((0, 0), (1, 1), (232, 235, 240)),
        ((0, 0), (1, 0.18), (40, 80, 160)),  # the header
        ((0.06, 0.3), (0.3, 0.85), (150, 150, 155)),  # the photo
        *(((0.38, y), (0.92, y + 0.05), (50, 50, 50)) for y in (0.35, 0.55, 0.75)),  # the text
    ]
    for start, end, color in rectangles:
        start_pixel, end_pixel = (corner + size * [start, end]).astype(int).tolist()
        cv2.rectangle(image, start_pixel, end_pixel, color, cv2.FILLED)
    return image


def _cover_face(image: np.ndarray, face: Face, level: float) -> np.ndarray:
    """Draws a surgical mask and, if `level` is 2, dark glasses."""
    image, size = image.copy(), face.box[2:]
    points = face.landmarks
    if points is None:
        points = face.box[:2] + size * [[0.3, 0.4], [0.7, 0.4], [0.5, 0.6], [0.4, 0.8], [0.6, 0.8]]
    shapes = [(points[3:].mean(axis=0), (0.95, 0.52), (150, 195, 225))]
    if level == 2:
        shapes += [(eye, (0.42, 0.24), (15, 15, 18)) for eye in points[:2]]
    for center, extent, color in shapes:
        cv2.ellipse(image, (center.tolist(), (size * extent).tolist(), 0), color, cv2.FILLED)
    return image


class Condition(NamedTuple):
    degrade: Degradation
    unit: str
    levels: Sequence[float]


CONDITIONS = {
    "blur": Condition(_blur_image, "% of the face", (1.5, 4)),
    "darkness": Condition(_darken_image, "% of the light", (50, 20)),
    "compression": Condition(_compress_jpeg, "JPEG quality", (30, 10)),
    "distance": Condition(_downscale_image, "pixels of face", (64, 32)),
    "closeness": Condition(_crop_around_face, "faces wide", (2, 1.25)),
    "rotation": Condition(_rotate_image, "degrees", (30, 90)),
    "bars": Condition(_add_bars, "% of the height each", (25,)),
    "padded crop": Condition(_pad_close_crop, "faces wide", (1.5,)),
    "guide oval": Condition(_add_guide_oval, "faces wide", (1.7,)),
    "background blur": Condition(_blur_background, "% of the face", (8,)),
    "grayscale": Condition(_desaturate_image, "% of the colour removed", (100,)),
    "identity card": Condition(_draw_card, "faces wide", (1,)),
    "covering": Condition(_cover_face, "of mouth and eyes", (1, 2)),
}
