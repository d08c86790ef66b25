"""Scenes with depth and infrared, in which only depth separates the classes."""

from itertools import product
from pathlib import Path

import cv2
import numpy as np

from support.scenes import VIT_CONFIG, draw_scene
from support.training import build_tiny_runner, write_image

ALL_MODALITIES = ["rgb", "depth", "ir"]
FACE_BOX = 48, 16, 64  # left, top and side in the colour frame, which is 160 x 96
SENSOR_OPTIONS = {
    "model.modalities": ALL_MODALITIES,
    "protocol.crop.detector.type": "Patches",
    "protocol.crop.margin": 0,
}


def draw_depth(live, distance=600, seed=0):
    """Returns uint16 [48, 80]: a dome or a tilted sheet at FACE_BOX, in front of a wall."""
    y, x = np.mgrid[-1.5:1.5:48j, -2.5:2.5:80j]
    rng = np.random.default_rng(seed)
    relief = 40 * (x**2 + y**2) if live else 30 * x * rng.choice([-1, 1])
    depth = np.where(np.maximum(abs(x), abs(y)) < 1.1, relief + rng.normal(0, 1, x.shape), 900)
    return (distance + depth).astype(np.uint16)


def write_plane(path, plane):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), plane)
    return Path(path)


def write_sensor_manifest(root):
    """Writes three cameras with four subjects each, and two captures per subject and class."""
    lines = ["path,label,domain,subject,depth,ir"]
    captures = product("abc", range(4), ("live", "spoof"), range(2))
    for seed, (camera, subject, label, index) in enumerate(captures):
        rng, name = np.random.default_rng(seed), f"{camera}{subject}_{label}{index}.png"
        write_image(root / "rgb" / name, draw_scene((True, *FACE_BOX), seed=seed))
        write_plane(
            root / "depth" / name, draw_depth(label == "live", rng.integers(400, 900), seed)
        )
        write_plane(root / "ir" / name, rng.integers(90, 110, (96, 160), np.uint8))
        lines.append(f"rgb/{name},{label},{camera},{camera}{subject},depth/{name},ir/{name}")
    (root / "captures.csv").write_text("\n".join(lines) + "\n")
    return root / "captures.csv"


def build_sensor_runner(manifest, directory, overrides=None, config=VIT_CONFIG):
    return build_tiny_runner(manifest, directory, SENSOR_OPTIONS | (overrides or {}), config)
