"""Extension points: optimizers, stages, samplers, hooks, losses, adapters and augmentations."""

import json
import math
import signal
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, OPTIMIZERS, RUNNERS
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import fastk as package
from fastk.config.loading import SHIPPED_CONFIG_DIRECTORY, list_shipped_configs
from fastk.data.augment import Erasing, Rotation
from fastk.data.samplers import ShuffledSampler
from fastk.errors import UserError
from fastk.models.backbones import TimmModel
from fastk.registry import ADAPTERS, LOSSES
from support.scenes import LONGER_TRAINING, VIT_CONFIG, read_written_scores, train_run
from support.training import (
    build_tiny_batch,
    build_tiny_model,
    build_tiny_runner,
    format_cfg_options,
    get_tiny_overrides,
)

CLIP_V, RESNET = "clip_v/ocim_leave_o", "ssdg/ocim_leave_o"
EMA = {"custom_hooks": [dict(type="EMAHook", momentum=0.3)]}


class Recorder(Hook):
    def __init__(self):
        self.batches = []
        self.weights = []
        self.rates = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.rates.append(runner.optim_wrapper.get_lr()["lr"])

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.batches.append(data_batch)
        self.weights.append(deepcopy(runner.model.state_dict()))


def train_and_record(runner):
    recorder = Recorder()
    runner.register_hook(recorder)
    runner.train()
    return recorder


def test_fine_tuning_config_matches_reference_loop(captures):
    options = {"train_cfg.warmup": 3, "train_cfg.stages.main.steps": 9}
    options |= {"train_cfg.clip_grad.max_norm": 0.1, "train_cfg.optimizer.lr": 1e-2}
    runner = build_tiny_runner(captures, "run", options, "clip_v/fine_tune")
    model = deepcopy(runner.model).train()
    recorder = train_and_record(runner)

    parameters = dict(model.named_parameters())
    groups = [
        dict(params=[p for n, p in parameters.items() if n.startswith("backbone")], lr=1e-4),
        dict(params=[parameters[f"head.{n}"] for n in ("classifier.weight", "norm.weight")]),
        dict(
            params=[parameters["head.classifier.bias"], parameters["head.norm.bias"]],
            weight_decay=0,
        ),
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, weight_decay=0.05, fused=True)
    factors = [1 / 3, 2 / 3, 1, *((1 + math.cos(math.pi * n / 6)) / 2 for n in range(7))]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    assert len(recorder.batches) == 9
    for batch, weights in zip(recorder.batches, recorder.weights, strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(batch.images[0]), batch.labels).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        scheduler.step()
        assert_close(model.state_dict(), weights, atol=1e-6, rtol=0)
    assert len(recorder.rates[0]) == 3  # equal groups are merged
    assert "lr 0.0001, weight decay 0.05" in runner.folder.log.read_text()
    assert "paramwise_options" not in runner.folder.log.read_text()


@OPTIMIZERS.register_module()
class SignDescent(torch.optim.SGD):
    def __init__(self, weights, **options):
        super().__init__(weights, **options)

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None if parameter.grad is None else parameter.grad.sign()
        super().step()


def test_stage_overrides_optimizer_batch_size_and_length(captures):
    options = {"train_cfg.stages.head.optimizer": dict(type="SignDescent", lr=0.5)}
    options |= {"train_cfg.stages.main.optimizer.lr": 0.25, "train_cfg.stages.main.batch_size": 6}
    options |= {"train_cfg.stages.main.epochs": 2, "train_cfg.sampler.type": "ShuffledSampler"}
    recorder = train_and_record(build_tiny_runner(captures, "run", options, VIT_CONFIG))
    assert recorder.rates == [[0.5]] * 2 + [[0.25]] * 8  # 2 epochs of 24 crops, in batches of 6
    assert [len(batch.labels) for batch in recorder.batches] == [8] * 2 + [6] * 8
    first, second = recorder.weights[:2]
    deltas = torch.cat([(second[name] - first[name]).flatten() for name in first if "head" in name])
    assert set(deltas.abs().round(decimals=4).tolist()) <= {0, 0.5}


def test_shuffled_sampler_yields_each_crop_once_per_epoch():
    rows = ShuffledSampler().sample(np.zeros(10), np.zeros(10), 4, range(7, 12), seed=0)
    first, second = rows.reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == [*range(10)]
    assert first != second


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train_cfg.paramwise_cfg.custom_keys.bakbone.lr_mult": 0.1}, "Did you mean 'backbone'"),
        ({"train_cfg.paramwise_cfg.norm_decay": 0}, "Did you mean 'norm_decay_mult'"),
        ({"train_cfg.clip_grad.maxnorm": 1}, "Did you mean 'max_norm'"),
        ({"train_cfg.stages.main.warmpu": 1}, "Did you mean 'warmup'"),
        ({"train_cfg.step.type": "GradientSetp"}, "Did you mean 'GradientStep'"),
        ({"load_from": "nowhere"}, "not a run (folder|directory)"),
    ],
)
def test_invalid_key_is_rejected(captures, overrides, message):
    with pytest.raises(UserError, match=message):
        build_tiny_runner(captures, "run", overrides, CLIP_V)


