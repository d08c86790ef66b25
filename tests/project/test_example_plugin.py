"""The example plugin, from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fastk.errors import UserError
from fastk.runtime.common.construction import construct_from_options
from support.paths import REPOSITORY
from support.training import TINY_CLIP, format_cfg_options


def run_python(*arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment
    )


def test_example_plugin_trains_and_evaluates(monkeypatch):
    shutil.copytree(REPOSITORY / "examples/plugin", "source")
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", "packages"
    assert run_python("-m", "pip", "install", *options, "./source").returncode == 0
    shutil.copy("source/door.py", ".")  # it inherits fastk_example::door
    shutil.rmtree("source")
    monkeypatch.setenv("PYTHONPATH", str(Path("packages").absolute()), prepend=os.pathsep)
    assert run_python("-m", "fastk_example", "door_log").returncode == 0
    encoder = dict(name="ViT-B-16-quickgelu", pretrained=None, architecture=TINY_CLIP)
    options = format_cfg_options({"model.text_encoder": encoder, "train_cfg.stages.main.steps": 60})
    trained = run_python("-m", "fastk", "train", "door.py", "--work-dir", "run", *options)
    assert trained.returncode == 0, trained.stderr
    assert " margin " in trained.stderr
    assert load_file("run/model.safetensors")["adapters.whiten.share"] != 0.5

    without_plugin = run_python("-m", "fastk", "test", "run")
    assert (without_plugin.returncode, "--import" in without_plugin.stderr) == (2, True)
    tested = run_python("-m", "fastk", "test", "run", "--json", "--import", "fastk_example")
    metrics = json.loads(tested.stdout)
    assert metrics["auc"] > 0.9
    mean_apcer = sum(metrics["apcer_by_species"].values()) / 2
    assert metrics["door_cost"] == pytest.approx(10 * mean_apcer + metrics["bpcer"])


def test_component_allows_unresolved_annotation():
    class Component:
        def __init__(self, backbone: Unimported, depth: int = 1):  # noqa: F821
            self.depth = depth

    assert construct_from_options(Component, {"depth": 2}, backbone=None).depth == 2
    with pytest.raises(UserError, match="'depth', not 'deep'"):
        construct_from_options(Component, {"depth": "deep"}, backbone=None)
