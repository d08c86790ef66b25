"""Trains tiny versions of Flex-Modal, CMFL and MMDG on generated depth and infrared."""

import logging

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from fastk.batching.feature_cache import FeatureCache
from fastk.config.loading import load_config
from fastk.engine.runner import FASRunner
from fastk.engine.steps import Trainer
from fastk.engine.steps.training_data import TrainingData
from fastk.errors import UserError
from fastk.export.tracing import write_graph
from fastk.runs.saved_run import SavedRun
from fastk.runtime.export import PRESENT_SUFFIX
from fastk.structures import MODALITIES, Batch
from support.capture_obstacles import find_capture_obstacles
from support.training import get_tiny_overrides

METHOD_NAMES = ("flex_modal", "cmfl", "mmdg")
SMALL_DATA = {
    "protocol.datasets.synthetic.size": 48,
    "protocol.datasets.synthetic.subjects": 2,
    "protocol.test_modalities": None,
}


class SimulatedCrash(Exception):
    pass


def build_runner(method, overrides=None, work_dir="run"):
    options = get_tiny_overrides(f"{method}/demo") | SMALL_DATA | {"work_dir": work_dir}
    return FASRunner.from_cfg(load_config(f"{method}/demo", options | (overrides or {})))


def build_trainer(method, overrides=None):
    runner = build_runner(method, overrides)
    experiment = runner.experiment
    data = TrainingData(
        runner.data["train"], FeatureCache(runner.model), experiment.views, experiment.domains
    )
    runner.model.train()
    return Trainer(data, experiment.stages[-1], range(50), 0, logging.getLogger("test"))


@pytest.mark.parametrize("cue", ["depth", "ir"])
@pytest.mark.parametrize("method", METHOD_NAMES)
def test_method_learns_from_the_only_informative_modality(method, cue):
    subsets = [[name for name in MODALITIES if name != absent] for absent in ("depth", "ir")]
    runner = build_runner(
        method,
        {
            "protocol.datasets.synthetic.cue": cue,
            "protocol.datasets.synthetic.subjects": 10,
            "protocol.test_modalities": subsets,
            "train_cfg.optimizer.lr": 3e-3,
            "train_cfg.stages.main.steps": 10 if method == "mmdg" else 40,
            "train_cfg.val_interval": 40,
            "train_cfg.log_interval": 40,
        },
    )
    runner.train()
    results = runner.folder.read_results()
    assert results["targets"]["tablet"]["source_selected"]["auc"] >= 0.95
    for subset in subsets:
        auc = results["modalities"]["+".join(subset)]["targets"]["tablet"]["source_selected"]["auc"]
        # With 20 samples of each class, the standard deviation of a chance AUC is 0.09.
        assert auc >= 0.95 if cue in subset else abs(auc - 0.5) < 0.25


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_resumed_training_matches_uninterrupted(method):
    options = {"train_cfg.checkpoint_seconds": 0}
    uninterrupted = build_runner(method, options, "uninterrupted")
    uninterrupted.train()

    def raise_at_step(*_):
        if interrupted.train_loop.iter == 3:  # within the second epoch, of two steps
            raise SimulatedCrash

    interrupted = build_runner(method, options)
    assert len(interrupted.data["train"].crops) == 16
    interrupted.model.losses["classification"].register_forward_hook(raise_at_step)
    with pytest.raises(SimulatedCrash):
        interrupted.train()
    resumed = build_runner(method, options | {"resume": True})
    resumed.train()
    assert "Resuming after step 3" in resumed.folder.log.read_text()
    assert resumed.folder.weights.read_bytes() == uninterrupted.folder.weights.read_bytes()
    for key in ("history", "training"):
        assert resumed.folder.read_results()[key] == uninterrupted.folder.read_results()[key]


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_step_has_no_capture_obstacles(method):
    assert find_capture_obstacles(build_trainer(method)) == []


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_export_matches_model_with_any_modality_absent(method, tmp_path):
    overrides = {"train_cfg.stages.main.steps": 2, "train_cfg.optimizer.lr": 1e-2}
    if method == "mmdg":  # each adapted block adds seconds of tracing
        overrides["model.adapters.uncertainty.blocks"] = [0]
    model = build_runner(method, overrides).train()
    write_graph(SavedRun("run"), tmp_path / "model.onnx")
    pixels = torch.randint(256, (5, 32, 32, 5), dtype=torch.uint8)
    present = {"depth": torch.arange(5) % 2 == 0, "ir": torch.arange(5) < 2}
    inputs = dict(zip(("crops", "depth", "ir"), pixels.split([3, 1, 1], dim=-1), strict=True))
    images, depth, ir = (x.movedim(-1, 1)[None] / 255 for x in inputs.values())
    expected = model(Batch(images, planes={"depth": depth, "ir": ir}, present=present)).scores
    inputs |= {name + PRESENT_SUFFIX: mask for name, mask in present.items()}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for count in (1, 5):
        (scores,) = session.run(["scores"], {key: x[:count].numpy() for key, x in inputs.items()})
        assert_close(torch.tensor(scores), expected[:count], atol=1e-4, rtol=1e-4)


