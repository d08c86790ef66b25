"""Tiny runs and exports, trained on generated images and stored in each released format.

They are never regenerated: every later version must open them, and give the same scores.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fastk as package
from fastk.evaluation.score_files import read_scores
from fastk.runs.saved_run import SavedRun
from fastk.runtime.faces.inputs import Crop
from support.paths import TESTS_DIRECTORY
from support.training import build_tiny_runner, draw_image

FORMAT_1 = TESTS_DIRECTORY / "stored" / "format_1"
FORMAT_1_SCORES = json.loads((FORMAT_1 / "scores.json").read_text())
RNG = np.random.default_rng(1)
IMAGES = [draw_image(live, RNG) for live in (True, False, True, False)]
CROPS = [Crop.from_arrays({"image": image}, Path()) for image in IMAGES]
FORMAT_2 = TESTS_DIRECTORY / "stored" / "format_2"
FORMAT_2_SCORES = json.loads((FORMAT_2 / "scores.json").read_text())
PALE_RNG = np.random.default_rng(5)
# The captures that format_2/live_only was adapted to. Its correction raises their scores.
PALE_IMAGES = [draw_image(True, PALE_RNG) + np.uint8([0, 0, 55 + 2 * i]) for i in range(10)]
# Written and scored by fastk 0.3.0: an EVA-02 as one block, and a SlotHead on a ViT with registers.
BACKBONE_RUNS = TESTS_DIRECTORY / "stored" / "format_2_backbones"
BACKBONE_SCORES = json.loads((BACKBONE_RUNS / "scores.json").read_text())


@pytest.mark.parametrize(
    ("name", "captions"),
    [("vitaf", None), ("ccpe", ["a face"] * 4), ("taught", None), ("adapted", None)],
)
def test_format_1_run_scores_are_unchanged(name, captions):
    scores = SavedRun(FORMAT_1 / name, {"device": "cpu"}).create_scorer()(CROPS, captions)
    assert scores.tolist() == pytest.approx(FORMAT_1_SCORES[name], abs=1e-4)


def test_format_1_export_scores_are_unchanged():
    predictions = package.Predictor(FORMAT_1 / "export")(IMAGES, channels="rgb")
    assert [prediction.score for prediction in predictions] == pytest.approx(
        FORMAT_1_SCORES["vitaf"], abs=1e-3
    )
    assert [prediction.label for prediction in predictions] == ["live", "spoof"] * 2


@pytest.mark.parametrize("name", FORMAT_2_SCORES)
def test_format_2_scores_are_unchanged(name):
    predictions = package.Predictor(FORMAT_2 / name)([*IMAGES, *PALE_IMAGES[-2:]], "rgb")
    actual = [prediction.score for prediction in predictions]
    assert actual == pytest.approx(FORMAT_2_SCORES[name], abs=1e-3)


@pytest.mark.parametrize("name", BACKBONE_SCORES)
def test_format_2_backbone_scores_are_unchanged_after_saving(name):
    run_file = package.load(BACKBONE_RUNS / name).save("a.fastk").path
    for path in (BACKBONE_RUNS / name, run_file):
        predictions = package.Predictor(path, device="cpu")([*IMAGES, *PALE_IMAGES[-2:]], "rgb")
        actual = [prediction.score for prediction in predictions]
        assert actual == pytest.approx(BACKBONE_SCORES[name], rel=1e-4)


def test_load_from_divides_a_vit_that_was_stored_as_one_block(captures):
    source = BACKBONE_RUNS / "one_block"
    backbone = json.loads((source / "config.json").read_text())["model"]["backbone"]
    overrides = {f"model.backbone.{key}": value for key, value in backbone.items()}
    overrides["load_from"] = str(source)
    model = build_tiny_runner(captures, "run", overrides, "vit/frozen").model.cpu().eval()
    assert len(model.backbone.blocks) == 2
    spoof, live = model(torch.tensor(np.stack(IMAGES)).permute(0, 3, 1, 2) / 255).T
    assert (live - spoof).tolist() == pytest.approx(BACKBONE_SCORES["one_block"][:4], rel=1e-4)


@pytest.mark.parametrize("name", ["run", "adapted", "live_only", "sweep_run"])
def test_format_2_run_is_tested_and_reported(fastk, captures, name):
    assert fastk("test", FORMAT_2 / name, "--data", captures / "c").code == 0
    result = fastk("report", FORMAT_2 / name, "--out", "report")
    assert (result.code, "HTER" in result.out) == (0, True), result.err


@pytest.mark.parametrize("directory", [FORMAT_1 / "export", FORMAT_2 / "export", FORMAT_2 / "run"])
def test_stored_validation_scores_set_a_threshold(directory):
    (file,) = directory.rglob("validation.csv")
    lowest_live_scores = read_scores(file).live.scores[:2]
    assert package.Predictor(directory, bpcer=0.5).threshold in lowest_live_scores


def test_format_1_runs_are_reported(fastk):
    result = fastk("report", FORMAT_1 / "vitaf", FORMAT_1 / "ccpe", "--out", "report")
    assert result.code == 0, result.err
    assert "vitaf" in result.out.lower()
    assert "ccpe" in result.out.lower()


@pytest.mark.parametrize(("name", "file"), [("vitaf", "results.json"), ("export", "export.json")])
def test_newer_format_is_rejected(fastk, name, file):
    path = Path(shutil.copytree(FORMAT_1 / name, "model"), file)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    result = fastk("test", "model")
    assert (result.code, "format 99" in result.err) == (2, True)


@pytest.mark.parametrize("name", ["vitaf", "export"])
def test_loading_does_not_import_modules_named_in_config(fastk, captures, name):
    Path("planted.py").write_text("open('ran', 'w')\n")
    file = Path(shutil.copytree(FORMAT_1 / name, "model"))
    file /= "export.json" if name == "export" else "config.json"
    content = json.loads(file.read_text())
    config = content.get("config", content)
    config |= dict(custom_imports=dict(imports=["planted"]), _base_="planted.py")
    config |= dict(custom_hooks=[dict(type="planted.Hook")], visualizer=dict(type="planted.Page"))
    file.write_text(json.dumps(content))
    assert fastk("test", "model", "--data", captures).code == 0
    config["protocol"]["crop"]["detector"]["type"] = "planted.Detector"
    file.write_text(json.dumps(content))
    assert fastk("test", "model", "--data", captures).code == 2
    assert not Path("ran").exists()
