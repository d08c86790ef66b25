"""The example engine plugin, which replaces the step, head, sampler and augmentation."""

import signal
import sys
from copy import deepcopy

import pytest
import torch
from mmengine.hooks import Hook
from torch.testing import assert_close

import fastk as package
from support.capture_obstacles import find_capture_obstacles
from support.paths import REPOSITORY
from support.scenes import read_written_scores
from support.training import build_tiny_runner, build_trainer

EXAMPLE = REPOSITORY / "examples/engine_plugin"
RESNET = "ssdg/ocim_leave_o"
BASE = {"train_cfg.stages.main.steps": 24, "train_cfg.val_interval": 12}
BASE |= {"train_cfg.optimizer": dict(type="Adam"), "train_cfg.optimizer.lr": 1e-2}
PRINT_AUGMENTATION = {"augment.pipelines.main": [dict(type="FadedPrint", probability=0.5)]}
FROZEN = {"train_cfg.stages.main.trainable": ["backbone.blocks.3", "head", "losses"]}
PLUGINS = {
    "step": {"train_cfg.step": dict(type="SAM")},
    "head": {
        "model.head": dict(type="PixelwiseHead"),
        "model.losses": dict(pixelwise=dict(type="PixelwiseLoss")),
    },
    "sampler": {"train_cfg.sampler": dict(type="ShuffleOnce")},
    "augmentation": PRINT_AUGMENTATION,
    "cached augmentation": PRINT_AUGMENTATION | FROZEN | {"augment.fixed_views": 3},
}


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(EXAMPLE)])
    __import__("fastk_engine_example")


class SigtermHook(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if batch_idx == 14:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("overrides", PLUGINS.values(), ids=PLUGINS)
def test_plugin_trains_resumes_exactly_and_exports(captures, overrides):
    uninterrupted, interrupted = (
        build_tiny_runner(captures, name, BASE | overrides, RESNET)
        for name in ("uninterrupted", "interrupted")
    )
    uninterrupted.train()
    assert uninterrupted.test()["auc"] > 0.85
    interrupted.register_hook(SigtermHook())
    with pytest.raises(KeyboardInterrupt):
        interrupted.train()
    build_tiny_runner(captures, "interrupted", BASE | overrides | {"resume": True}, RESNET).train()
    assert "Resuming after step 15" in interrupted.folder.log.read_text()
    assert interrupted.folder.read_results() == uninterrupted.folder.read_results()
    assert interrupted.folder.weights.read_bytes() == uninterrupted.folder.weights.read_bytes()

    result = package.load("interrupted").export("export").evaluate(captures / "c")
    scores = dict(zip(result.paths, result.scores, strict=True))
    assert scores == pytest.approx(read_written_scores("interrupted"), abs=1e-3)


def test_example_config_trains_and_supports_graph_capture(captures):
    config = str(EXAMPLE / "all_four.py")
    assert find_capture_obstacles(build_trainer(captures, "first", config)) == []
    runner = build_tiny_runner(captures, "run", config=config)
    runner.train()
    logged = runner.folder.read_results()["training"][0]
    assert logged["loss"] == pytest.approx(logged["pixelwise.pixels"] + logged["pixelwise.image"])
    assert "sharpness" in logged


def test_sam_step_uses_gradient_at_perturbed_weights(captures):
    options = (
        PLUGINS["step"]
        | PLUGINS["head"]
        | {"train_cfg.optimizer": dict(type="SGD"), "train_cfg.optimizer.lr": 0.1}
    )
    trainer = build_trainer(captures, "run", RESNET, options)
    batch = trainer.load_batch(0)
    reference_model = deepcopy(trainer.model)
    initial_weights = [parameter.detach().clone() for parameter in reference_model.parameters()]

    def compute_gradients():
        loss = sum(reference_model.loss(reference_model(batch), batch).values())
        return torch.autograd.grad(loss, [*reference_model.parameters()], materialize_grads=True)

    gradients = compute_gradients()
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    for parameter, gradient in zip(reference_model.parameters(), gradients, strict=True):
        parameter.data += 0.05 * gradient / norm
    expected = [
        weight - 0.1 * gradient
        for weight, gradient in zip(initial_weights, compute_gradients(), strict=True)
    ]
    trainer.step.run(trainer, batch)
    assert_close([*trainer.model.parameters()], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["augmentation", "cached augmentation"])
def test_augmentation_relabels_modified_images(captures, name):
    trainer = build_trainer(captures, "run", RESNET, PLUGINS[name])
    batches = [trainer.load_batch(number) for number in range(20)]
    labels = torch.cat([batch.labels for batch in batches])
    attacks = torch.cat([batch.attacks for batch in batches])
    sampled_as_live = torch.arange(len(labels)) % 2 == 1  # the balanced sampler alternates
    assert torch.equal(attacks == 1, sampled_as_live & (labels == 0))
    assert 0 < (attacks == 1).sum() < sampled_as_live.sum()
    if not batches[0].depth:
        images = torch.cat([batch.images[0] for batch in batches])
        assert [len(image.unique()) <= 5 for image in images] == (attacks == 1).tolist()
