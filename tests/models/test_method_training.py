"""Trains and resumes a tiny version of every method through the runner."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from fastk.batching.feature_cache import FeatureCache
from fastk.config.loading import load_config
from fastk.errors import UserError
from fastk.runs.saved_run import SavedRun
from support.training import METHODS, build_loader, build_tiny_model, build_tiny_runner

ALL_PARAMETERS = ("",)
TRAINED_PREFIXES = {
    "ccpe/ocim_leave_o": ("backbone", "prompts", "head", "losses"),
    "ccpe/caption_only": ("backbone", "head"),
    "ccpe/fusion_transformer": ("backbone", "prompts", "head", "losses"),
    "cdcn/ocim_leave_o": ALL_PARAMETERS,
    "cdcn/plus_plus": ALL_PARAMETERS,
    "deep_pixbis/ocim_leave_o": ALL_PARAMETERS,
    "clip/ocim_leave_o": ALL_PARAMETERS,
    "clip_v/ocim_leave_o": ALL_PARAMETERS,
    "cocoop/ocim_leave_o": ("backbone", "prompts"),
    "cocoop/frozen": ("prompts",),
    "coop/ocim_leave_o": ("backbone", "prompts"),
    "coop/frozen": ("prompts",),
    "flip_it/ocim_leave_o": ALL_PARAMETERS,
    "flip_mcl/ocim_leave_o": ALL_PARAMETERS,
    "flip_v/ocim_leave_o": ALL_PARAMETERS,
    "ssdg/ocim_leave_o": ALL_PARAMETERS,
    "ssdg/dropblock": ALL_PARAMETERS,
    "ssdg/mixstyle": ALL_PARAMETERS,
    "gd_fas/ocim_leave_o": ALL_PARAMETERS,
    "sa_fas/ocim_leave_o": ALL_PARAMETERS,
    "gac_fas/ocim_leave_o": ALL_PARAMETERS,
    "cfpl/ocim_leave_o": ("backbone", "prompts", "head", "losses"),
    "mvp_fas/ocim_leave_o": ("backbone", "prompts", "head", "losses"),
    "ssan/ocim_leave_o": ALL_PARAMETERS,
    "ssan/released": ALL_PARAMETERS,
    "s_adapter/ocim_leave_o": ("adapters", "head"),
    "foundpad/ocim_leave_o": ("adapters", "head"),
    "mixed/clip_v_fas_aug": ALL_PARAMETERS,
    "vit/ocim_leave_o": ALL_PARAMETERS,
    "vit/frozen": ("head",),
    "vit/last_four": (*(f"backbone.blocks.{i}." for i in range(8, 12)), "backbone.pool", "head"),
    "vitaf/ocim_leave_o": ("adapters", "head"),
    "vitaf/single": ("adapters", "head"),
    "vitaf/released": ("adapters", "head"),
    "vitf/ocim_leave_o": ALL_PARAMETERS,
    "mixed/ccpe_adapters": ("adapters", "prompts", "head", "losses"),
    "backbones/open_clip_vit_b32": ("backbone", "prompts"),
    "backbones/timm_dinov2": ("adapters", "head"),
}
# Softmax is constant over a single key, and invariant to a bias that all keys share.
NO_GRADIENT = ("crossattention.attention.query", "crossattention.attention.key", "key.bias")
# After the last attention layer, patch tokens do not affect the class token.
NO_GRADIENT += tuple(f"statistical.sites.5.{name}" for name in ("kernel", "centres", "sharpness"))


def clone_parameters(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def get_step_overrides(config):
    """Returns overrides that enable a method's custom training step from step 0."""
    return {
        "sa_fas": {"train_cfg.step.start": 0},
        "gac_fas": {"train_cfg.stages.main.step.start": 0},
    }.get(config.split("/")[0], {})


def test_every_method_has_trained_prefixes():
    assert {*METHODS} <= TRAINED_PREFIXES.keys()


@pytest.mark.parametrize("config", TRAINED_PREFIXES)
def test_method_trains_expected_parameters_and_reloads(captures, config):
    overrides = {"train_cfg.stages.main.steps": 40, "train_cfg.val_interval": 20}
    if "head" in load_config(config).train_cfg.stages:
        overrides["train_cfg.stages.head.steps"] = 4
    if config.endswith("coop/frozen"):  # the config's SGD needs thousands of steps
        overrides["train_cfg.optimizer"] = dict(type="Adam", lr=1e-3)
        overrides["train_cfg.optimizer.lr"] = 1e-2
    if config.startswith("cdcn"):  # central differences attenuate the classes' colour offset
        overrides["train_cfg.optimizer.lr"] = 1e-2
    runner = build_tiny_runner(captures, "run", overrides | get_step_overrides(config), config)
    before = clone_parameters(runner.model)
    losses = []
    runner.model.losses["classification"].register_forward_hook(
        lambda _, __, loss: losses.append(sum(tree_leaves(loss)).item())
    )
    after = clone_parameters(runner.train())

    results = runner.folder.read_results()
    assert results["targets"]["c"]["source_selected"]["auc"] >= 0.95
    assert np.mean(losses[-10:]) < 0.62  # chance is 0.69
    checked_names = [name for name in before if not any(pattern in name for pattern in NO_GRADIENT)]
    changed = {name for name in checked_names if not torch.equal(before[name], after[name])}
    assert changed == {name for name in checked_names if name.startswith(TRAINED_PREFIXES[config])}

    saved = SavedRun("run", {"device": "cpu"})
    scores = build_loader(runner.data["target"], FeatureCache(saved.model)).compute_scores().numpy()
    assert_close(
        scores,
        np.float32(runner.selection.state["chosen"]["scores"]["target"]),
        atol=1e-4,
        rtol=1e-4,
    )


