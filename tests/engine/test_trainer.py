"""The trainer's capture preconditions, gradient accumulation and compilation, on a CPU."""

import logging

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fastk.batching.feature_cache import FeatureCache
from fastk.common import device
from fastk.engine.steps import compilation
from fastk.engine.steps.compilation import compile_blocks, restore_blocks
from fastk.structures import Batch
from support.capture_obstacles import find_capture_obstacles
from support.training import (
    CCPE_CONFIG,
    COMPONENT_CONFIGS,
    FROZEN_CCPE_CONFIG,
    build_loader,
    build_tiny_batch,
    build_tiny_model,
    build_tiny_runner,
    build_trainer,
)

VITAF = "vitaf/ocim_leave_o"
LOGGER = logging.getLogger("test")


@pytest.mark.parametrize("config", COMPONENT_CONFIGS)
def test_step_has_no_capture_obstacles(captures, config):
    assert find_capture_obstacles(build_trainer(captures, "run", config)) == []


@pytest.mark.parametrize("operation", [lambda x: x[x > 0], torch.unique, lambda x: x.sum().item()])
def test_capture_obstacle_is_detected(captures, operation):
    trainer = build_trainer(captures, "run", CCPE_CONFIG)

    def run_operation(module, inputs, output):
        operation(output)

    trainer.model.head.register_forward_hook(run_operation)
    assert len(find_capture_obstacles(trainer)) == 1


@pytest.mark.parametrize("config", [CCPE_CONFIG, VITAF, "ssdg/ocim_leave_o"])
def test_traced_step_follows_later_batches_and_seeds(captures, config):
    trainer = build_trainer(captures, "run", config)
    traced_losses = make_fx(lambda fields: trainer.losses(Batch(**fields)))(
        vars(trainer.load_batch(0))
    )
    loss_values = set()
    for step_index, seed in [(3, 0), (4, 0), (4, 1)]:
        batch = trainer.load_batch(step_index)
        torch.manual_seed(seed)
        replayed = traced_losses(vars(batch))
        torch.manual_seed(seed)
        assert_close(replayed, trainer.losses(batch))
        assert_close(2 * replayed["loss"], sum(replayed.values()))
        loss_values.add(replayed["loss"].item())
    assert len(loss_values) == 3


def test_accumulated_gradient_matches_large_batch(captures):
    gradients = []
    for batch_size, micro_batch_count in (12, 1), (4, 3):
        overrides = {"train_cfg.batch_size": batch_size, "train_cfg.accumulate": micro_batch_count}
        overrides["augment.pipelines.main"] = []
        trainer = build_trainer(captures, f"{batch_size}", "clip_v/ocim_leave_o", overrides)
        losses = trainer.backward(trainer.load_batch(5))
        gradients.append((losses, [parameter.grad for parameter in trainer.model.parameters()]))
    assert_close(*gradients)


@pytest.mark.parametrize("config", [CCPE_CONFIG, FROZEN_CCPE_CONFIG, "flip_mcl/demo"])
def test_streamed_data_matches_resident_data(captures, monkeypatch, config):
    resident = build_tiny_runner(captures, "resident", config=config)
    resident.train()
    monkeypatch.setattr(device, "HOST_MEMORY_BUDGET_BYTES", 0)
    streamed = build_tiny_runner(captures, "streamed", config=config)
    streamed.train()
    assert (
        build_loader(streamed.data["train"], FeatureCache(streamed.model)).images.device_rows
        is None
    )
    assert streamed.folder.weights.read_bytes() == resident.folder.weights.read_bytes()
    assert streamed.folder.read_results() == resident.folder.read_results()


@pytest.fixture
def compiler(monkeypatch):
    """Counts compilations. It traces as Inductor does, but generates no kernels."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    original_compile = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **_: original_compile(function, backend=counter, dynamic=False),
    )
    return counter


def compute_losses_and_gradients(model, batch):
    torch.manual_seed(0)
    losses = model.loss(model(batch), batch)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return losses, torch.autograd.grad(sum(losses.values()), parameters)


@pytest.mark.parametrize(("config", "trainable_pattern"), [(VITAF, "adapters"), ("coop/demo", "*")])
def test_compiled_block_is_shared_across_layers(compiler, config, trainable_pattern):
    model = build_tiny_model(config=config)
    model.set_trainable([trainable_pattern])
    batch = build_tiny_batch(model)
    expected = compute_losses_and_gradients(model, batch)
    compile_blocks(model, LOGGER)
    assert_close(compute_losses_and_gradients(model, batch), expected, atol=1e-4, rtol=1e-4)
    # ViTAF's first block needs no gradient for its input; CoOp has two encoders.
    assert compiler.frame_count == 2
    restore_blocks(model)
    model.backbone(torch.rand(3, 3, 32, 32))
    assert compiler.frame_count == 2


def test_compilation_keeps_hook_on_single_block(compiler):
    model = build_tiny_model(config="clip_v/ocim_leave_o")
    model.backbone.blocks[1].ls_1.register_forward_hook(lambda _, __, x: 3 * x)
    batch = build_tiny_batch(model)
    expected = model(batch).logits
    compile_blocks(model, LOGGER)
    assert_close(model(batch).logits, expected)


def test_compilation_falls_back_to_eager_without_compiler(monkeypatch, caplog):
    torch._dynamo.reset()
    inductor_options = {"cpp.cxx": (None, "no-such-compiler"), "fx_graph_cache": False}
    monkeypatch.setattr(compilation, "INDUCTOR_OPTIONS", inductor_options)
    model = build_tiny_model(config="clip_v/ocim_leave_o")
    batch = build_tiny_batch(model)
    expected = model(batch).logits
    compile_blocks(model, LOGGER)
    assert_close(model(batch).logits, expected)
    assert caplog.text.count("cannot be compiled") == 1
