"""Training, testing and reporting a model that reads depth and infrared."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fastk import datasets
from fastk.common import device as devices
from fastk.config.loading import load_config
from fastk.data.readers.synthetic import Synthetic
from fastk.errors import UserError
from fastk.models.early_fusion import EarlyFusion
from fastk.registry import LOSSES
from fastk.reporting.figures.augmentation import draw_augment
from fastk.runtime.datasets.manifest import Manifest
from fastk.structures import Batch
from support.capture_obstacles import find_capture_obstacles
from support.scenes import VIT_CONFIG, read_written_scores
from support.sensors import ALL_MODALITIES, SENSOR_OPTIONS, build_sensor_runner
from support.training import (
    build_tiny_model,
    build_tiny_runner,
    build_trainer,
    get_tiny_overrides,
    read_csv,
)


def write_edited_manifest(manifest, edit_row):
    """Copies `manifest` with absolute paths, after `edit_row` changes each row's dict."""
    rows = read_csv(manifest.read_text())
    for row in rows:
        row |= {key: str(manifest.parent / row[key]) for key in ("path", "depth", "ir")}
        edit_row(row)
    Path("edited.csv").write_text("\n".join(map(",".join, [rows[0], *map(dict.values, rows)])))
    return Path("edited.csv").absolute()


def test_early_fusion_matches_per_pixel_equation():
    torch.manual_seed(0)
    fusion = EarlyFusion(ALL_MODALITIES)
    inputs = {name: torch.rand(2, 3 if name == "rgb" else 1, 2, 2) for name in ALL_MODALITIES}
    absent = {name: torch.full((2,), name == "rgb") for name in ALL_MODALITIES}
    assert torch.equal(fusion(inputs, absent), inputs["rgb"])
    for parameter in fusion.parameters():
        nn.init.normal_(parameter)
    output = fusion(inputs, absent | {"ir": torch.tensor([True, False])})
    weight = fusion.weight[..., 0, 0]
    for index in range(2):
        rgb, infrared = inputs["rgb"][index, :, 1, 0], inputs["ir"][index, 0, 1, 0]
        expected = rgb + weight[:, :3] @ (rgb - 0.5) + fusion.bias
        if index == 0:
            expected = expected + weight[:, 4] * (infrared - 0.5)
        assert torch.allclose(output[index, :, 1, 0], expected, atol=1e-6)


def test_masked_plane_differs_from_black_and_its_pixels_are_ignored():
    model = build_tiny_model({"model.modalities": ["rgb", "depth"]}, config=VIT_CONFIG).eval()
    images, depth = torch.rand(1, 2, 3, 32, 32), torch.rand(1, 2, 1, 32, 32)

    def compute_scores(plane, is_present):
        present = {"depth": torch.full((2,), is_present)}
        return model(Batch(images, planes={"depth": plane}, present=present)).scores

    assert torch.equal(compute_scores(depth, False), model(Batch(images)).scores)
    assert not torch.allclose(compute_scores(0 * depth, True), compute_scores(0 * depth, False))


def test_modality_dropout_is_independent_and_only_in_training():
    options = {"model.modalities": ALL_MODALITIES, "model.modality_dropout": 0.25}
    model = build_tiny_model(options, config=VIT_CONFIG)
    names, images = ["depth", "ir"], torch.rand(1, 400, 3, 32, 32)
    present = dict.fromkeys(names, torch.ones(400, dtype=torch.bool))
    batch = Batch(images, planes=dict.fromkeys(names, images[:, :, :1]), present=present)
    with torch.no_grad():
        kept = model.train()(batch).present
        assert all(mask.all() for mask in model.eval()(batch).present.values())
    assert kept["rgb"].all()
    assert (kept["depth"] & kept["ir"]).float().mean() == pytest.approx(0.75**2, abs=0.07)


def test_depth_separates_classes_and_masked_depth_does_not(sensor_run):
    results = json.loads((sensor_run / "results.json").read_text())
    without_depth, complete = results["modalities"].values()
    assert complete["targets"] == results["targets"]
    assert complete["targets"]["c"]["source_selected"]["auc"] >= 0.95
    assert without_depth["targets"]["c"]["source_selected"]["auc"] < 0.8
    assert without_depth["step"] == results["step"]
    assert without_depth["threshold"] != results["threshold"]


