"""Training with a CelebA-Spoof subset as the only source."""

from pathlib import Path

import numpy as np

import fastk as package
from support import public_trees
from support.training import draw_image, get_tiny_overrides, write_image


def test_celeba_subset_trains_as_the_only_source():
    rng = np.random.default_rng(0)
    for name, is_live in public_trees.iterate_celeba(train=120):
        write_image(Path("data/CelebA-Spoof", name), draw_image(is_live, rng))
    overrides = get_tiny_overrides("vit/frozen") | {
        "protocol.datasets": {"celeba": dict(type="celeba", per_class=40)},
        "protocol.target": None,
    }
    run = package.train("vit/frozen", overrides=overrides)
    assert run.results["validation_kind"] == "held-out subjects"
    assert sum(split["files"] for split in run.results["data"].values()) == 80
