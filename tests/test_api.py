"""The Python API."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fastk as package
from fastk.errors import UserError
from support.new_camera import write_camera
from support.paths import TESTS_DIRECTORY
from support.scenes import LONGER_TRAINING, VIT_CONFIG, read_written_scores
from support.training import FROZEN_CCPE_CONFIG, get_tiny_overrides, write_image

STORED_RUNS = TESTS_DIRECTORY / "stored/format_1"


def train_tiny_run(captures, config=VIT_CONFIG, **options):
    overrides = get_tiny_overrides(config) | LONGER_TRAINING | {"protocol.target": "c"}
    return package.train(config, data=captures, overrides=overrides, **options)


def load_images(paths):
    images = np.stack([Image.open(path) for path in paths])
    return torch.tensor(images).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("config", [VIT_CONFIG, FROZEN_CCPE_CONFIG])
def test_scores_features_and_model_match_training_output(fastk, captures, config):
    run = train_tiny_run(captures, config, work_dir="run")
    assert run.results == json.loads(Path("run/results.json").read_text())
    assert Path("run/report.html").is_file()
    assert (run.threshold, run.config["seed"]) == (run.results["threshold"], 0)

    result = run.evaluate(captures / "c")
    expected = read_written_scores(run.path)
    assert dict(zip(result.paths, result.scores, strict=True)) == pytest.approx(expected, abs=1e-4)
    assert result.labels.tolist() == ["live" in Path(path).parts for path in result.paths]
    assert result.metrics.items() < json.loads(fastk("test", "run", "--json").out).items()

    images = load_images(result.paths)
    logits = run.model(images)
    assert not run.model.training
    assert (logits[:, 1] - logits[:, 0]).tolist() == pytest.approx(result.scores, abs=1e-4)
    assert_close(torch.tensor(run.features(captures / "c")), run.model.backbone(images))
    assert run.features(captures / "c").tolist() == run.features().tolist()


def test_predictor_uses_threshold_of_loaded_run():
    assert package.Predictor(package.load(STORED_RUNS / "vitaf", threshold=3.5)).threshold == 3.5


def test_features_need_only_one_class(captures):
    write_image(Path("new/live/a.png"), np.full((32, 32, 3), 99, np.uint8))
    assert train_tiny_run(captures).features("new").shape == (1, 48)


def test_adapted_run_improves_and_exports(captures):
    run = train_tiny_run(captures)
    adapted = run.adapt(write_camera("new"), work_dir="adapted")
    held_out = write_camera("held_out", seed=1)
    assert run.evaluate(held_out).metrics["hter"] > adapted.evaluate(held_out).metrics["hter"]
    assert adapted.config["model"]["correction"]
    exported = package.load(adapted.export("export").path)
    assert exported.evaluate(held_out).scores == pytest.approx(
        adapted.evaluate(held_out).scores, abs=1e-3
    )
    with pytest.raises(UserError, match="An export gives only scores"):
        exported.features(held_out)


def test_multi_fold_run_lists_its_folds(captures):
    run = package.train(
        VIT_CONFIG, captures, "own_leave_domain", overrides=get_tiny_overrides(VIT_CONFIG)
    )
    assert [*run.results["folds"]] == ["target_a", "target_b", "target_c"]
    with pytest.raises(UserError, match="target_a"):
        run.evaluate()


def test_datasets_work_with_data_loader(captures):
    splits = package.datasets(
        VIT_CONFIG, captures, overrides=get_tiny_overrides(VIT_CONFIG) | {"protocol.target": "c"}
    )
    assert {name: len(dataset) for name, dataset in splits.items()} == dict(
        train=24, validation=8, target=16
    )
    batch = next(iter(DataLoader(splits["train"], 24)))
    assert_close(batch["image"], load_images(batch["path"]))
    path_parts = [Path(path).relative_to(captures).parts for path in batch["path"]]
    assert batch["label"].tolist() == [parts[1] == "live" for parts in path_parts]
    assert batch["domain"].tolist() == ["ab".index(parts[0]) for parts in path_parts]
    assert splits["target"][0]["domain"] == 2


def test_loading_preserves_global_state(monkeypatch):
    def get_global_state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]
        return repr(generators), {**os.environ}, torch.get_num_threads(), torch.is_grad_enabled()

    for name, value in dict(WORLD_SIZE=2, RANK=1, MASTER_ADDR="127.0.0.1", MASTER_PORT=1).items():
        monkeypatch.setenv(name, str(value))
    before = get_global_state()
    image = np.eye(32, dtype=np.uint8)[..., None].repeat(3, 2) * 255
    package.Predictor(STORED_RUNS / "vitaf")(image, "rgb")
    package.load(STORED_RUNS / "adapted").model(torch.zeros(1, 3, 32, 32))
    assert get_global_state() == before
    assert not torch.distributed.is_initialized()


def test_importing_fastk_imports_no_library():
    code = "import sys, fastk; print(*{'numpy', 'torch', 'mmengine', 'cv2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_split_argument_selects_run_data(captures):
    run = train_tiny_run(captures)
    result = run.evaluate(split="train")
    assert_close(
        torch.tensor(run.features(split="train")), run.model.backbone(load_images(result.paths))
    )
    assert "24 of 24 test files" in result.notes[0]
    for invalid_call, message in [
        (lambda: run.features(split="test"), "train, validation, target"),
        (lambda: run.features([1]), "not a list"),
        (lambda: package.datasets(run.config), "config file"),
    ]:
        with pytest.raises(UserError, match=message):
            invalid_call()
