"""Generated camera frames, large enough to have texture at the scale of a pixel."""

import cv2
import numpy as np

from fastk.runtime.faces.detector_types import register_detector
from fastk.runtime.faces.detectors import Face
from fastk.runtime.faces.geometry import TEMPLATE

SKIN, EYE, LIPS = (200, 150, 125), (60, 45, 40), (180, 95, 95)


def get_face(box):
    """Returns a face with the landmarks of a frontal head that fills `box`."""
    box = np.array(box, float)
    points = np.c_[TEMPLATE.real, TEMPLATE.imag] * (0.75, 0.65) + (0.125, 0.27)
    return Face(box, box[:2] + box[2:] * points)


def draw_ellipse(image, center, size, color):
    ellipse = np.asarray(center).tolist(), np.asarray(size).tolist(), 0
    return cv2.ellipse(image, ellipse, np.asarray(color).tolist(), cv2.FILLED, cv2.LINE_AA)


def draw_selfie(box=(110, 150, 260, 340), size=(480, 640), seed=0, wall=None, skin_scale=1.0):
    """Returns a noisy RGB frame of a head before furniture or a plain `wall`, and its face."""
    rng, face = np.random.default_rng(seed), get_face(box)
    image = np.full((*size[::-1], 3), wall or (120, 130, 115), np.uint8)
    for _ in range(0 if wall else 60):
        corner = rng.integers(-40, size)
        far_corner = corner + rng.integers(20, 120, 2)
        cv2.rectangle(image, corner.tolist(), far_corner.tolist(), rng.uniform(40, 220, 3), -1)
    extent = face.box[2:]
    center = face.box[:2] + extent / 2
    draw_ellipse(image, center + extent * (0, 1.3), extent * (2.2, 1.6), (70, 80, 120))
    draw_ellipse(image, center, 1.15 * extent, np.multiply(SKIN, skin_scale))
    for eye in face.landmarks[:2]:
        draw_ellipse(image, eye, extent * (0.14, 0.05), np.multiply(EYE, skin_scale))
    mouth = face.landmarks[3:].mean(axis=0)
    draw_ellipse(image, mouth, extent * (0.36, 0.09), np.multiply(LIPS, skin_scale))
    noisy = cv2.GaussianBlur(image, (0, 0), 0.8) + rng.normal(0, 2.5, (*image.shape[:2], 1))
    return noisy.round().clip(0, 255).astype(np.uint8), face


def add_grid(image, pitch, degrees, amplitude=1.5):
    """Adds a screen's rows and columns, `pitch` pixels apart."""
    y, x = np.mgrid[: image.shape[0], : image.shape[1]]
    position = (x + 1j * y) * np.exp(1j * np.radians(degrees)) * 2 * np.pi / pitch
    grid = amplitude * (np.cos(position.real) + np.cos(position.imag))
    return (image + grid[..., None]).round().clip(0, 255).astype(np.uint8)


def compress_jpeg(image, quality):
    encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR)


@register_detector
class SkinEllipse:
    """Finds the head that `draw_selfie` draws, from its colour."""

    def detect(self, image):
        mask = cv2.inRange(image, np.subtract(SKIN, 14), np.add(SKIN, 14))
        _, _, stats, _ = cv2.connectedComponentsWithStats(cv2.medianBlur(mask, 5))
        if len(stats) < 2:
            return []
        box = max(stats[1:], key=lambda row: row[4])[:4].astype(float)
        return [get_face([*(box[:2] + box[2:] * 0.15 / 2.3), *box[2:] / 1.15])]
