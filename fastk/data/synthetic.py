"""Synthetic faces, print and replay attacks, and camera simulation. Images are RGB in 0..1."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator, default_rng


@dataclass(frozen=True)
class Camera:
    name: str
    white_balance: tuple[float, float, float]
    gamma: float
    blur: float  # pixels
    noise: float
    quality: int  # of its JPEGs
    saturation: float


CAMERAS = (
    Camera("webcam", (1.05, 1.0, 0.9), 1.0, blur=0.9, noise=0.02, quality=70, saturation=0.8),
    Camera("phone", (1.0, 1.0, 1.0), 0.9, blur=0.4, noise=0.005, quality=95, saturation=1.15),
    Camera("kiosk", (0.92, 1.02, 0.98), 1.25, blur=0.7, noise=0.03, quality=80, saturation=1),
    Camera("tablet", (0.95, 0.98, 1.06), 1.1, blur=0.6, noise=0.015, quality=85, saturation=0.7),
)
SUBTLE_STRENGTH_RANGE = (0.05, 0.6)  # of attack artefacts; at 1 every method detects them


def _make_grid(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the x and y of each pixel in -1..1, each [size, size, 1]."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j][..., None]
    return x, y


def sample_scene(rng: Generator, size: int) -> tuple[np.ndarray, ...]:
    """Returns a capture's background, its lighting, and each pixel's x and y on the face."""
    x, y = _make_grid(size)
    background = rng.uniform(0.25, 0.85, 3) + rng.uniform(-0.15, 0.15) * y
    light = 1 + rng.uniform(-0.3, 0.3) * x - 0.1 * y
    tilt = rng.normal(0, 0.08)
    zoom = rng.uniform(0.9, 1.1)
    shift = rng.normal(0, 0.04, 2)
    return background, light, (x + tilt * y) * zoom + shift[0], (y - tilt * x) * zoom + shift[1]


def draw_face(identity_rng: Generator, capture_rng: Generator, size: int) -> np.ndarray:
    """Returns a synthetic face [size, size, 3].

    Args:
        identity_rng: Samples the person's appearance.
        capture_rng: Samples the pose, the lighting and the background.
        size: The width and height in pixels.
    """
    image, light, x, y = sample_scene(capture_rng, size)

    def draw_ellipse(
        cx: float, cy: float, rx: float, ry: float, colour: np.ndarray | float
    ) -> None:
        """Draws a shaded ellipse and its mirror image."""
        rows = np.flatnonzero((np.abs(y - cy) < ry).any(axis=(1, 2)))
        distance = np.hypot((np.abs(x[rows]) - cx) / rx, (y[rows] - cy) / ry)
        alpha = np.clip((1 - distance) * min(rx, ry) * size / 2, 0, 1)
        shaded = colour * (1 - 0.25 * distance**2) * light[rows]
        image[rows] = image[rows] * (1 - alpha) + shaded * alpha

    tone = identity_rng.uniform()
    skin = tone * np.array([0.96, 0.78, 0.66]) + (1 - tone) * np.array([0.42, 0.27, 0.19])
    hair = identity_rng.uniform(0.05, 0.5) * np.array([1.0, 0.7, 0.45])
    width = identity_rng.uniform(0.46, 0.56)
    eye_offset = identity_rng.uniform(0.19, 0.24)
    draw_ellipse(0, 1.25, 0.95, 0.45, identity_rng.uniform(0.1, 0.8, 3))  # shoulders
    draw_ellipse(0, -0.2, width + 0.1, identity_rng.uniform(0.62, 0.78), hair)
    draw_ellipse(0, 0.65, 0.24, 0.35, skin * 0.85)  # neck
    draw_ellipse(width, 0.02, 0.07, 0.13, skin * 0.9)  # ears
    draw_ellipse(0, 0.02, width, 0.68, skin)
    draw_ellipse(eye_offset, -0.25, 0.13, 0.025, hair)  # brows
    draw_ellipse(eye_offset, -0.12, 0.11, 0.055, 1.0)
    draw_ellipse(eye_offset, -0.12, 0.048, 0.048, identity_rng.uniform(0.1, 0.45, 3))
    draw_ellipse(eye_offset, -0.12, 0.022, 0.022, 0.0)
    draw_ellipse(0, 0.1, 0.075, 0.13, skin * 0.95)  # nose
    draw_ellipse(
        0,
        0.38,
        identity_rng.uniform(0.14, 0.2),
        capture_rng.uniform(0.03, 0.07),
        skin * [0.9, 0.5, 0.55],
    )
    return image


def _add_border(
    image: np.ndarray, rng: Generator, border_level: float, probability: float
) -> np.ndarray:
    """With some `probability`, adds a border like that of paper, a screen or a doorway."""
    x, y = _make_grid(len(image))
    tilt = rng.normal(0, 0.05)
    dx, dy = rng.normal(0, 0.06, 2)
    distance = np.maximum(np.abs(x + tilt * y + dx), np.abs(y - tilt * x + dy))
    edge = rng.uniform(0.85, 1.0) if rng.random() < probability else np.inf
    return np.where(distance < edge, image, border_level)


def _scale_saturation(image: np.ndarray, factor: float) -> np.ndarray:
    grey = image.mean(axis=2, keepdims=True)
    return grey + factor * (image - grey)


def _sample_glare(size: int, rng: Generator) -> np.ndarray:
    x, y = _make_grid(size)
    centre_x, centre_y = rng.uniform(-0.7, 0.7, 2)
    return np.exp(-((x - centre_x) ** 2 + (y - centre_y) ** 2) / 0.15)


def add_live_artifacts(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Adds artefacts that live captures share with attacks: haze, glare and a border."""
    haze, glare_strength = rng.uniform(0, [0.1, 0.2])
    image = haze + (1 - 1.5 * haze) * image + glare_strength * _sample_glare(len(image), rng)
    return _add_border(image, rng, rng.uniform(0.05, 0.93), probability=0.15)