def project_naively(reference, gradient):
    dot = (reference * gradient).sum()
    parallel = dot / reference.square().sum() * reference if reference.any() else 0 * reference
    return parallel if dot > 0 else gradient - parallel


@pytest.mark.parametrize("absent", [None, "ir"])
def test_regrad_matches_equation_on_every_parameter_and_reaches_every_adapter(absent):
    trainer = build_trainer("mmdg", {"train_cfg.optimizer.lr": 1e-2})
    model = trainer.model
    for step_index in range(2):  # an adapter's inner layers have no gradient while `up` is zero
        trainer.step.run(trainer, trainer.load_batch(step_index))
    batch = trainer.load_batch(2)
    if absent:
        batch.present[absent] = ~batch.present[absent]
    torch.manual_seed(0)
    logged = trainer.backward(batch)

    torch.manual_seed(0)
    features = model(batch)
    terms = model.loss(features, batch)
    assert_close(logged["loss"], sum(terms.values()))
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = {
        key.removeprefix("prototype."): torch.autograd.grad(
            term, parameters, retain_graph=True, materialize_grads=True
        )
        for key, term in terms.items()
    }
    certainty = dict(zip(MODALITIES, features.made["certainty"].mean(dim=0), strict=True))
    fastest = min({*MODALITIES} - {absent}, key=lambda name: terms[f"prototype.{name}"])
    rebalanced_names = set()
    for name, parameter in parameters.items():
        g = {modality: gradients[modality][name] for modality in MODALITIES}
        owner = next((part for part in name.split(".") if part in MODALITIES), None)
        others = [modality for modality in MODALITIES if modality != owner]
        if owner is None:
            expected = sum(g.values())
        elif owner == fastest:
            total = sum(g[other] for other in others)
            expected = certainty[owner] * project_naively(total, g[owner]) + total
        else:
            expected = g[owner] + sum(
                certainty[k] * project_naively(g[owner], g[k]) for k in others
            )
        tolerance = 1e-4 * float(parameter.grad.abs().max()) + 1e-8
        expected_total = gradients["classification"][name] + expected
        assert_close(parameter.grad, expected_total, atol=tolerance, rtol=0, msg=name)
        if name.startswith("adapters.") and not absent:
            assert (parameter.grad != gradients["classification"][name]).any(), name
        if (
            parameter.grad - sum(by_name[name] for by_name in gradients.values())
        ).abs().max() > 10 * tolerance:
            rebalanced_names.add(name)
    for site in range(2):
        prefix = f"adapters.uncertainty.sites.{site}.streams.{fastest}."
        assert any(name.startswith(prefix) for name in rebalanced_names)


def test_prototypes_are_class_means_updated_once_per_epoch():
    trainer = build_trainer("mmdg", {"augment.pipelines.main": []})
    model, loss = trainer.model, trainer.model.losses["prototype"]

    @torch.no_grad()
    def compute_means():
        batches = [*trainer.data.every_batch()]
        x = torch.cat([model.eval()(batch).made["modality_features"] for batch in batches])
        model.train()
        is_live, domains = trainer.data.labels == 1, trainer.data.domains
        classes = [is_live, *(~is_live & (domains == domain) for domain in range(3))]
        return torch.stack([x[rows].mean(dim=0) for rows in classes], dim=1)

    expected = compute_means()
    for step_index in range(4):  # an epoch has two steps
        if step_index == 2:
            expected = 0.2 * expected + 0.8 * compute_means()
        trainer.step.run(trainer, trainer.load_batch(step_index))
        assert_close(loss.prototypes, expected, atol=1e-5, rtol=1e-5)
        assert model.training


@pytest.mark.parametrize(
    "overrides",
    [
        {"train_cfg.step.type": "PrototypeStep"},
        {"model.adapters.uncertainty": None},
        {"model.modalities": ["rgb", "ir"], "train_cfg.accumulate": 2},
    ],
)
def test_mmdg_ablation_trains_embeddings(overrides):
    trainer = build_trainer("mmdg", overrides)
    assert trainer.step.run(trainer, trainer.load_batch(0))["prototype.ir"] > 0
    assert all(embedding.any() for embedding in trainer.model.backbone.embeddings.values())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train_cfg.step.type": "GradientStep"}, "needs train_cfg.step.type=PrototypeStep"),
        ({"model.losses.prototype": None}, "needs model.losses.prototype.type=PrototypeLoss"),
    ],
)
def test_prototype_loss_and_step_require_each_other(overrides, message):
    with pytest.raises(UserError, match=message):
        build_runner("mmdg", overrides)