def test_subset_scores_equal_those_of_manifest_without_depth(sensor_run, sensor_manifest, fastk):
    manifest = write_edited_manifest(sensor_manifest, lambda row: row.update(depth=""))
    result = fastk("test", sensor_run, "--data", manifest, "--out", "out")
    assert "16 of 16 test files have no depth, which is masked" in result.out
    rows = read_csv(Path("out/scores.csv").read_text())
    actual = {row["path"]: float(row["score"]) for row in rows}
    assert actual == pytest.approx(read_written_scores(sensor_run, "target_rgb+ir"), abs=1e-4)


def test_report_has_column_for_each_subset(sensor_run, fastk):
    figures = json.loads(fastk("report", sensor_run, "--json").out)["figures"]
    actual = {
        figure["target"]: figure["mean"]
        for figure in figures
        if (figure["metric"], figure["selection"]) == ("auc", "source_selected")
    }
    subsets = json.loads((sensor_run / "results.json").read_text())["modalities"]
    assert actual == {
        f"c, {name}": fields["targets"]["c"]["source_selected"]["auc"]
        for name, fields in subsets.items()
    }


def test_each_subset_has_its_own_mean_over_targets(sensor_manifest, fastk):
    overrides = {
        "protocol.target": ["b", "c"],
        "protocol.test_modalities": [["rgb"], ["ir", "rgb"]],
    }
    build_sensor_runner(sensor_manifest, "run", overrides).train()
    result = fastk("report", "run", "--out", "report")
    assert result.code == 0, result.err
    for heading in ("b, rgb", "c, rgb+ir", "Mean, rgb", "Mean, rgb+ir"):
        assert heading in result.out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.modalities": ["depth"]}, "Add 'rgb'"),
        ({"model.modalities": ["rgb", "thermal"]}, "expected a list of rgb, depth, ir"),
        ({"model.modalities": ["rgb"], "protocol.test_modalities": [["rgb", "ir"]]}, "rgb\\+ir"),
        ({"protocol.test_modalities": ["rgb", "ir"]}, "An item of protocol.test_modalities"),
        ({"protocol.test_modalities": [["rgb"]], "protocol.target": None}, "needs a target"),
        ({"model.modality_dropout": 1}, "probability below 1"),
    ],
)
def test_invalid_modalities_are_rejected(sensor_manifest, overrides, message):
    with pytest.raises(UserError, match=message):
        build_sensor_runner(sensor_manifest, "run", overrides)


def test_modality_absent_from_training_data_is_rejected(captures):
    with pytest.raises(UserError, match="no training file has it"):
        build_tiny_runner(captures, "run", {"model.modalities": ["rgb", "ir"]}, VIT_CONFIG)


def test_absence_that_reveals_label_produces_note(sensor_manifest):
    def remove_spoof_depth(row):
        row["depth"] = row["depth"] if row["label"] == "live" else ""

    runner = build_sensor_runner(write_edited_manifest(sensor_manifest, remove_spoof_depth), "run")
    assert any("train files have no depth" in n and "reveals the label" in n for n in runner.notes)


def test_changed_plane_changes_data_record_but_not_caption_key(sensor_manifest):
    swapped = write_edited_manifest(sensor_manifest, lambda row: row.update(depth=row["ir"]))
    first, second = (build_sensor_runner(path, "run") for path in (sensor_manifest, swapped))
    assert first.data_record["train"]["planes"] != second.data_record["train"]["planes"]
    assert first.data["train"].crops[0].content == second.data["train"].crops[0].content


def test_scan_output_names_planes_by_absolute_path(sensor_manifest, fastk):
    Path("copy.csv").write_text(fastk("scan", "manifest", sensor_manifest).out)
    samples = Manifest("copy.csv").read()
    assert sum(plane.path.is_file() for sample in samples for plane in sample.planes) == 96


