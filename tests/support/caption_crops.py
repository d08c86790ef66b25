"""Random crops for the tests of captioners."""

from pathlib import Path

import numpy as np

from fastk.runtime.faces.inputs import Crop


def make_crops(count):
    colours = np.random.default_rng(0).integers(0, 255, (count, 3))
    images = [np.full((32, 32, 3), colour, np.uint8) for colour in colours]
    return [Crop.from_arrays({"image": x}, Path(f"{i}.mp4"), 6) for i, x in enumerate(images)]
