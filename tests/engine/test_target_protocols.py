"""Several targets, unseen species, unlabelled data, test-time adaptation and live-only training."""

import json
import shutil
from copy import deepcopy
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fastk as fastk_package
from fastk.engine.steps.capture import _clone_batch, _list_tensors
from fastk.engine.test_time.tent import Tent
from fastk.errors import UserError
from fastk.models.losses import MMDLoss
from fastk.profiling import latency
from fastk.registry import LOSSES
from fastk.structures import Batch, Features
from support.training import (
    build_tiny_model,
    build_tiny_runner,
    draw_image,
    format_cfg_options,
    get_tiny_overrides,
    read_csv,
    write_image,
)

SPECIES = ("", "print", "", "replay", "", "makeup")
PLAIN = {"protocol.test_time_adaptation": None}  # turns tent/demo into plain training
TENT = {"protocol.test_time_adaptation": dict(type="Tent", lr=0.05, batch_size=8)}
SEVERAL_TARGETS = PLAIN | {"protocol.target": ["b", "c"]}
PROTOCOLS = {  # a config, its overrides, and whether a row is in the target
    "several_targets": ("tent/demo", SEVERAL_TARGETS, lambda row: row["domain"] != "a"),
    "single_source": (
        "tent/demo",
        PLAIN | {"protocol.sources": ["a"]},
        lambda row: row["domain"] != "a",
    ),
    "several_species": (
        "tent/demo",
        PLAIN | {"protocol.target": None, "protocol.unseen_attack": ["replay", "makeup"]},
        lambda row: row["split"] == "test",
    ),
    "unlabeled_test": (
        "mmd/demo",
        {"protocol.reserved": 2, "protocol.target_attacks": ["print"]},
        lambda row: row["domain"] == "c",
    ),
    "unlabeled_train": (
        "mmd/demo",
        {"protocol.unlabeled": "train", "augment.fixed_views": None},
        lambda row: row["domain"] == "c",
    ),
    "tent": ("tent/demo", TENT, lambda row: row["domain"] == "c"),
    "one_class": ("one_class/demo", {"augment.fixed_views": 2}, lambda row: row["domain"] == "c"),
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Manifest rows: three cameras with four subjects each, of whom two are in the test split."""
    root = tmp_path_factory.mktemp("species")
    rng = np.random.default_rng(0)
    return [
        {
            "path": write_image(root / f"{camera}{subject}_{index}.png", draw_image(not name, rng)),
            "label": "spoof" if name else "live",
            "attack": name,
            "domain": camera,
            "subject": f"{camera}{subject}",
            "split": "train" if subject < 2 else "test",
        }
        for camera, subject, (index, name) in product("abc", range(4), enumerate(SPECIES))
    ]


def train_on_rows(rows, name, config="tent/demo", overrides=PLAIN):
    """Returns the runner, after it has trained on a manifest of `rows` in the directory `name`."""
    manifest = Path(f"{name}.csv").absolute()
    lines = [rows[0], *(map(str, row.values()) for row in rows)]
    manifest.write_text("".join(",".join(line) + "\n" for line in lines))
    runner = build_tiny_runner(
        manifest, name, {"model.backbone.input_size": 32} | overrides, config
    )
    runner.train()
    return runner


def read_results(name):
    return json.loads(Path(name, "results.json").read_text())


def read_scores(name, file="target"):
    table = read_csv(Path(name, "scores", f"{file}.csv").read_text())
    return {Path(row["path"]).name: float(row["score"]) for row in table}


def has_same_weights(first, second):
    left, right = (load_file(Path(name, "model.safetensors")) for name in (first, second))
    return left.keys() == right.keys() and all(torch.equal(left[key], right[key]) for key in left)


def invert_labels(rows, is_target):
    """Inverts the target's labels, and reverses the order of its rows."""
    target = [row for row in rows if is_target(row)]
    for row, other in zip(target, [*target[1:], target[0]], strict=True):
        assert row["label"] != other["label"]
    shifted = [
        row | {key: other[key] for key in ("label", "attack")}
        for row, other in zip(target, [*target[1:], target[0]], strict=True)
    ]
    return [row for row in rows if not is_target(row)] + shifted[::-1]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_target_labels_change_no_weight_and_no_threshold(rows, protocol, monkeypatch):
    config, overrides, is_target = PROTOCOLS[protocol]
    for name, manifest_rows in (("original", rows), ("relabelled", invert_labels(rows, is_target))):
        monkeypatch.setenv("FASTK_CACHE", str(Path(f"cache_{name}").absolute()))
        train_on_rows(manifest_rows, name, config, overrides)
    original, relabelled = read_results("original"), read_results("relabelled")
    assert has_same_weights("original", "relabelled")
    assert original["threshold"] == relabelled["threshold"]
    assert original["targets"] != relabelled["targets"]
    if protocol == "tent":
        assert read_scores("original") == read_scores("relabelled")


def test_several_targets_match_separate_runs(rows, fastk):
    overrides = {"train_cfg.val_interval": 1, "protocol.reserved": 2}
    runner = train_on_rows(rows, "both", overrides=SEVERAL_TARGETS | overrides)
    targets = read_results("both")["targets"]
    assert [*targets] == ["b", "c", "mean"]
    for domain in "bc":
        single = PLAIN | overrides | {"protocol.sources": "a", "protocol.target": domain}
        train_on_rows(rows, domain, overrides=single)
        assert has_same_weights("both", domain)
        for selection, expected in read_results(domain)["targets"][domain].items():
            for key in ("hter", "auc", "step", "samples"):
                assert targets[domain][selection][key] == pytest.approx(expected[key])
        oracle_scores = read_scores(domain, "target_oracle")
        actual_scores = read_scores("both", "target_oracle")
        assert {key: actual_scores[key] for key in oracle_scores} == pytest.approx(
            oracle_scores, abs=1e-5
        )
    for selection in ("source_selected", "oracle"):
        expected = np.mean([targets[domain][selection]["auc"] for domain in "bc"])
        assert targets["mean"][selection]["auc"] == pytest.approx(expected)
    assert runner.test()["auc"] == pytest.approx(targets["mean"]["source_selected"]["auc"])

    figures = json.loads(fastk("report", "both", "--json", "--out", "report").out)["figures"]
    actual = {(r["target"], r["selection"]): r for r in figures if r["metric"] == "hter"}
    assert actual.keys() == {*product("bc", ("source_selected", "oracle"))}
    for (domain, selection), record in actual.items():
        expected = targets[domain][selection]
        assert record["mean"] == expected["hter"]
        assert [record["low"], record["high"]] == pytest.approx(expected["hter_interval"])


def test_run_with_lists_of_targets_and_species_is_exported(rows):
    overrides = {"protocol.unseen_attack": ["replay", "makeup"], "protocol.validation": None}
    train_on_rows(rows, "run", overrides=SEVERAL_TARGETS | overrides)
    run = fastk_package.load("run")
    actual = run.export("export").evaluate("run.csv").scores
    assert actual == pytest.approx(run.evaluate("run.csv").scores, abs=1e-3)


@LOSSES.register_module()
class SpeciesRecorderLoss(nn.Module):
    """Records the names of the species in each batch."""

    reads = ("logits",)

    def __init__(self, attack_names):
        super().__init__()
        self.offsets = nn.Parameter(torch.zeros(len(attack_names)))
        self.names = set()

    def forward(self, features, batch):
        self.names |= {batch.attack_names[index] for index in batch.attacks.tolist()}
        return 0 * features.logits.sum()


def test_components_read_the_names_of_the_seen_species(rows):
    overrides = {"protocol.unseen_attack": ["print", "replay"]}
    overrides["model.losses.recorder"] = dict(type="SpeciesRecorderLoss")
    runner = train_on_rows(rows, "run", overrides=PLAIN | overrides)
    assert runner.model.losses["recorder"].names == {"", "makeup"}
    assert fastk_package.load("run").model.losses["recorder"].offsets.shape == (5,)
    metrics = read_results("run")["targets"]["c"]["source_selected"]
    assert metrics["apcer_by_species"].keys() == {"print", "replay"}


def test_unlabeled_pixels_shape_the_weights_only_if_a_loss_reads_them(rows):
    without_loss = {"model.losses.alignment": None}
    train_on_rows(rows, "plain", "mmd/demo", without_loss | {"protocol.unlabeled": None})
    train_on_rows(rows, "unread", "mmd/demo", without_loss)
    train_on_rows(rows, "aligned", "mmd/demo", {})
    assert has_same_weights("plain", "unread")
    assert not has_same_weights("plain", "aligned")
    assert "unlabeled" in read_results("aligned")["note_kinds"]
    assert "target_leak" not in read_results("aligned")["note_kinds"]
    with pytest.raises(UserError, match="the protocol declares none"):
        train_on_rows(rows, "undeclared", "mmd/demo", {"protocol.unlabeled": None})


def test_unlabeled_run_resumes_exactly(rows, monkeypatch):
    overrides = {"train_cfg.checkpoint_seconds": 0, "train_cfg.accumulate": 2}
    train_on_rows(rows, "whole", "mmd/demo", overrides)
    original_forward = MMDLoss.forward

    def interrupt_at_step_three(loss, features, batch):
        assert batch.unlabeled.labels is batch.unlabeled.attacks is batch.unlabeled.domains is None
        assert batch.unlabeled.images.shape == batch.images.shape
        if batch.step == 3:
            raise KeyboardInterrupt
        return original_forward(loss, features, batch)

    with monkeypatch.context() as patch:
        patch.setattr(MMDLoss, "forward", interrupt_at_step_three)
        with pytest.raises(KeyboardInterrupt):
            train_on_rows(rows, "resumed", "mmd/demo", overrides)
    train_on_rows(rows, "resumed", "mmd/demo", overrides | {"resume": True})
    assert "Resuming after step 3" in Path("resumed/train.log").read_text()
    assert has_same_weights("whole", "resumed")


def test_copy_of_an_unlabeled_file_leaves_the_test_set(rows):
    copied = rows[-1]["path"]
    write_image(Path("camera/new.png"), draw_image(True, np.random.default_rng(1)))
    shutil.copy(copied, "camera/copy.png")
    train_on_rows(rows, "run", "mmd/demo", {"protocol.unlabeled": "camera"})
    assert len(read_scores("run")) == 23
    assert copied.name not in read_scores("run")
    assert read_results("run")["data"]["unlabeled"]["files"] == 2


def test_latency_includes_the_unlabeled_pass(fastk, monkeypatch):
    shapes = set()
    original_forward = MMDLoss.forward

    def record_shape(loss, features, batch):
        shapes.add(features.unlabeled.image.shape)
        return original_forward(loss, features, batch)

    monkeypatch.setattr(MMDLoss, "forward", record_shape)
    monkeypatch.setattr(latency, "measure_seconds_per_call", lambda call, _: (call(), 1.0)[1])
    options = format_cfg_options(get_tiny_overrides("mmd/demo"))
    assert fastk("analyze", "mmd/demo", "--latency", *options).code == 0
    assert shapes == {(8, 16)}


def test_captured_batch_includes_the_unlabeled_tensors():
    batch = Batch(torch.ones(1, 2, 3), unlabeled=Batch(torch.zeros(1, 2, 3)))
    clones = _list_tensors(_clone_batch(batch))
    assert [tensor.sum() for tensor in clones] == [6, 0]
    assert clones[1].data_ptr() != batch.unlabeled.images.data_ptr()


def test_mmd_matches_its_equation():
    generator = torch.Generator().manual_seed(0)
    source, target = torch.randn(2, 5, 7, generator=generator).double()
    features = Features(source[None])
    features.unlabeled = Features(target[None] + 1)
    points = [*source, *(target + 1)]
    bandwidth = sum((x - y).square().sum() for x, y in product(points, points)) / 90

    def compute_mean_kernel(left, right):
        terms = [
            (-(x - y).square().sum() / (factor * bandwidth)).exp()
            for x, y, factor in product(left, right, (0.25, 0.5, 1, 2, 4))
        ]
        return sum(terms) / len(terms)

    expected = compute_mean_kernel(source, source) + compute_mean_kernel(target + 1, target + 1)
    expected -= 2 * compute_mean_kernel(source, target + 1)
    assert MMDLoss(weight=3)(features, None).item() == pytest.approx(3 * expected.item())


@pytest.mark.parametrize("config", ["tent/demo", "vit/ocim_leave_o"])
def test_tent_matches_training_a_copy_of_the_model(config):
    model = build_tiny_model(config=config).eval()
    nn.init.normal_([*model.head.parameters()][-2], std=0.3)  # away from the entropy's maximum
    initial_state = deepcopy(model.state_dict())
    size = model.backbone.input_size
    batches = [Batch(images) for images in torch.rand(3, 1, 4, 3, size, size)]
    actual = torch.cat([*Tent(lr=0.1).score_batches(model, batches)])
    assert all(torch.equal(value, initial_state[key]) for key, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())

    norms = [m for m in model.backbone.modules() if isinstance(m, nn.BatchNorm2d | nn.LayerNorm)]
    parameters = [parameter for norm in norms for parameter in norm.train().parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
    unadapted = torch.cat([model(batch).scores for batch in batches])
    expected = []
    for batch in batches:
        features = model(batch)
        expected.append(features.scores)
        optimizer.zero_grad()
        torch.distributions.Categorical(logits=features.logits).entropy().mean().backward()
        optimizer.step()
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-4, rtol=1e-3)
    assert (actual - unadapted)[4:].abs().max() > 5e-3


def test_tent_restarts_for_each_target_and_saves_the_unadapted_model(rows):
    single = {"protocol.sources": "a"}
    train_on_rows(rows, "plain", overrides=PLAIN | single)
    train_on_rows(rows, "alone", overrides=TENT | single)
    train_on_rows(rows, "both", overrides=SEVERAL_TARGETS | TENT)
    train_on_rows(
        rows, "reordered", overrides=TENT | single | {"protocol.test_time_adaptation.order_seed": 1}
    )
    assert has_same_weights("plain", "alone")
    assert read_results("plain")["threshold"] == read_results("alone")["threshold"]
    assert read_scores("alone").items() < read_scores("both").items()
    assert read_scores("plain") != read_scores("alone") != read_scores("reordered")
    assert any("order_seed=1" in note for note in read_results("reordered")["notes"])


def test_one_class_run_is_independent_of_source_attacks(rows, fastk):
    overrides = {"augment.fixed_views": 2, "protocol.one_class_bpcer": 0.3}
    train_on_rows(rows, "run", "one_class/demo", overrides)
    live_rows = [row for row in rows if row["domain"] == "c" or row["label"] == "live"]
    train_on_rows(live_rows, "live", "one_class/demo", overrides)
    results = read_results("run")
    assert has_same_weights("run", "live")
    # Of 6 clips, the second lowest: a new one falls below it with probability 2 / 7.
    scores = sorted(read_scores("run", "validation_live").values())
    assert len(scores) == 6
    assert results["threshold"] == read_results("live")["threshold"] == scores[1]
    assert results["one_class"] == {"bpcer": 0.3, "expected_bpcer": 2 / 7, "clips": 6}
    assert [*results["targets"]["c"]] == ["source_selected", "oracle"]
    assert json.loads(fastk("test", "run", "--json").out)["selection"] == "source_selected"
    adapted = fastk_package.load("run", {"trust_labels": True}).adapt("run.csv", "adapted")
    assert adapted.results["adapted"]["source"] is None
    assert "(live only)" in fastk("report", "run", "--out", "report").out
    with pytest.raises(UserError, match="would learn to accept everything"):
        train_on_rows(rows, "degenerate", overrides=PLAIN | {"protocol.one_class": True})