def test_zero_shot_clip_keeps_weights_and_uses_validation_threshold(captures):
    runner = build_tiny_runner(
        captures, "run", {"train_cfg.stages.main.steps": 0}, "clip/zero_shot"
    )
    before = clone_parameters(runner.model)
    assert_close(clone_parameters(runner.train()), before, atol=0, rtol=0)
    results = runner.folder.read_results()
    assert results["step"] == 0
    assert results["threshold"] == results["validation"]["threshold"] != 0


class SimulatedCrash(Exception):
    pass


@pytest.mark.parametrize("config", METHODS)
def test_resumed_training_matches_uninterrupted(captures, config):
    assert_resume_matches(captures, config, get_step_overrides(config), crash_at=5)


@pytest.mark.parametrize("crash_at", [3, 8])
def test_vitaf_resumes_in_either_stage(captures, crash_at):
    options = {"train_cfg.stages.head.steps": 4, "protocol.shots": 1}
    options["train_cfg.batch_size"] = dict(per_domain=3)
    assert_resume_matches(captures, "vitaf/ocim_leave_o", options, crash_at)
    assert (
        "steps of 18 images" in Path("uninterrupted/train.log").read_text()
    )  # two sources, and the shots


def assert_resume_matches(captures, config, options, crash_at):
    options = options | {"train_cfg.checkpoint_seconds": 0}
    uninterrupted = build_tiny_runner(captures, "uninterrupted", options, config)
    uninterrupted.train()

    def raise_at_step(*_):
        if interrupted.train_loop.iter == crash_at:
            raise SimulatedCrash

    interrupted = build_tiny_runner(captures, "interrupted", options, config)
    interrupted.model.losses["classification"].register_forward_hook(raise_at_step)
    with pytest.raises(SimulatedCrash):
        interrupted.train()
    resumed = build_tiny_runner(captures, "interrupted", options | {"resume": True}, config)
    resumed.train()
    assert "Resuming after step" in resumed.folder.log.read_text()
    assert resumed.folder.weights.read_bytes() == uninterrupted.folder.weights.read_bytes()
    assert (
        resumed.folder.read_results()["history"] == uninterrupted.folder.read_results()["history"]
    )


@pytest.mark.parametrize(
    ("config", "key", "value", "message"),
    [
        ("ssdg", "adapters.more", dict(type="EnsembleAdapter"), "needs a ViT"),
        ("vit", "adapters.more", dict(type="MixStyle"), "needs feature maps"),
        ("vitf", "adapters.fwt.blocks", [7], r"list from 0\.\.2"),
        ("vit", "head", dict(type="SimilarityHead"), "model.prompts is empty"),
        ("vit", "prompts.classes", dict(type="CoOpPrompt"), "TimmModel has none"),
        ("clip", "backbone.projected", False, "in one space"),
        ("clip", "prompts.classes", dict(type="CaptionPrompt"), "is one for each image"),
        ("ccpe", "prompts.inherent", dict(type="CoOpPrompt"), "is one for each class"),
        ("ssdg", "head", dict(type="LinearHead"), "reads 'embedding'"),
        ("coop", "prompts.classes.context", 80, "context=80; expected"),
    ],
)
def test_incompatible_components_raise(config, key, value, message):
    with pytest.raises(UserError, match=message):
        build_tiny_model({f"model.{key}": value}, config=f"{config}/ocim_leave_o")


@pytest.mark.parametrize(
    ("config", "key", "value", "message"),
    [
        ("clip", "losses.more", dict(type="SimCLRLoss"), "needs 3 views"),
        ("ssdg", "losses.adversarial.domains", 1, "There are 2 domains"),
    ],
)
def test_loss_batch_requirements_are_checked_before_training(captures, config, key, value, message):
    with pytest.raises(UserError, match=message):
        build_tiny_runner(captures, "run", {f"model.{key}": value}, f"{config}/ocim_leave_o")


def test_untrained_head_raises_and_untrained_adapter_warns(captures):
    with pytest.raises(UserError, match="head would stay random"):
        build_tiny_runner(captures, "run", {"model.head.type": "LinearHead"}, "coop/ocim_leave_o")
    adapter = {"model.adapters.more": dict(type="EnsembleAdapter")}
    (note,) = build_tiny_runner(captures, "run", adapter, "vit/frozen").notes
    assert "model.adapters.more keeps its first weights" in note
