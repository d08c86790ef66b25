"""End-to-end training: checkpoint selection, target isolation, hooks and resuming."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fastk.cache.storage import get_cache_root, hash_file_cached
from fastk.common import device
from fastk.data.readers import Folder
from fastk.engine.selection import Selection
from fastk.errors import UserError
from fastk.evaluation.evaluators import Evaluation
from fastk.model_evaluation.evaluate import evaluate_model
from fastk.reporting.figures.inspector import RunInspector
from fastk.reporting.runs import find_runs
from fastk.runs.saved_run import SavedRun
from fastk.structures import Batch, Sample
from support.training import (
    CCPE_CONFIG,
    FROZEN_CCPE_CONFIG,
    TINY_CLIP,
    approximate_metrics,
    build_tiny_runner,
    read_csv,
)

TWO_STAGES = {
    "train_cfg.stages": dict(
        head=dict(steps=3, trainable=["head"]),
        main=dict(steps=0, trainable=["backbone.blocks.2", "prompts", "head", "losses"]),
    ),
    "augment.fixed_views": 2,
    "train_cfg.scheduler": dict(type="StepLR", step_size=2, gamma=0.5),
}


@HOOKS.register_module()
class RecordingHook(Hook):
    stop_before = None

    def __init__(self):
        self.steps = []
        self.rates = []
        self.metrics = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == RecordingHook.stop_before:
            raise KeyboardInterrupt
        self.steps.append(runner.iter)
        self.rates += runner.optim_wrapper.get_lr()["lr"]

    def after_val_epoch(self, runner, metrics=None):
        self.metrics.append(metrics)


def train_tiny_run(*arguments, **options):
    runner = build_tiny_runner(*arguments, **options)
    runner.train()
    return runner.folder


@pytest.mark.parametrize("config", [CCPE_CONFIG, FROZEN_CCPE_CONFIG])
def test_reloaded_run_reproduces_scores(captures, config):
    overrides = {"train_cfg.stages.main.steps": 30, "train_cfg.val_interval": 10}
    run_directory = train_tiny_run(captures, "run", overrides, config)
    reported = run_directory.read_results()["targets"]["c"]["source_selected"]
    assert (reported["auc"], reported["hter"]) == (1, 0)
    rows = read_csv((run_directory.scores / "target.csv").read_text())
    written = [float(row["score"]) for row in rows]

    run = SavedRun(run_directory.path.rename("moved"), {"device": "cpu"})
    prepared = run.prepare_samples(run.partition.splits["target"])
    images = (
        torch.tensor(np.stack([crop.image for crop in prepared.crops])).permute(0, 3, 1, 2) / 255
    )
    batch = Batch(images[None], captions=run.model.text_encoder.tokenize(prepared.captions))
    assert run.model(batch).scores.tolist() == pytest.approx(written, abs=1e-4)
    assert evaluate_model(run).metrics | {"step": reported["step"]} == approximate_metrics(reported)


@pytest.mark.parametrize("config", [CCPE_CONFIG, FROZEN_CCPE_CONFIG])
def test_only_trainable_weights_change(captures, config):
    pretrained = open_clip.CLIP(**TINY_CLIP, quick_gelu=True).state_dict()
    save_file(pretrained, "clip.safetensors")
    overrides = {"model.backbone.pretrained": "clip.safetensors", "train_cfg.optimizer.lr": 1e-5}
    runner = build_tiny_runner(captures, "run", overrides, config)
    initial_weights = {name: tensor.clone() for name, tensor in runner.model.state_dict().items()}
    runner.train()
    saved = load_file(runner.folder.weights)

    changed = {
        name.split(".")[0] for name in saved if not torch.equal(saved[name], initial_weights[name])
    }
    assert changed == {"prompts", "head", "losses"} | (
        {"backbone"} if config == CCPE_CONFIG else set()
    )
    tolerance = 1e-4 if config == CCPE_CONFIG else 0  # six Adam steps of 1e-5
    for name, tensor in pretrained.items():
        if name.startswith("transformer."):
            assert torch.equal(
                saved[name.replace("transformer.resblocks", "text_encoder.blocks")], tensor
            )
        elif name.startswith("visual.transformer"):
            actual = saved[name.replace("visual.transformer.resblocks", "backbone.blocks")]
            assert_close(actual, tensor, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("config", "overrides"), [(CCPE_CONFIG, {}), (FROZEN_CCPE_CONFIG, {"shuffle_captions": True})]
)
def test_target_does_not_affect_weights_or_threshold(captures, monkeypatch, config, overrides):
    def train_with_labels(name, relabel):
        monkeypatch.setenv("FASTK_CACHE", f"{name}_cache")
        rows = [
            f"{sample.path},{'live' if live else 'spoof'},{sample.domain},{sample.subject}\n"
            for sample in Folder(captures).read()
            if (live := relabel(sample) if sample.domain == "c" else sample.live) is not None
        ]
        Path(f"{name}.csv").write_text("path,label,domain,subject\n" + "".join(rows))
        run_directory = train_tiny_run(Path(f"{name}.csv"), name, overrides, config)
        results = run_directory.read_results()
        saved = run_directory.weights.read_bytes(), results["threshold"], results["step"]
        return saved, results["targets"]["c"]["source_selected"]["auc"]

    original, auc = train_with_labels("original", lambda sample: sample.live)
    flipped, flipped_auc = train_with_labels("flipped", lambda sample: not sample.live)
    fewer, _ = train_with_labels(
        "fewer", lambda sample: sample.live if sample.subject == "c1" else None
    )
    assert original == flipped == fewer
    assert flipped_auc == pytest.approx(1 - auc) != auc


def test_target_labels_do_not_affect_shared_caption_features(captures, monkeypatch):
    data = Path(shutil.copytree(captures, "data"))
    saved = []
    for name in ("true", "swapped"):
        monkeypatch.setenv("FASTK_CACHE", f"{name}_cache")
        runner = build_tiny_runner(data, name)
        runner.data["train"].captions[:16] = sorted(runner.data["target"].captions)
        encoded = []
        runner.model.prompts["inherent"].register_forward_hook(
            lambda _, __, prompts, encoded=encoded: encoded.append(prompts.tokens)
        )
        runner.train()
        saved.append((runner.folder.weights.read_bytes(), encoded[0].tolist()))
        for old, new in (("live", "aside"), ("spoof", "live"), ("aside", "spoof")):
            (data / "c" / old).rename(data / "c" / new)
    assert saved[0] == saved[1]


def test_selection_uses_validation_and_oracle_uses_target():
    samples = [Sample(Path(), True), Sample(Path(), False)]
    selection = Selection({"validation": samples, "target": samples}, Evaluation())
    checkpoints = {
        1: ([1, 0], [9, 7]),
        2: ([5, -3], [2, 3]),
        3: ([2, -1], [0, 0]),
        4: ([0, 1], [0, 1]),
    }
    for step, (validation, target) in checkpoints.items():
        values = {"validation": np.array(validation), "target": np.array(target)}
        selection.record_evaluation(step, values, lambda step=step: {"from": step})
    source_selected, oracle = selection.collect_results("t")["targets"]["t"].values()
    assert selection.state["chosen"]["weights"] == {"from": 2}
    assert (
        source_selected["step"],
        source_selected["threshold"],
        source_selected["hter"],
        source_selected["auc"],
    ) == (2, 1, 0.5, 0)
    assert (oracle["step"], oracle["threshold"], oracle["hter"]) == (1, 8, 0)


def test_selected_checkpoint_is_saved(captures):
    class WeightCorruptionHook(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            if runner.iter == 29:
                runner.model.head.projector[2].weight.data *= -1

    runner = build_tiny_runner(
        captures, "run", {"train_cfg.stages.main.steps": 30, "train_cfg.val_interval": 15}
    )
    runner.register_hook(WeightCorruptionHook())
    runner.train()
    assert runner.folder.read_results()["step"] == 15
    assert evaluate_model(SavedRun("run")).metrics["auc"] == 1


def test_only_oracle_is_reported_without_validation(captures):
    results = train_tiny_run(captures, "run", {"protocol.validation": None}).read_results()
    assert list(results["targets"]["c"]) == ["oracle"]
    assert (results["data"]["train"]["files"], results["step"], results["threshold"]) == (32, 6, 0)


def test_source_duplicates_are_excluded_from_target(captures):
    clean = train_tiny_run(captures, "clean")
    data = Path(shutil.copytree(captures, "data"))
    validated = read_csv(clean.validation_scores.read_text())
    trained = {str(p) for p in captures.glob("[ab]/*/*/*")} - {row["path"] for row in validated}
    for name, source in ("one", min(trained)), ("two", validated[0]["path"]):
        shutil.copy(source, data / f"c/live/c0/{name}.png")
    run = train_tiny_run(data, "run")
    results = run.read_results()
    assert results["targets"] == clean.read_results()["targets"]
    assert run.weights.read_bytes() == clean.weights.read_bytes()
    assert re.search(r"2 target files, such as .*one.png, .* left out", results["notes"][0])
    saved = SavedRun("run")
    saved.trained_on.add(hash_file_cached(data / "c/live/c0/0.png"))  # as adapting on it does
    result = evaluate_model(saved)
    assert result.metrics["samples"] == {"live": 8, "spoof": 8}
    assert "left out" in result.notes[0]
    (found,), _ = find_runs(["run"])
    assert {
        sample.path.stem for sample in RunInspector(found, {}).select_samples(99, "target")
    } == {"0", "1"}


def test_target_of_only_duplicates_is_rejected(captures):
    data = Path(shutil.copytree(captures, "data", ignore=shutil.ignore_patterns("c")))
    shutil.copytree(data / "a", data / "c")
    with pytest.raises(UserError, match="no live sample in the test data, other than copies"):
        build_tiny_runner(data, "run")


def test_captions_are_shuffled_within_split(captures):
    plain, shuffled = (
        build_tiny_runner(captures, f"{flag}", {"shuffle_captions": flag}).data
        for flag in (False, True)
    )
    for split, prepared_split in plain.items():
        assert prepared_split.captions != shuffled[split].captions
        assert sorted(prepared_split.captions) == sorted(shuffled[split].captions)


def test_hooks_receive_every_step_and_no_target_metrics(captures):
    runner = build_tiny_runner(
        captures, "run", TWO_STAGES | {"custom_hooks": [dict(type="RecordingHook")]}
    )
    runner.train()
    (hook,) = runner.hooks
    history = runner.folder.read_results()["history"]
    assert hook.steps == list(range(9))
    assert hook.rates == pytest.approx(
        [1e-3 * factor for factor in (1, 1, 0.5, 1, 1, 0.5, 0.5, 0.25, 0.25)]
    )
    assert [entry["step"] for entry in history] == [2, 3, 4, 6, 8, 9]
    assert hook.metrics == [entry["validation"] for entry in history]
    scalars = [
        json.loads(line) for line in Path("run/vis_data/scalars.json").read_text().splitlines()
    ]
    assert [entry["step"] for entry in scalars if "train/loss" in entry] == [2, 4, 6, 8]


def test_early_stopping_hook_stops_training(captures):
    hook = dict(type="EarlyStoppingHook", monitor="loss", min_delta=1e9, patience=1)
    history = train_tiny_run(captures, "run", {"custom_hooks": [hook]}).read_results()["history"]
    assert [entry["step"] for entry in history] == [2, 4]


@pytest.mark.parametrize(
    ("stages", "stop_before"), [({}, 3), (TWO_STAGES, 2), (TWO_STAGES, 3), (TWO_STAGES, 6)]
)
def test_resumed_run_is_bit_identical(captures, monkeypatch, stages, stop_before):
    options = stages | {
        "custom_hooks": [dict(type="RecordingHook")],
        "train_cfg.checkpoint_seconds": 0,
    }
    reference = train_tiny_run(captures, "reference", options)
    with monkeypatch.context() as patch:
        patch.setattr(RecordingHook, "stop_before", stop_before)
        with pytest.raises(KeyboardInterrupt):
            train_tiny_run(captures, "resumed", options)
    with pytest.raises(UserError, match=r"train_cfg\.batch_size: was 8, now 4"):
        train_tiny_run(captures, "resumed", options | {"resume": True, "train_cfg.batch_size": 4})
    runner = build_tiny_runner(captures, "resumed", options | {"resume": True})
    runner.train()
    assert runner.hooks[0].steps[0] >= stop_before - 1
    assert runner.folder.weights.read_bytes() == reference.weights.read_bytes()
    assert runner.folder.read_results() == reference.read_results()
    assert not runner.folder.checkpoint.exists()


def test_seed_changes_weights(captures):
    first, second = (train_tiny_run(captures, f"{seed}", {"seed": seed}) for seed in (0, 1))
    assert first.weights.read_bytes() != second.weights.read_bytes()


def test_zero_steps_evaluates_initial_model(captures):
    assert (
        train_tiny_run(captures, "run", {"train_cfg.stages.main.steps": 0}).read_results()["step"]
        == 0
    )


def test_divergence_stops_run_without_saving_model(captures):
    with pytest.raises(UserError, match="not finite at step 2"):
        train_tiny_run(captures, "run", {"train_cfg.optimizer.lr": 1e30})
    assert not Path("run/model.safetensors").exists()
    assert train_tiny_run(captures, "run").results.exists()  # the directory can be reused


@pytest.mark.parametrize("config", [CCPE_CONFIG, FROZEN_CCPE_CONFIG])
def test_bf16_training_keeps_weights_and_scores_in_fp32(captures, monkeypatch, config):
    monkeypatch.setattr(device, "uses_bf16", lambda _: True)
    runner = build_tiny_runner(captures, "run", {"train_cfg.stages.main.steps": 30}, config)
    dtypes = set()
    runner.model.backbone.blocks[0].mlp.register_forward_hook(lambda _, __, x: dtypes.add(x.dtype))
    runner.model.head.register_forward_hook(lambda _, __, x: dtypes.add(x.dtype))
    assert {parameter.dtype for parameter in runner.train().parameters()} == {torch.float32}
    assert dtypes == {torch.bfloat16, torch.float32}
    assert runner.folder.read_results()["targets"]["c"]["source_selected"]["auc"] == 1


def test_resume_finds_unfinished_run_of_same_config(captures, monkeypatch):
    options = {"work_dir": None, "custom_hooks": [dict(type="RecordingHook")]}
    with pytest.raises(UserError, match="no run of this config"):
        build_tiny_runner(captures, None, options | {"resume": True})
    monkeypatch.setattr(RecordingHook, "stop_before", 1)
    for seed in range(3):
        with pytest.raises(KeyboardInterrupt):
            train_tiny_run(captures, None, options | {"seed": seed})
    shutil.rmtree("work_dirs/ccpe/ocim_leave_o")
    resumed = build_tiny_runner(captures, None, options | {"seed": 1, "resume": True})
    assert resumed.folder.path.name == "ocim_leave_o-2"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"custom_hooks": [dict(type="EMAHok")]}, "Did you mean 'EMAHook'"),
        ({"custom_hooks": [dict(type="CheckpointHook")]}, "does the work of CheckpointHook"),
        ({"train_cfg.scheduler": dict(type="ReduceLROnPlateau")}, r"scheduler: step\(\) failed"),
        ({"train_cfg.checkpoint_seconds": None}, "takes a number"),
        ({"protocol.train_frames": 4}, "takes a dict"),
        ({"protocol.crop.margin": None}, "takes a number"),
        ({"augment": None}, "configured by a dict"),
        ({"model.losses": {}}, "model.losses is empty"),
    ],
)
def test_invalid_setting_is_rejected_before_data_preparation(captures, overrides, message):
    with pytest.raises(UserError, match=message):
        build_tiny_runner(captures, "run", overrides)
    assert not get_cache_root().exists()
