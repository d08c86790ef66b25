"""`mypackage::name`, on the command line and in `_base_`."""

import pickle
import sys
from pathlib import Path

import pytest

from fastk import Predictor, load
from fastk.config.loading import load_config
from support.training import format_cfg_options, get_tiny_backbone_overrides, get_tiny_overrides

PACKAGE_FILES = {
    "door_configs/__init__.py": "",
    "door_configs/configs/_base_/seed.py": "_base_ = 'fastk::vit/ocim_leave_o.py'\nseed = 7",
    "door_configs/configs/lobby/vit.py": "_base_ = '../_base_/seed.py'",
    "door_configs/configs/ready.py": "_base_ = 'fastk::pretrained/default'",
    "door_configs/configs/split.py": "_base_ = 'fastk::_base_/protocols/own_data'\n"
    "protocol = dict(validation=0.4)",
    "no_configs/__init__.py": "",
    "single_module.py": "",
    "broken_package/__init__.py": "import absent_dependency",
}


@pytest.fixture(autouse=True)
def packages(tmp_path, monkeypatch):
    for name, text in PACKAGE_FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("door_configs", "door_configs.configs", "no_configs", "single_module"):
        sys.modules.pop(name, None)


def test_package_config_trains_under_its_own_name(fastk, captures):
    options = format_cfg_options(get_tiny_overrides("vit/ocim_leave_o"))
    result = fastk("train", "door_configs::lobby/vit", "--data", captures, *options)
    assert result.code == 0, result.err
    assert load("work_dirs/door_configs/lobby/vit").results["seed"] == 7


@pytest.mark.parametrize("base", ["door_configs::lobby/vit", "door_configs::_base_/seed.py"])
def test_config_inherits_from_a_package(base):
    Path("mine.py").write_text(f"_base_ = {base!r}\ntrain_cfg = dict(batch_size=3)")
    config = load_config("mine.py", protocol="door_configs::split")
    assert (config.seed, config.train_cfg.batch_size, config.protocol.validation) == (7, 3, 0.4)
    assert config.model == load_config("vit/ocim_leave_o").model


def test_fastk_is_a_package_too():
    assert load_config("fastk::ccpe/demo").to_dict() == load_config("ccpe/demo").to_dict()


def test_package_config_that_needs_no_training_is_a_model():
    overrides = get_tiny_backbone_overrides("pretrained/default")
    overrides = overrides | {"protocol.crop.detector": dict(type="WholeImage")}
    predictor = Predictor("door_configs::ready", overrides=overrides)
    assert pickle.loads(pickle.dumps(predictor)).model.name == "door_configs/ready"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("absent_package::vit", "absent_package, which is not installed"),
        ("door-configs::vit", "the name by which Python imports"),
        ("door_configs::lobby/vitt", "Did you mean 'lobby/vit'?"),
        ("no_configs::vit", "has no directory configs/"),
        ("single_module::vit", "has no directory configs/"),
        ("broken_package::vit", "No module named 'absent_dependency'"),
    ],
)
def test_missing_package_config_gets_one_message(fastk, reference, message):
    Path("mine.py").write_text(f"_base_ = {reference!r}")
    for config in (reference, "mine.py"):
        result = fastk("train", config)
        assert (result.code, len(result.err.splitlines())) == (2, 1)
        assert message in result.err