def simulate_print(image: np.ndarray, rng: Generator, strength: float) -> np.ndarray:
    """Desaturates, raises the black level, and adds a halftone and grain, by `strength`."""
    x, y = _make_grid(len(image))
    image = 0.18 * strength + (1 - 0.28 * strength) * _scale_saturation(image, 1 - 0.45 * strength)
    pitch = rng.uniform(45, 65)
    halftone = np.cos(pitch * (x + y)) * np.cos(pitch * (x - y))
    grain = rng.normal(0, 0.015, x.shape)
    return image + strength * (0.07 * halftone + grain)


def simulate_replay(image: np.ndarray, rng: Generator, strength: float) -> np.ndarray:
    """Adds a blue tint, moire and glare, in proportion to `strength`."""
    x, y = _make_grid(len(image))
    angle = rng.uniform(0, np.pi)
    position = x * np.cos(angle) + y * np.sin(angle) + 0.1 * (x**2 + y**2)
    moire = np.cos(rng.uniform(50, 90) * position + np.array([0, 0.8, 1.6]))
    image = image * (1 + strength * (np.array([-0.05, 0.02, 0.15]) + 0.12 * moire))
    return image + 0.3 * strength * _sample_glare(len(image), rng)


def shoot(
    camera: Camera,
    identity: tuple[int, ...],
    take: int,
    attack: str,
    size: int,
    subtle: bool = False,
) -> bytes:
    """Returns a JPEG of a synthetic capture.

    Args:
        camera: The simulated camera.
        identity: Seeds the person's appearance.
        take: The index of the capture of this person. It seeds the pose and the artefacts.
        attack: "print", "replay", or "" for a live capture.
        size: The width and height in pixels.
        subtle: If False, attack artefacts have full strength, and a small network learns them in
            a few steps.
    """
    rng = default_rng([*identity, take + 1])
    scene = draw_face(default_rng([*identity, 0]), rng, size)
    if attack:
        attacks = {"print": (simulate_print, 0.93), "replay": (simulate_replay, 0.05)}
        recapture, border_level = attacks[attack]
        scene = recapture(scene, rng, rng.uniform(*SUBTLE_STRENGTH_RANGE) if subtle else 1)
        scene = _add_border(scene, rng, border_level, probability=0.4 if subtle else 1)
    elif subtle:
        scene = add_live_artifacts(scene, rng)
    scene = np.clip(_scale_saturation(scene, camera.saturation) * camera.white_balance, 0, 1)
    scene = cv2.GaussianBlur(scene**camera.gamma, (0, 0), camera.blur)
    scene = scene + rng.normal(0, camera.noise, scene.shape)
    bgr = np.clip(scene[..., ::-1] * 255, 0, 255).astype(np.uint8)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, camera.quality])[1].tobytes()


def generate_probe_images(size: int, count: int = 1) -> np.ndarray:
    """Returns fixed test inputs for a component: noisy faces, uint8 [count, size, size, 3]."""
    rng = default_rng(0)
    faces = [draw_face(rng, rng, size) for _ in range(count)]
    noise = rng.normal(0, 0.03, np.shape(faces))
    return (np.clip(faces + noise, 0, 1) * 255).astype(np.uint8)
