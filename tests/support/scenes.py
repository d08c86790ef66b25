"""Small runs and scenes for the tests of deployment."""

import json
from pathlib import Path

import numpy as np
import pytest

import support.patch_detector  # noqa: F401
from fastk import load
from support.training import build_tiny_runner, draw_image, read_csv

VIT_CONFIG = "vit/ocim_leave_o"
LONGER_TRAINING = {"train_cfg.stages.main.steps": 30, "train_cfg.val_interval": 30}


def draw_scene(*faces, seed=0):
    """Returns a black RGB image [96, 160, 3] with `faces`, each (live, left, top, side)."""
    image = np.zeros((96, 160, 3), np.uint8)
    rng = np.random.default_rng(seed)
    for live, left, top, side in faces:
        image[top : top + side, left : left + side] = draw_image(live, rng, side)
    return image


def train_run(captures, directory, overrides=None, config=VIT_CONFIG):
    build_tiny_runner(captures, directory, overrides, config).train()
    return Path(directory)


def train_for_scenes(captures, directory):
    crop = {"protocol.crop.detector.type": "Patches", "protocol.crop.margin": 0}
    return train_run(captures, directory, LONGER_TRAINING | crop)


def export_for_scenes(captures, directory):
    """Uses a separate cache, so that a fixture of any scope can call it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTK_CACHE", str(directory / "cache"))
        run = load(train_for_scenes(captures, directory / "run"))
        return run.export(directory / "scenes").path


def read_written_scores(run, side="target"):
    """Returns the scores that training wrote for the split `side`, by file path."""
    rows = read_csv((Path(run) / "scores" / f"{side}.csv").read_text())
    return {row["path"]: float(row["score"]) for row in rows}


def parse_predictions(result, code=0):
    """Asserts that `fastk predict --json` exited with `code`, and returns its records."""
    assert result.code == code, result.err
    return [json.loads(line) for line in result.out.splitlines()]
