"""Cache keys follow a plugin's behaviour, so a warm cache never changes a result."""

from pathlib import Path

import numpy as np
import pytest
from torch import nn

from fastk.cache.storage import Cache
from fastk.data.captioners import PixelCaptioner
from fastk.models.backbones import Backbone
from fastk.registry import AUGMENTATIONS, BACKBONES, CAPTIONERS, FACE_DETECTORS
from fastk.runtime.faces.detectors import Face
from support.processes import start_python, wait_for_success
from support.scenes import read_written_scores, train_run
from support.training import (
    FROZEN_CCPE_CONFIG,
    format_cfg_options,
    get_tiny_overrides,
)

EXTERNAL_STATE = {"value": 1}  # simulates a file, a variable or a library that a plugin reads
PLUGIN = """
from torch import nn
from fastk.models.backbones import Backbone
from fastk.registry import BACKBONES

class Pool(nn.Module):
    def forward(self, x):
        return x.mean(dim=(2, 3))

@BACKBONES.register_module()
class Edited(Backbone):
    def __init__(self, pretrained=None):
        layers = nn.Conv2d(3, 8, 3), [nn.Conv2d(8, 8, 3)], Pool()
        super().__init__(*layers, width=8, input_size=32, mean=[0.5] * 3, std=[0.5] * 3)
"""


class Pool(nn.Module):
    def forward(self, x):
        return x.mean(dim=(2, 3)) * EXTERNAL_STATE["value"]


@BACKBONES.register_module()
class StatefulBackbone(Backbone):
    def __init__(self, pretrained=None):
        layers = nn.Conv2d(3, 8, 3), [nn.Conv2d(8, 8, 3)], Pool()
        super().__init__(*layers, width=8, input_size=32, mean=[0.5] * 3, std=[0.5] * 3)


@AUGMENTATIONS.register_module()
class StatefulAugmentation(nn.Module):
    def forward(self, images):
        return images / (1 + EXTERNAL_STATE["value"])


@FACE_DETECTORS.register_module()
class StatefulDetector:
    def detect(self, image):
        return [Face(np.array([4.0 * EXTERNAL_STATE["value"], 0, 16, 16]))]


@CAPTIONERS.register_module()
class StatefulCaptioner(PixelCaptioner):
    def __init__(self):
        super().__init__(None, 8)

    def describe(self, images):
        return [f"{'a ' * EXTERNAL_STATE['value']}face of {int(image.mean())}" for image in images]


def make_frozen_overrides(backbone):
    return {
        "model.backbone": dict(type=backbone),
        "train_cfg.stages": dict(main=dict(steps=6, trainable=["head"])),
    }


def test_edited_plugin_invalidates_features(captures, monkeypatch):
    Path("mine.py").write_text(
        "_base_ = 'fastk::vit/ocim_leave_o.py'\ncustom_imports = dict(imports=['plugin'])\n"
    )
    options = {
        k: v for k, v in get_tiny_overrides("vit/ocim_leave_o").items() if "backbone" not in k
    }
    options = {k: v for k, v in options.items() if "stages" not in k and k != "captioner"}
    options |= make_frozen_overrides("Edited") | {"protocol.target": "c"}

    def train_and_score(name):
        command = ["train", "mine.py", "--data", captures, "--work-dir", name]
        wait_for_success(start_python("-m", "fastk", *command, *format_cfg_options(options)))
        return read_written_scores(name)

    Path("plugin.py").write_text(PLUGIN)
    before = train_and_score("first")
    Path("plugin.py").write_text(PLUGIN.replace("x.mean(", "x.amax("))
    warm = train_and_score("warm")
    monkeypatch.setenv("FASTK_CACHE", str(Path("empty").absolute()))
    assert before != warm == train_and_score("cold")


@pytest.mark.parametrize(
    "change",
    [
        {"model.backbone": dict(type="StatefulBackbone")},
        {"augment.pipelines.main": [dict(type="StatefulAugmentation")], "augment.fixed_views": 2},
        {"protocol.crop.detector": dict(type="StatefulDetector")},
        {"captioner": dict(type="StatefulCaptioner")},
    ],
    ids=["backbone", "augmentation", "detector", "captioner"],
)
def test_changed_plugin_behavior_invalidates_cache(captures, monkeypatch, change):
    config = FROZEN_CCPE_CONFIG
    if "model.backbone" in change:
        config = "vit/ocim_leave_o"
        change = make_frozen_overrides("StatefulBackbone")

    def train_and_score(name):
        overrides = {
            k: v for k, v in get_tiny_overrides(config).items() if not k.startswith((*change,))
        }
        monkeypatch.setattr("support.training.get_tiny_overrides", lambda _: overrides)
        return read_written_scores(train_run(captures, name, change, config))

    before = train_and_score("first")
    monkeypatch.setitem(EXTERNAL_STATE, "value", 2)
    warm = train_and_score("warm")
    monkeypatch.setenv("FASTK_CACHE", str(Path("empty").absolute()))
    assert before != warm == train_and_score("cold")


def test_rounding_error_keeps_cache_key():
    output = np.random.default_rng(0).normal(size=500)
    directories = [
        Cache.from_behavior("x", output * scale).directory for scale in (1, 1 + 1e-6, 1.01)
    ]
    assert directories[0] == directories[1] != directories[2]
