"""A user's data never silently relaxes a limit, raises attacks' scores or inverts a detector."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fastk as package
from fastk.adaptation.correction import Correction
from fastk.config.loading import load_config
from fastk.errors import UserError
from fastk.models.branch import Branch
from fastk.runs.directory import RunDirectory
from fastk.runtime.common.json_files import read_json
from support.scenes import LONGER_TRAINING, draw_scene, train_run
from support.training import (
    format_cfg_options,
    get_tiny_backbone_overrides,
    write_image,
    write_video,
)

RECIPE, PRETRAINED = "recommended/tiny", "pretrained/tiny"
FACE = np.s_[25:65, 40:80]
DEGRADATIONS = {  # by the limit that the result is below
    "too_close": lambda image: image[20:70, 35:85],
    "too_small": lambda image: np.pad(image[::3, ::3], [(0, 60), (0, 90), (0, 0)]),
    "too_dark": lambda image: np.uint8(image * [0.45, 0.02, 0.45]),
    "too_bright": lambda image: np.uint8(np.where(image > 0, 230 + image // 10, 0)),
}


@pytest.fixture(autouse=True)
def colour_prior(monkeypatch):
    """Replaces MiniFASNet with a detector that is correct on generated images: red is live."""

    def compute_logits(self, images):
        if images.ndim == 2:  # cached logits
            return images
        if self.scale is None:  # a measurement, such as the spectrum
            return self.backbone(images)
        red, _, blue = images.mean(dim=(2, 3)).T
        return 30 * ((red - blue) / (red + blue + 1e-6))[:, None] * torch.tensor([0.0, 1, 0])

    monkeypatch.setattr(Branch, "forward", compute_logits)


def get_overrides(config):
    head = "model.head.prior" if config == RECIPE else "model.head"
    overrides = {f"{head}.scene": 0, f"{head}.texture": 1, f"{head}.offset": 0}
    overrides |= {"protocol.crop.detector.type": "Patches"}
    overrides |= {"limits.too_small": 20, "limits.too_dark": 50}
    if config == RECIPE:
        overrides |= {"model.head.bound": 4.0, "cross_validation": 2}
    return get_tiny_backbone_overrides(config) | overrides


def make_frame(live, seed):
    return draw_scene((live, 40, 25, 40), seed=seed)


def write_frames(directory, live, count, seed=0, degrade=np.asarray):
    """Writes frames of four subjects. `live` sets their content, and `directory` their label."""
    for index in range(seed, seed + count):
        frame = degrade(make_frame(live, 1000 * live + index))
        write_image(Path(directory, f"p{index % 4}", f"{live}_{index}.png"), frame)


def write_dataset(root, count=12, swapped=False, **options):
    write_frames(Path(root, "live"), not swapped, count, **options)
    write_frames(Path(root, "spoof"), swapped, count, **options)


@pytest.fixture(params=["train", "adapt"])
def fit(request, fastk):
    """Runs either command on `data`, and writes `run`."""
    config = RECIPE if request.param == "train" else PRETRAINED

    def run_command(**overrides):
        options = format_cfg_options(get_overrides(config) | overrides)
        return fastk(request.param, config, "--data", "data", "--work-dir", "run", *options)

    return run_command


def assert_limits_unchanged(result):
    assert result.code == 0, result.err
    expected = load_config(RECIPE, get_overrides(RECIPE)).limits
    assert package.load("run").results["limits"] == expected


def assert_rejected(result, cause):
    assert (result.code, Path("run/results.json").exists()) == (2, False)
    assert cause in result.err


def test_outliers_of_both_classes_relax_no_limit(fit):
    write_dataset("data")
    for index, degrade in enumerate(DEGRADATIONS.values(), start=1):
        write_dataset("data", 2, seed=100 * index, degrade=degrade)
    assert_limits_unchanged(result := fit())
    predictor = package.Predictor("run")
    for name, degrade in DEGRADATIONS.items():
        assert f"limits.{name} stays" in result.out
        assert predictor(degrade(make_frame(True, 0)), "rgb").reason == name


def test_frames_of_one_clip_count_once_towards_a_limit(fit):
    crop = DEGRADATIONS["too_close"]
    rows = ["path,label,video"]
    for live, label in ((True, "live"), (False, "spoof")):
        frames = [make_frame(live, 100 * live + index) for index in range(20)]
        video = write_video(Path(f"{label}.avi"), [crop(frame).copy() for frame in frames])
        rows.append(f"{video.absolute()},{label},video")
        for index, frame in enumerate(frames):
            is_cropped = index >= 8
            path = write_image(Path(f"{label}{index}.png"), crop(frame) if is_cropped else frame)
            rows.append(f"{path.absolute()},{label},{label}{min(index, 8)}")
    Path("data").write_text("\n".join(rows))
    assert_limits_unchanged(fit())


def test_live_captures_without_similar_attacks_relax_no_limit(fit):
    write_frames("data/live", True, 12, degrade=DEGRADATIONS["too_close"])
    write_frames("data/spoof", False, 12)
    assert_limits_unchanged(result := fit())
    assert "12 of 12 live and 0 of 12 spoof files are below 1.6" in result.out


def test_relaxed_limit_ignores_outliers_and_is_printed_with_its_effect(fit):
    write_dataset("data", degrade=lambda image: image[15:75, 30:90])  # 1.5 faces wide
    write_dataset("data", 2, seed=100, degrade=lambda image: image[FACE])
    result = fit()
    assert package.load("run").results["limits"]["too_close"] == pytest.approx(0.9 * 1.5)
    assert "too_close is lowered from 1.6 to 1.35, because 14 of 14 live and 14 of" in result.out
    assert "Of 12 held-out attacks that it now admits, 0 score as live." in result.out


def test_swapped_labels_are_rejected(fit):
    write_dataset("data", swapped=True)
    assert_rejected(fit(), "rejects 100% of 12 live files and accepts 100% of 12 spoof files")


def test_one_swapped_domain_is_rejected_by_name(fit):
    for index, domain in enumerate(("door", "desk", "gate")):
        write_dataset(Path("data", domain), 4, swapped=domain == "gate", seed=100 * index)
    assert_rejected(fit(), "domain 'gate' probably has its live and spoof labels swapped")


def test_threshold_is_not_trained_on_swapped_labels():
    write_dataset("data", swapped=True)
    with pytest.raises(UserError, match="labels swapped"):
        package.train(PRETRAINED, "data", overrides=get_overrides(PRETRAINED))


def test_fine_tuning_on_swapped_labels_is_rejected(captures):
    train_run(captures, "first", LONGER_TRAINING)
    for source, destination in (("live", "spoof"), ("spoof", "live")):
        shutil.copytree(captures / "c" / source, Path("data", destination))
    with pytest.raises(UserError, match="labels swapped"):
        train_run(Path("data"), "run", {"load_from": "first", "protocol.target": None})


def test_attacks_among_live_files_are_rejected_unless_labels_are_trusted(fit):
    write_dataset("data")
    write_frames("data/live", False, 3, seed=100)
    assert_rejected(result := fit(), "3 of 15 live files score as clear attacks")
    assert "False_100.png" in result.err
    assert "clear attacks" not in fit(trust_labels=True).err


def test_adapt_does_not_fit_a_single_attack_labelled_live():
    write_dataset("data")
    source = package.load(PRETRAINED, get_overrides(PRETRAINED))
    expected = source.adapt("data", "clean").evaluate("data").scores
    write_frames(Path(shutil.copytree("data", "noisy"), "live"), False, 1, seed=100)
    adapted = source.adapt("noisy", "run")
    assert adapted.evaluate("data").scores == pytest.approx(expected, abs=1e-4)
    assert "False_100.png" in "".join(adapted.results["notes"])


def test_adapt_rejects_more_accepted_source_attacks_at_equal_hter(captures, monkeypatch):
    run = package.load(train_run(captures, "source", LONGER_TRAINING))
    file = Path("source/results.json")
    RunDirectory.write_json(file, read_json(file) | {"threshold": 1e3})  # rejects every sample
    monkeypatch.setattr(
        "fastk.adaptation.adapt.fit_correction",
        lambda features, *_: Correction(np.zeros(features.shape[1]), bias=0, threshold=-1e3),
    )
    with pytest.raises(UserError, match=r"accepted in the run's own data from 0\.0% to 100\.0%"):
        run.adapt(captures / "c", "run")


def test_training_reports_errors_before_and_after(fastk):
    write_dataset("data")
    options = format_cfg_options(get_overrides(RECIPE) | {"model.head.prior.offset": -30})
    options += ["model.head.bound=1"]
    result = fastk("train", RECIPE, "--data", "data", "--work-dir", "run", *options)
    assert "attacks from 0 to 0 of 12, and the rejected live files from 12 to 0 of 12" in result.out


def test_live_captures_alone_change_no_score(fit):
    write_frames("data/live", True, 12)
    write_frames("data/live", False, 2, seed=100)
    write_frames("data/live", True, 1, seed=200, degrade=DEGRADATIONS["too_close"])
    assert_limits_unchanged(result := fit())
    config = package.load("run").config["name"]
    source = package.Predictor(
        config, overrides=get_overrides(config) | {"train_cfg.stages.main.steps": 0}
    )
    expected = [prediction.score for prediction in source("data")]
    actual = [prediction.score for prediction in package.Predictor("run")("data")]
    assert actual == pytest.approx(expected, abs=1e-5)
    assert "Of 15 files with a face, it rejects 2 by their scores, and 1 as retry" in result.out


def test_attacks_alone_labelled_live_are_rejected(fit):
    write_frames("data/live", False, 12)
    assert_rejected(fit(), "12 of 12 files that are labelled live score as attacks")


def test_too_few_live_captures_are_rejected(fit):
    write_frames("data/live", True, 3)
    assert_rejected(fit(), "needs 8 different images")
