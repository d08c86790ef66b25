"""Training and prediction on CUDA, against the eager step and the CPU."""

import numpy as np
import pytest
import torch

from fastk import Predictor
from fastk.common import device
from fastk.data.captioners import ImageTextCaptioner, llava_decoding
from fastk.engine.steps import Trainer
from support.tiny_captioners import write_llava
from support.training import (
    CCPE_CONFIG,
    COMPONENT_CONFIGS,
    FROZEN_CCPE_CONFIG,
    build_tiny_runner,
    build_trainer,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
VITAF = "vitaf/ocim_leave_o"
CUDA_OVERRIDES = {
    "device": "cuda",
    "train_cfg.stages.main.steps": 12,
    "train_cfg.checkpoint_seconds": 0,
}
STEP_KEY = "train_cfg.stages.main.step"
TRAINING_VARIANTS = {
    "stages": (
        VITAF,
        {"train_cfg.accumulate": 2, "train_cfg.stages.head.steps": 6}
        | {"train_cfg.scheduler": dict(type="StepLR", step_size=4, gamma=0.2)},
    ),
    "fine-tuning": (
        "clip_v/ocim_leave_o",
        {"train_cfg.clip_grad.max_norm": 0.1, "train_cfg.warmup": 4}
        | {"train_cfg.paramwise_cfg": dict(custom_keys=dict(head=dict(lr_mult=3)))}
        | {"custom_hooks": [dict(type="EMAHook", momentum=0.3)]},
    ),
    "cross-validation": (CCPE_CONFIG, {"cross_validation": 2}),
    "cached": (FROZEN_CCPE_CONFIG, {}),
    "aligned": ("sa_fas/ocim_leave_o", {STEP_KEY: dict(type="AlignedHeadsStep", start=0)}),
    "ascent": ("gac_fas/ocim_leave_o", {STEP_KEY: dict(type="DomainAscentStep", start=0)}),
}


def read_losses(runner):
    results = runner.folder.read_results()
    entries = [*results["training"], *(entry["target"] for entry in results["history"])]
    return [entry["loss"] for entry in entries]


@pytest.mark.parametrize("config", COMPONENT_CONFIGS)
def test_captured_step_matches_eager_fp32(captures, monkeypatch, config):
    def train_and_collect_losses(trainer):
        batches = (trainer.load_batch(step_index) for step_index in range(50))
        return torch.stack([trainer.step.run(trainer, batch)["loss"] for batch in batches])

    # FLIP-MCL's BatchNorm over a tiny batch magnifies rounding, unless the steps are small.
    overrides = {"device": "cuda", "train_cfg.optimizer.lr": 1e-6 if "mcl" in config else 1e-4}
    with monkeypatch.context() as patch:
        patch.setattr(device, "uses_bf16", lambda _: False)
        expected = train_and_collect_losses(build_trainer(captures, "eager", config, overrides))
    # Compile one backbone per library, since compilation is slow.
    overrides["train_cfg.compile"] = config in (CCPE_CONFIG, VITAF)
    captured = build_trainer(captures, "captured", config, overrides)
    actual = train_and_collect_losses(captured)
    assert captured._backward.graph is not None
    # The tolerance is below the step-to-step change, so a stale batch or seed fails.
    assert (actual - expected).abs().mean() < 0.4 * expected.diff().abs().mean()


@pytest.mark.parametrize("memory_budget", [2**30, 0])
@pytest.mark.parametrize(("config", "options"), TRAINING_VARIANTS.values(), ids=TRAINING_VARIANTS)
def test_captured_resumed_run_matches_eager(captures, monkeypatch, memory_budget, config, options):
    monkeypatch.setattr(device, "get_memory_budget", lambda _: memory_budget)
    options = CUDA_OVERRIDES | options
    eager = build_tiny_runner(captures, "eager", options | {"train_cfg.capture": False}, config)
    eager.train()

    original_batch = Trainer.load_batch

    def interrupt_at_step_7(trainer, step_index):
        if step_index == 7:
            raise KeyboardInterrupt
        return original_batch(trainer, step_index)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Trainer, "load_batch", interrupt_at_step_7)
        build_tiny_runner(captures, "captured", options, config).train()
    captured = build_tiny_runner(captures, "captured", options | {"resume": True}, config)
    captured.train()
    log = captured.folder.log.read_text()
    assert "Resuming after step 7" in log
    assert "cannot be" not in log
    assert read_losses(captured) == pytest.approx(read_losses(eager), abs=2e-3, rel=2e-3)


@pytest.mark.parametrize(
    "should_synchronize", [lambda: True, torch.cuda.is_current_stream_capturing]
)
def test_capture_falls_back_to_eager_on_host_sync(captures, should_synchronize):
    """A synchronization is detected in the warm-up, or else it aborts the capture."""
    eager = build_tiny_runner(captures, "eager", CUDA_OVERRIDES | {"train_cfg.capture": False})
    eager.train()
    runner = build_tiny_runner(captures, "run", CUDA_OVERRIDES)
    runner.model.head.register_forward_hook(
        lambda _, __, x: x + 0 * x.sum().item() if should_synchronize() else x
    )
    runner.train()
    assert runner.folder.log.read_text().count("cannot be captured") == 1
    assert read_losses(runner) == pytest.approx(read_losses(eager), abs=2e-3)
    later = build_tiny_runner(captures, "later", CUDA_OVERRIDES)
    later.train()
    assert "cannot be" not in later.folder.log.read_text()


@pytest.mark.parametrize("config", [CCPE_CONFIG, VITAF, "ssdg/ocim_leave_o", "recommended/default"])
def test_gpu_and_cpu_predictions_match(captures, config):
    runner = build_tiny_runner(captures, "run", {"device": "cuda"}, config)
    runner.train()
    on_gpu, on_cpu = (
        [
            prediction.score
            for prediction in Predictor("run", overrides={"device": name})(captures / "c")
        ]
        for name in ("cuda", "cpu")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=0.03, rel=0.03)
    assert on_gpu != on_cpu


@pytest.mark.parametrize(("dtype", "min_agreement"), [(torch.float32, 1), (torch.bfloat16, 0.7)])
def test_llava_decoding_matches_transformers_on_cuda(tmp_path, monkeypatch, dtype, min_agreement):
    """In bf16, rounding changes the argmax between nearly equal logits of the random model."""
    images = [*np.random.default_rng(0).integers(0, 255, (50, 32, 32, 3), np.uint8)]
    model_directory = write_llava(tmp_path, num_hidden_layers=2)
    captioner = ImageTextCaptioner(str(model_directory), "Describe", 4, device="cuda")
    captioner.dtype = dtype
    with monkeypatch.context() as patch:
        patch.setattr(captioner, "_generate_with_transformers", pytest.fail)
        actual = captioner.describe(images)
    monkeypatch.setattr(llava_decoding, "is_supported", lambda _: False)
    expected = captioner.describe(images)
    assert len(set(expected)) > 5
    assert np.mean(np.array(actual) == np.array(expected)) >= min_agreement
