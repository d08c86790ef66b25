"""Parses the face annotations that public datasets include."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fastk.runtime.faces.detectors import Face
from fastk.runtime.faces.geometry import MIDDLE, TEMPLATE

TEMPLATE_TO_BOX_RATIO = 0.68  # of side lengths; it gives the same framing as detected landmarks
CELEBA_GRID_SIZE = 224  # CelebA-Spoof scales its boxes to an image of this width and height

Points = tuple[complex, complex]  # x + iy
# (line index, values on the line) -> (frame index, two points). The points are eyes or corners.
LINE_PARSERS: dict[str, Callable[[int, list[float]], tuple[float, complex, complex]]] = {
    "frame eyes": lambda _, v: (v[0], complex(v[1], v[2]), complex(v[3], v[4])),
    "frame corners": lambda _, v: (v[0], complex(v[1], v[2]), complex(v[3], v[4])),
    "frame box": lambda _, v: (v[0], complex(v[1], v[2]), complex(v[1] + v[3], v[2] + v[4])),
    "corners": lambda n, v: (n, complex(v[0], v[1]), complex(v[2], v[3])),
    "grid box": lambda n, v: (n, complex(v[0], v[1]), complex(v[0] + v[2], v[1] + v[3])),
}


class BoxAnnotations:
    """A file's face positions by frame. Zeros and missing or broken lines mean no face."""

    def __init__(self, file: Path, kind: str) -> None:
        self.kind = kind
        self.points: dict[int, Points] = {}
        min_value_count = 5 if kind.startswith("frame") else 4
        for line_index, line in enumerate(file.read_bytes().splitlines()):
            values = [float(value) for value in re.findall(rb"-?\d+(?:\.\d*)?", line)]
            if len(values) >= min_value_count:
                frame, first, second = LINE_PARSERS[kind](line_index, values)
                if first != second:
                    self.points[int(frame)] = first, second

    def estimate_face(self, frame: int, image: np.ndarray) -> Face | None:
        """Returns a face with estimated landmarks, or None if it lies outside the image."""
        height, width = image.shape[:2]
        points = np.array(self.points[frame])
        if self.kind == "grid box":
            points = (points.real * width + 1j * points.imag * height) / CELEBA_GRID_SIZE
        centre = points.mean()
        span = points[1] - points[0]
        if not (0 <= centre.real < width and 0 <= centre.imag < height):
            return None
        if self.kind == "frame eyes":
            scale = (span if span.real > 0 else -span) / (TEMPLATE[1] - TEMPLATE[0])
            landmark_points = centre + (TEMPLATE - TEMPLATE[:2].mean()) * scale
        else:
            scale = TEMPLATE_TO_BOX_RATIO * max(abs(span.real), abs(span.imag))
            landmark_points = centre + (TEMPLATE - MIDDLE) * scale
        landmarks = np.c_[landmark_points.real, landmark_points.imag]
        return Face(np.r_[landmarks.min(axis=0), np.ptp(landmarks, axis=0)], landmarks)
