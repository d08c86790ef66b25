"""The installed wheel, its optional dependencies, and offline errors for missing models."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import REPOSITORY
from support.requirements import read_requirements, resolve_dependencies
from support.training import FROZEN_CCPE_CONFIG, TINY, TINY_MODEL, format_cfg_options


def list_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory) for path in files if "__pycache__" not in path.parts}


def install_wheel():
    """Installs a copy of the source into ./site, and asserts that no file is missing."""
    ignored = shutil.ignore_patterns("build", "*.egg-info")
    for name in ("fastk", "configs"):
        shutil.copytree(REPOSITORY / name, f"source/{name}", ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index"]
    subprocess.run([*pip, "--no-build-isolation", "-t", "site", "./source"], check=True)
    configs = {"configs" / path for path in list_files(REPOSITORY / "configs")}
    assert list_files(Path("site/fastk")) == list_files(REPOSITORY / "fastk") | configs


def test_wheel_trains_shipped_config():
    install_wheel()
    code = (
        "import sys, support.training, fastk.cli, fastk.config.loading as config\n"
        "print(fastk.__file__, config.SHIPPED_CONFIG_DIRECTORY)\n"
        "sys.exit(fastk.cli.main(sys.argv[1:]))"
    )
    paths = os.pathsep.join(map(str, [Path("site").absolute(), REPOSITORY / "tests"]))
    command = [sys.executable, "-c", code, "train", FROZEN_CCPE_CONFIG, "--work-dir", "run"]
    command += format_cfg_options(TINY)
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}, text=True)
    assert output.splitlines()[0].count(str(Path("site").absolute())) == 2
    assert Path("run/report.html").is_file()


def test_missing_extra_error_has_install_command(fastk, monkeypatch):
    monkeypatch.setitem(sys.modules, "mmpretrain.models", None)
    result = fastk("analyze", "backbones/mmpretrain_resnet18")
    assert result.code == 2
    assert re.search(r'pip install .*"\S+\[mmpretrain]', result.err)


@pytest.mark.parametrize(
    ("config", "options", "name", "setting"),
    [
        ("clip_v", {}, "ViT-B-16-quickgelu", "`pretrained` may"),
        ("vit", {}, "google/vit-base-patch16-224", "`pretrained` may"),
        ("ssdg", {}, "resnet18", "`pretrained` may"),
        ("ccpe", TINY_MODEL, "SmolVLM-256M-Instruct", "on disk"),
        ("ccpe", TINY | {"protocol.crop.detector.type": "YuNet"}, "yunet_2023mar", "FASTK_YUNET"),
    ],
)
def test_offline_error_names_model_and_setting(
    fastk, captures, monkeypatch, config, options, name, setting
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("empty").absolute()))
    monkeypatch.delenv("FASTK_YUNET", raising=False)
    result = fastk(
        "train", f"{config}/demo", "--data", captures, *format_cfg_options(options | {"seed": 0})
    )
    assert result.code == 2
    assert name in result.err
    assert setting in result.err


def test_only_headless_opencv_is_required():
    names = resolve_dependencies(read_requirements("."))
    assert {name for name in names if "opencv" in name} == {"opencv-python-headless"}
