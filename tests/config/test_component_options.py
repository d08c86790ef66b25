"""Plugin components' defaults and names, and misplaced config keys."""

from pathlib import Path

import pytest
from torch import nn

from fastk import Predictor
from fastk.config.loading import load_config
from fastk.errors import UserError
from fastk.registry import FUSION_HEADS, LOSSES
from support.scenes import VIT_CONFIG, read_written_scores, train_run
from support.training import build_tiny_runner


@FUSION_HEADS.register_module("ArcFace")
class TimmStyleHead(nn.Module):
    reads = ("image",)

    def __init__(self, width: int = 512, act_layer=nn.GELU, sizes=(4,), scale: float = 30):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, *sizes), act_layer(), nn.Linear(*sizes, 2))

    def forward(self, features):
        return self.layers(features.image)


@LOSSES.register_module("ArcFace")
class PluginLoss(nn.Module):
    reads = ("logits",)

    def __init__(self, scale: float = 2):
        super().__init__()
        self.scale = scale

    def forward(self, features, batch):
        return nn.functional.cross_entropy(self.scale * features.logits, batch.labels)


def test_run_loads_with_class_as_default_option(captures):
    expected = read_written_scores(train_run(captures, "run", {"model.head": dict(type="ArcFace")}))
    actual = {prediction.path: prediction.score for prediction in Predictor("run")(captures / "c")}
    assert actual == pytest.approx(expected, abs=1e-4)


def test_unserializable_option_is_rejected_before_training(captures):
    with pytest.raises(UserError, match=r"model\.head\.act_layer"):
        build_tiny_runner(
            captures, "run", {"model.head": dict(type="ArcFace", act_layer=nn.ReLU)}, VIT_CONFIG
        )


def test_same_name_in_two_registries_keeps_separate_defaults(captures):
    overrides = {key: dict(type="ArcFace") for key in ("model.head", "model.losses.arc")}
    assert build_tiny_runner(captures, "run", overrides, VIT_CONFIG).model.losses["arc"].scale == 2


@pytest.mark.parametrize(
    ("key", "correct_key"),
    [
        ("clip_grad", "train_cfg.clip_grad"),
        ("paramwise_cfg", "train_cfg.paramwise_cfg"),
        ("optim_wrapper", "train_cfg.optimizer"),
        ("init_from", "load_from"),
    ],
)
def test_misplaced_key_error_names_correct_key(key, correct_key):
    Path("mine.py").write_text(f"_base_ = 'fastk::ccpe/demo.py'\n{key} = dict(a=1)\n")
    with pytest.raises(UserError, match=f"Use {correct_key}"):
        load_config("mine.py")


def test_config_with_byte_order_mark_loads():
    Path("mine.py").write_text("_base_ = 'fastk::ccpe/demo.py'\nseed = 7\n", encoding="utf-8-sig")
    assert load_config("mine.py").seed == 7


def test_file_path_overrides_boolean_pretrained():
    config = load_config("ssdg/demo", {"model.backbone.pretrained": "resnet.safetensors"})
    assert config.model.backbone.pretrained == "resnet.safetensors"


def test_reregistering_class_is_allowed_but_name_conflict_is_not():
    for _ in range(2):

        @LOSSES.register_module()
        class RedefinedLoss(PluginLoss):
            pass

    assert LOSSES.get("RedefinedLoss") is RedefinedLoss
    with pytest.raises(KeyError, match="already registered"):
        LOSSES.register_module("RedefinedLoss")(PluginLoss)


@pytest.mark.parametrize("plugin_first", [False, True])
def test_plugin_replaces_builtin_of_same_name(monkeypatch, plugin_first):
    shipped = LOSSES.get("SupConLoss")
    first, second = (PluginLoss, shipped) if plugin_first else (shipped, PluginLoss)
    monkeypatch.setitem(LOSSES.module_dict, "SupConLoss", first)
    with pytest.warns(UserWarning, match="plugin's loss SupConLoss replaces"):
        LOSSES.register_module("SupConLoss")(second)
    assert LOSSES.get("SupConLoss") is PluginLoss


def test_changing_optimizer_type_drops_unsupported_options():
    changes = {"train_cfg.optimizer.type": "AdamW", "train_cfg.scheduler.type": "CosineAnnealingLR"}
    train_cfg = load_config("ssdg/demo", changes).train_cfg
    assert train_cfg.optimizer == dict(type="AdamW", lr=1e-3, weight_decay=5e-4)
    assert train_cfg.scheduler == dict(type="CosineAnnealingLR")