def test_torch_dataset_has_planes_and_masks(sensor_manifest):
    manifest = write_edited_manifest(sensor_manifest, lambda row: row.update(ir=""))
    overrides = get_tiny_overrides(VIT_CONFIG) | SENSOR_OPTIONS | {"protocol.target": "c"}
    item = datasets(VIT_CONFIG, data=manifest, overrides=overrides)["train"][0]
    assert (item["depth_present"], item["ir_present"]) == (True, False)
    assert item["depth"].shape == (1, 32, 32)
    assert item["depth"].any()
    assert not item["ir"].any()


def test_adapt_needs_every_modality(sensor_run, captures, fastk):
    result = fastk("adapt", sensor_run, "--data", captures / "c", "--work-dir", "adapted")
    assert "The model reads depth" in result.err


def test_rgb_model_ignores_plane_columns(sensor_manifest):
    def remove_planes(row):
        del row["depth"], row["ir"]

    scores = []
    for name, edit_row in (("a", remove_planes), ("b", lambda row: row.update(depth="absent"))):
        manifest = write_edited_manifest(sensor_manifest, edit_row)
        runner = build_sensor_runner(manifest, name, {"model.modalities": None})
        runner.train()
        scores.append(read_written_scores(name))
    assert scores[0] == scores[1]
    assert any("'depth' is not given to the model" in note for note in runner.notes)


@LOSSES.register_module()
class PixelTargetMeanLoss(nn.Module):
    reads = ("pixel_target", "logits")

    def forward(self, features, batch):
        return (
            (features.scores - batch.inputs["pixel_target"][0].mean(dim=(1, 2, 3))).square().mean()
        )


def test_pixel_target_reaches_only_training_batches(sensor_manifest):
    def add_live_target(row):
        row["pixel_target"] = row["ir"] if row["label"] == "live" else ""

    manifest = write_edited_manifest(sensor_manifest, add_live_target)
    overrides = SENSOR_OPTIONS | {"model.losses.pixels": dict(type="PixelTargetMeanLoss")}
    overrides |= {"protocol.unlabeled": "test", "model.modality_dropout": 0.5}
    trainer = build_trainer(manifest, "run", VIT_CONFIG, overrides)
    batch = trainer.load_batch(0)
    assert torch.equal(batch.present["pixel_target"], batch.labels == 1)
    means = batch.inputs["pixel_target"][0].mean(dim=(1, 2, 3))
    assert torch.allclose(means, batch.labels * 99.5 / 255, atol=0.01)
    assert find_capture_obstacles(trainer) == []
    assert trainer.model.early_fusion.weight.grad.abs().min() > 0


def test_streamed_batches_equal_resident_ones(sensor_manifest, monkeypatch):
    resident = build_trainer(sensor_manifest, "a", VIT_CONFIG, SENSOR_OPTIONS).load_batch(0)
    monkeypatch.setattr(devices, "get_memory_budget", lambda device: 0)
    streamed = build_trainer(sensor_manifest, "b", VIT_CONFIG, SENSOR_OPTIONS).load_batch(0)
    torch.testing.assert_close(streamed.inputs, resident.inputs, rtol=0, atol=0)


@pytest.mark.parametrize("cue", ["depth", "ir"])
def test_synthetic_label_changes_only_the_cue(cue):
    other = "ir" if cue == "depth" else "depth"

    def read_files(cue):
        samples = Synthetic(subjects=1, size=32, cue=cue).read()
        return [
            {"live": sample.live, "rgb": sample.path.read_bytes()}
            | {plane.name: plane.path.read_bytes() for plane in sample.planes}
            for sample in samples
        ]

    for cued, reference in zip(read_files(cue), read_files("rgb"), strict=True):
        assert cued[other] == reference[other]
        assert (cued[cue] == reference[cue]) == (cued["rgb"] == reference["rgb"]) == cued["live"]


def test_augment_figure_shows_every_input(sensor_manifest):
    options = get_tiny_overrides(VIT_CONFIG) | SENSOR_OPTIONS | {"protocol.target": "c"}
    config = load_config(
        VIT_CONFIG, options, dataset=dict(type="manifest", root=str(sensor_manifest))
    )
    panels = [axes for axes in draw_augment(config, 2).axes if axes.get_ylabel()]
    labels = [axes.get_ylabel().split() for axes in panels]
    assert labels == [[view, name] for view in ("crop", "main") for name in ALL_MODALITIES]
    assert np.ptp(panels[1].images[0].get_array()) > 100
