import gc
import os
import shutil
import subprocess
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import settings
from torch.onnx._internal._lazy_import import onnxscript_apis

from fastk.cli import main
from fastk.models.backbones import minifasnet
from fastk.runtime.common.process import tune_process
from support.paths import TESTS_DIRECTORY
from support.scenes import export_for_scenes
from support.sensors import build_sensor_runner, write_sensor_manifest
from support.sites import write_site
from support.tiny_captioners import write_llava
from support.training import write_captures

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_setup():
    """Shares work that does not depend on the test."""
    tune_process()
    gc.freeze()  # the collector then skips the imported modules
    with pytest.MonkeyPatch.context() as patch:  # torch rebuilds this table for every export
        patch.setattr(onnxscript_apis, "get_torchlib_ops", cache(onnxscript_apis.get_torchlib_ops))
        yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path_factory, monkeypatch):
    """Gives every test a new, empty cache and working directory."""
    monkeypatch.setenv("FASTK_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("PYTHONPATH", str(TESTS_DIRECTORY), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def shallow_minifasnet(monkeypatch):
    """Keeps two bottlenecks of each stage, for an export whose test is not about MiniFASNet."""
    for variant, stages in minifasnet.HIDDEN_WIDTHS.items():
        monkeypatch.setitem(minifasnet.HIDDEN_WIDTHS, variant, [stage[:2] for stage in stages])


@pytest.fixture
def fastk(capsys):
    """Runs a command in this process."""

    def run_command(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run_command


def _require_program(name, package):
    """Returns its path. If it is missing, skips the test, or fails with FASTK_REQUIRE_PROGRAMS."""
    if not (path := shutil.which(name) or shutil.which(name, path="/usr/sbin")):
        stop_test = pytest.fail if os.environ.get("FASTK_REQUIRE_PROGRAMS") else pytest.skip
        stop_test(f"needs {name}, from Debian's package {package}")
    return path


@pytest.fixture(scope="session")
def chromium():
    return _require_program("chromium", "chromium")


@pytest.fixture(scope="session")
def nginx():
    return _require_program("nginx", "nginx")


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The paths of a self-signed certificate for 127.0.0.1, and of its key."""
    directory = tmp_path_factory.mktemp("certificate")
    paths = SimpleNamespace(file=directory / "certificate.pem", key=directory / "key.pem")
    command = [
        _require_program("openssl", "openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
    ]
    command += ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-out", paths.file, "-keyout", paths.key], check=True)
    return paths


@pytest.fixture(scope="session")
def pdflatex():
    return _require_program("pdflatex", "texlive-latex-recommended")


@pytest.fixture(scope="session")
def captures(tmp_path_factory):
    return write_captures(tmp_path_factory.mktemp("captures"))


@pytest.fixture(scope="session")
def scene_export(captures, tmp_path_factory):
    return export_for_scenes(captures, tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="session")
def sensor_manifest(tmp_path_factory):
    return write_sensor_manifest(tmp_path_factory.mktemp("sensors"))


@pytest.fixture(scope="session")
def sensor_run(sensor_manifest, tmp_path_factory):
    """An early-fusion run on colour, depth and infrared, tested with and without depth."""
    directory = tmp_path_factory.mktemp("sensor_run")
    overrides = {
        "protocol.test_modalities": [["rgb", "ir"], ["rgb", "depth", "ir"]],
        "train_cfg.stages.main.steps": 40,
        "train_cfg.val_interval": 20,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTK_CACHE", str(directory / "cache"))
        build_sensor_runner(sensor_manifest, directory / "run", overrides).train()
    return directory / "run"


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("sites") / "door")


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    return write_llava(tmp_path_factory.mktemp("llava"))
