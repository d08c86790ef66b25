"""Loading configs, and applying overrides to them."""

import sys
from pathlib import Path

import pytest
import torch

from fastk.config.loading import list_shipped_configs, load_config
from fastk.engine.experiment import Experiment
from fastk.errors import UserError
from fastk.registry import LOSSES, find_component
from fastk.runtime.common.construction import get_parameters
from fastk.runtime.overrides import parse_value
from support.backbone_families import write_checkpoint
from support.training import CCPE_CONFIG, TINY_MODEL, build_tiny_batch, get_tiny_backbone_overrides

# The model type of a tiny local checkpoint that replaces each config's published one.
CHECKPOINT_TYPES = {
    "backbones/transformers_dinov2": "dinov2",
    "backbones/transformers_siglip2": "siglip",
}


@pytest.mark.parametrize("name", list_shipped_configs())
def test_shipped_config_builds_and_scores(name):
    overrides = get_tiny_backbone_overrides(name)
    if name in CHECKPOINT_TYPES:
        write_checkpoint(Path("checkpoint"), CHECKPOINT_TYPES[name])
        overrides = overrides | {"model.backbone.name": "checkpoint"}
    experiment = Experiment(load_config(name, overrides).to_dict())
    model = experiment.model.train()
    batch = build_tiny_batch(model, views=len(experiment.views.pipelines))
    features = model(batch)
    assert torch.isfinite(features.scores).tolist() == [True] * 4
    assert all(torch.isfinite(term) for term in model.loss(features, batch).values())
    if captioner := experiment.config["captioner"]:
        factory, _ = find_component(captioner["type"], ["captioner"])
        assert captioner.keys() - {"type"} <= get_parameters(factory).keys()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("None", None),
        ("false", False),
        ("01", "01"),
        ("2024_01", "2024_01"),
        ("org/model-1.5", "org/model-1.5"),
        ("Say, in one sentence, what you see.", "Say, in one sentence, what you see."),
        ("[head, backbone.blocks.11]", ["head", "backbone.blocks.11"]),
        ("head,prompts", ["head", "prompts"]),
        ("(320,640)", [320, 640]),
        ("dict(type='A', inner=[dict(b=1)])", {"type": "A", "inner": [{"b": 1}]}),
        ("print(1)", "print(1)"),
        ("{'type': 'StepLR', 'step_size': 5}", {"type": "StepLR", "step_size": 5}),
    ],
)
def test_parse_override_value(text, value):
    assert parse_value(text) == value


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train_cfg.batchsize", 4, "Did you mean 'batch_size'"),
        ("sed", 1, "Did you mean 'seed'"),
        ("model.prompts.learnable.querys", 4, "Did you mean 'queries'"),
        ("train_cfg.stages.main.steps", "many", "takes a number"),
        ("train_cfg.stages.main.steps", 1.5, "steps must be an integer"),
        ("train_cfg.optimizer.learning_rate", 1, "Adam has no option 'learning_rate'"),
        ("train_cfg.optimizer.type", "Adamw", "Did you mean 'AdamW'"),
        ("train_cfg.optimizer.type", "LBFGS", r"step\(\) needs arguments"),
        ("train_cfg.scheduler", "StepLR", "takes a dict"),
        ("train_cfg.scheduler.type", "StepLR", "needs the option 'step_size'"),
        ("train_cfg.batch_size", dict(per_domian=2), "per_domain must be an integer"),
        ("evaluators", "iso", "takes a dict"),
        ("model.head.type", "CMG", "No fusion head is named 'CMG'"),
        ("augment.pipelines.main.5.probability", 1, "no index of a list of 2"),
    ],
)
def test_invalid_override_is_rejected(key, value, message):
    with pytest.raises(UserError, match=message):
        _ = Experiment(load_config(CCPE_CONFIG, TINY_MODEL | {key: value}).to_dict()).model


def test_changing_type_drops_unsupported_options():
    config = load_config(CCPE_CONFIG, {"captioner.path": "c.csv", "captioner.type": "CaptionFile"})
    assert config.captioner == dict(type="CaptionFile", path="c.csv")


def test_protocol_argument_replaces_whole_protocol():
    assert (
        load_config(CCPE_CONFIG, protocol="synthetic").protocol == load_config("ccpe/demo").protocol
    )


def test_dataset_argument_keeps_user_data_protocol():
    Path("mine.py").write_text(
        "_base_ = ['fastk::_base_/models/ccpe.py', 'fastk::_base_/protocols/own_data.py',\n"
        "          'fastk::_base_/schedules/ccpe.py']\n"
        "protocol = dict(target='door')\n"
    )
    dataset = dict(type="folder", root="captures")
    assert load_config("mine.py", dataset=dataset).protocol.target == "door"
    assert load_config(CCPE_CONFIG, dataset=dataset).protocol.target is None


@pytest.mark.parametrize(
    ("key", "message"), [("shuffle_caption", "Did you mean"), ("lr", "train_cfg.optimizer.lr")]
)
def test_ignored_top_level_key_is_rejected(key, message):
    Path("mine.py").write_text(f"_base_ = 'fastk::ccpe/demo.py'\nmy_width = 3\n{key} = True\n")
    with pytest.raises(UserError, match=message):
        load_config("mine.py")


def test_unknown_config_name_suggests_closest():
    with pytest.raises(UserError, match="Did you mean 'ccpe/demo'"):
        load_config("configs/ccpe/dmeo.py")


def test_downstream_config_inherits_and_registers_component(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    Path("my_loss.py").write_text(
        "from torch import nn\n"
        "from fastk.registry import LOSSES\n"
        "@LOSSES.register_module()\n"
        "class WidthLoss(nn.Module):\n"
        "    reads = ('image',)\n"
        "    def __init__(self, width): super().__init__(); self.width = width\n"
    )
    Path("mine.py").write_text(
        "_base_ = 'fastk::ccpe/ocim_leave_c.py'\n"
        "custom_imports = dict(imports=['my_loss'])\n"
        "model = dict(losses=dict(mine=dict(type='WidthLoss'), knowledge=None))\n"
    )
    experiment = Experiment(load_config("mine.py", TINY_MODEL).to_dict())
    assert experiment.config["protocol"]["target"] == "casia"
    assert list(experiment.model.losses) == ["classification", "mine"]
    assert experiment.model.losses["mine"].width == 24


def test_registry_builds_only_registered_names():
    with pytest.raises(UserError, match="No loss is named"):
        LOSSES.build(dict(type="os.mkdir", path="made"))
    assert not Path("made").exists()
