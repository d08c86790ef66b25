"""A site's labelled captures, for calibration and tests."""

import numpy as np

from support.scenes import draw_scene
from support.training import write_image

LIVE_WEIGHTS = {"live": (0.45, 1), "replay": (0, 0.55), "print": (0, 0.3)}


def write_site(root, count=19, seed=0):
    """Writes `count` photos of each of live/, replay/ and print/. The classes overlap a little."""
    rng = np.random.default_rng(seed)
    for name, (low, high) in LIVE_WEIGHTS.items():
        for index, weight in enumerate(np.linspace(low, high, count)):
            live, spoof = (
                draw_scene((is_live, 10, 20, 60), seed=rng.integers(2**32))
                for is_live in (True, False)
            )
            image = (weight * live + (1 - weight) * spoof).astype(np.uint8)
            write_image(root / name / f"{index}.png", image)
    return root
