"""Synthetic depth, infrared and pixel targets, in the pose of the synthetic colour images."""

import cv2
import numpy as np
from numpy.random import default_rng

from fastk.data.synthetic import sample_scene
from fastk.runtime.modalities import DEPTH, INFRARED, PLANES

HOLE_FRACTION = 0.02
DISTANCE_RANGE = (400, 1200)  # millimetres, for both classes


def render_plane(
    name: str, identity: tuple[int, ...], take: int, is_flat: bool, size: int
) -> bytes:
    """Returns a PNG that goes with an image of `shoot`, at half of its resolution.

    Args:
        name: "depth" (16 bits, in millimetres, with holes), "ir" or "pixel_target" (8 bits).
        identity: As for `shoot`.
        take: As for `shoot`.
        is_flat: Whether the sensor sees a tilted sheet, and not a head in front of a wall.
        size: The width and height of the colour image.
    """
    _, _, x, y = sample_scene(default_rng([*identity, take + 1]), max(size // 2, 1))
    rng = default_rng([*identity, take + 1, PLANES.index(name) + 1])
    dome = np.sqrt(np.clip(1 - (x / 0.6) ** 2 - (y / 0.8) ** 2, 0, 1))
    nose = np.exp(-(x**2 + (y - 0.1) ** 2) / 0.015)
    angle = rng.uniform(0, 2 * np.pi)
    slope = x * np.cos(angle) + y * np.sin(angle)
    if name == DEPTH:
        relief = (
            30 * slope if is_flat else np.where(dome > 0, 5 * slope - 70 * dome - 20 * nose, 600)
        )
        millimetres = rng.uniform(*DISTANCE_RANGE) + relief + rng.normal(0, 1, x.shape)
        values = np.where(rng.random(x.shape) < HOLE_FRACTION, 0, millimetres).astype(np.uint16)
    elif name == INFRARED:
        eyes = np.exp(-((np.abs(x) - 0.21) ** 2 + (y + 0.12) ** 2) / 0.006)
        shading = 0.7 + 0.1 * slope if is_flat else 0.1 + 0.8 * dome * (1 - 0.7 * eyes)
        levels = rng.uniform(120, 250) * shading + rng.normal(0, 3, x.shape)
        values = levels.clip(0, 255).astype(np.uint8)
    else:
        values = (205 * dome + 50 * nose).astype(np.uint8)
    return cv2.imencode(".png", values)[1].tobytes()