def test_load_from_inherits_weights_and_training_files(captures):
    first = train_run(captures, "first", LONGER_TRAINING, CLIP_V)
    options = {"load_from": "first", "seed": 1, "model.adapters.lora": dict(type="LoRA")}
    runner = build_tiny_runner(captures, "second", options, CLIP_V)
    reported = runner.test()
    assert reported["threshold"] == pytest.approx(package.load(first).threshold, abs=1e-4)
    assert reported["hter"] == 0
    assert reported["selection"] == "source_selected"
    assert runner.val()["auc"] == 1

    assert "optimistic" not in str(runner.notes)  # it validates on the same held-out subjects
    with pytest.raises(UserError, match="other than copies of source files"):
        build_tiny_runner(captures, "leak", options | {"protocol.target": "a"}, CLIP_V)
    train_run(captures / "c", "third", options | {"protocol.target": None}, CLIP_V)
    assert len(json.loads(Path("third/trained_on.json").read_text())["sha256"]) == 48


def test_mmengine_registry_builds_runner(captures):
    assert all(
        "runner_type" in Config.fromfile(SHIPPED_CONFIG_DIRECTORY / f"{n}.py")
        for n in list_shipped_configs()[::9]
    )
    config = Config.fromfile(SHIPPED_CONFIG_DIRECTORY / "clip_v/demo.py")
    config.merge_from_dict(get_tiny_overrides("clip_v/demo") | {"work_dir": "run", "my_setting": 3})
    runner = RUNNERS.build(config)
    runner.train()
    (reported,) = runner.folder.read_results()["targets"].values()
    assert runner.test()["hter"] == reported["source_selected"]["hter"]
    assert "names in the config: my_setting" in runner.folder.log.read_text()
    assert Config.fromfile("run/vis_data/config.py").model.head.type == "LinearHead"
    config.clip_grad = dict(max_norm=1)
    with pytest.raises(UserError, match=r"Use train_cfg\.clip_grad"):
        RUNNERS.build(config)


def test_ema_weights_are_validated_and_saved(captures):
    recorder = train_and_record(
        build_tiny_runner(captures, "run", EMA | {"train_cfg.val_interval": 6}, CLIP_V)
    )
    average = recorder.weights[0]["head.classifier.weight"]
    for weights in recorder.weights[1:]:
        average = 0.7 * average + 0.3 * weights["head.classifier.weight"]
    assert_close(load_file("run/model.safetensors")["head.classifier.weight"], average)


@pytest.mark.parametrize("step", ["RidgeStep", "GradientStep"])
def test_hooks_apply_to_cross_validation_folds(captures, step):
    options = {"train_cfg.step.type": step, "train_cfg.optimizer.lr": 0.1, "augment.fixed_views": 1}
    options |= {"custom_hooks": [dict(type="EMAHook", momentum=0.01)]}
    options |= {"train_cfg.stages.main.steps": 10, "train_cfg.val_interval": 10}
    train_run(captures, "all", options | {"protocol.target": None}, "recommended/default")
    train_run(captures, "c", options | {"protocol.validation": None}, "recommended/default")
    expected = read_written_scores("c")
    fold_scores = read_written_scores("all", "validation")
    assert {path: fold_scores[path] for path in expected} == pytest.approx(expected, rel=0.05)


@HOOKS.register_module()
class CountingSignalHook(Hook):
    """Raises SIGTERM in call number `signal_call`, counted over steps and validations."""

    priority = "LOWEST"
    call_count = 0
    signal_call = None

    def _count_call(self, *_, **__):
        CountingSignalHook.call_count += 1
        if CountingSignalHook.call_count == CountingSignalHook.signal_call:
            signal.raise_signal(signal.SIGTERM)

    after_train_iter = before_val_epoch = _count_call


@pytest.mark.parametrize(
    ("fold_count", "signal_call"), [(None, 3), (None, 5), (None, 8), (2, 4), (2, 17), (2, 30)]
)
def test_hooks_and_folds_resume_exactly(captures, monkeypatch, fold_count, signal_call):
    early_stopping = dict(type="EarlyStoppingHook", monitor="loss", min_delta=1e9, patience=3)
    options = {
        "custom_hooks": [*EMA["custom_hooks"], early_stopping, dict(type="CountingSignalHook")]
    }
    options |= {
        "cross_validation": fold_count,
        "train_cfg.warmup": 4,
        "train_cfg.stages.main.steps": 7,
    }
    options |= {"train_cfg.scheduler.type": "CosineAnnealingLR", "train_cfg.stages.head.steps": 2}
    monkeypatch.setattr(CountingSignalHook, "call_count", 0)
    expected = package.load(train_run(captures, "reference", options))
    calls_per_run = CountingSignalHook.call_count
    monkeypatch.setattr(CountingSignalHook, "signal_call", calls_per_run + signal_call)
    with pytest.raises(KeyboardInterrupt):
        train_run(captures, "resumed", options)
    resumed = package.load(train_run(captures, "resumed", options | {"resume": True}))
    assert resumed.results == expected.results
    assert CountingSignalHook.call_count <= 2 * calls_per_run + 1  # no step was repeated


