"""Captures from a camera on which a trained model fails."""

from itertools import product
from pathlib import Path

import numpy as np

from support.training import draw_image, write_image


def write_camera(root, subject_count=3, seed=0, classes=(True, False)):
    """Writes images that are all red, like live source images. Attacks have more green."""
    rng = np.random.default_rng(seed)
    for subject, live, index in product(range(subject_count), classes, range(2)):
        image = draw_image(True, rng)
        image[..., 1] += np.uint8(0 if live else 50)
        write_image(Path(root, "live" if live else "spoof", f"p{subject}", f"{index}.png"), image)
    return Path(root)