@LOSSES.register_module()
class MultiInputLoss(nn.Module):
    reads = ("view_logits", "blocks.1", "blocks.-1")
    views = 2

    def __init__(self, num_domains):
        super().__init__()
        self.per_domain = nn.Parameter(torch.zeros(num_domains))

    def forward(self, features, batch):
        return features.view_logits.var(dim=0).mean() + self.per_domain[batch.domains].mean()


def test_loss_reads_view_logits_and_block_outputs():
    model = build_tiny_model(
        {"model.losses.all": dict(type="MultiInputLoss")}, config=VIT_CONFIG
    ).eval()
    batch = build_tiny_batch(model, views=2)
    features = model(batch)
    assert_close(features.view_logits, torch.stack([model(view) for view in batch.images]))
    x = model.backbone.stem((batch.images[0] - model.backbone.mean) / model.backbone.std)
    assert_close(features.blocks[1], model.backbone.blocks[1](model.backbone.blocks[0](x)))
    assert features.blocks[-1].shape[1:] == x.shape[1:] == model.backbone.block_shape(-1)


def test_domain_count_is_stored_with_run(captures):
    options = {"model.losses.all": dict(type="MultiInputLoss"), "augment.fixed_views": 1}
    options |= {"augment.pipelines": dict(a=[], b=[])}
    options |= {"train_cfg.stages.main.trainable": ["head", "losses"]}
    model = package.load(train_run(captures, "run", options)).model
    assert (model.losses["all"].per_domain < 0).tolist() == [True, True]


def test_single_block_timm_model_returns_feature_maps():
    backbone = TimmModel("mobilenetv3_small_050", None, 64).eval()
    images = torch.rand(2, 3, 64, 64)
    pooled, maps = backbone.forward_intermediates(images, 0, [-1])
    assert_close(pooled, backbone(images))
    assert_close(maps[-1], backbone.blocks[0].forward_features(backbone(images, stop=1)))


@ADAPTERS.register_module()
class BypassAdapter(nn.Module):
    reads_input = True
    block_indices = (0,)

    def __init__(self, backbone, branch=None):
        super().__init__()
        backbone.attach(self, 0, branch)

    def forward(self, output, site_input):
        return site_input


def test_adapter_receives_site_input():
    images = torch.rand(2, 3, 32, 32)
    backbone = build_tiny_model(
        {"model.adapters.a": dict(type="BypassAdapter")}, config=VIT_CONFIG
    ).backbone
    assert_close(backbone(images, stop=2), backbone(images, stop=1))
    model = build_tiny_model(
        {"model.adapters.a": dict(type="BypassAdapter", branch="mlp")}, config=VIT_CONFIG
    )
    tokens = torch.rand(2, 5, 48)
    assert_close(model.backbone.blocks[0].mlp(tokens), tokens)


@pytest.mark.parametrize("config", [CLIP_V, VIT_CONFIG])
def test_lora_matches_merged_weights(captures, config):
    options = {"model.adapters.lora": dict(type="LoRA", rank=2, alpha=4.0), **LONGER_TRAINING}
    options["train_cfg.stages.main.trainable"] = ["adapters", "head"]
    run = package.load(train_run(captures, "run", options, config))
    merged_model = build_tiny_model(config=config)
    merged_model.head.load_state_dict(run.model.head.state_dict())
    for block, layer in zip(
        merged_model.backbone.blocks, run.model.adapters["lora"].layers, strict=True
    ):
        weight = block.attn.in_proj_weight if config == CLIP_V else block.attn.qkv.weight
        weight.data[:48] += 2 * layer.up["q"] @ layer.down["q"]
        weight.data[96:] += 2 * layer.up["v"] @ layer.down["v"]
    assert layer.up["v"].any()
    images = torch.rand(2, 3, 32, 32)
    assert_close(run.model(images), merged_model.eval()(images))
    exported = run.export("export").evaluate(captures / "c").scores
    assert exported == pytest.approx([*read_written_scores("run").values()], abs=1e-3)


def test_rotation_is_about_image_centre(monkeypatch):
    monkeypatch.setattr(torch, "rand", torch.ones)  # the largest angle
    image = torch.randn(1, 3, 8, 8)
    assert_close(Rotation(90).transform_images(image), image.rot90(1, (2, 3)), atol=1e-5, rtol=0)


def test_erasing_fills_one_rectangle_of_given_area():
    for erased in Erasing((0.25, 0.25), probability=1)(torch.ones(8, 3, 200, 200))[:, 0] == 0:
        assert erased.sum() == erased.any(0).sum() * erased.any(1).sum()
        assert erased.float().mean() == pytest.approx(0.25, abs=0.01)


def test_visualize_augment_writes_figures(fastk, captures):
    config = "flip_mcl/demo"
    result = fastk(
        "visualize",
        "augment",
        config,
        "--data",
        captures,
        *format_cfg_options(get_tiny_overrides(config)),
    )
    assert result.code == 0, result.err
    assert [Path(line).stat().st_size > 10_000 for line in result.out.splitlines()] == [True] * 2
