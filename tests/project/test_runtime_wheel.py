"""The wheel fastk-runtime, installed in a separate virtual environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from fastk import Predictor, load
from support.paths import REPOSITORY
from support.requirements import read_requirements
from support.scenes import draw_scene
from support.serving import start_service
from support.training import write_image, write_video

LIVE_FACE = (True, 10, 20, 60)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runtime_wheel")
    ignored = shutil.ignore_patterns("build", "*.egg-info", "__pycache__")
    # The wheel is built from only the directories that the Dockerfile copies.
    dockerfile = (REPOSITORY / "Dockerfile").read_text("utf-8")
    for name in re.findall(r"^COPY (\S+) /src/\1$", dockerfile, re.MULTILINE):
        shutil.copytree(REPOSITORY / name, directory / name, ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    options = ["--no-deps", "--no-build-isolation", "--wheel-dir", directory]
    subprocess.run([*pip, "wheel", *options, directory / "fastk-runtime"], check=True)
    (wheel,) = directory.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "venv"], check=True)
    python = directory / "venv/bin/python"
    command = [*pip, "--python", python, "install", "--no-compile", "--retries", "1", wheel]
    if subprocess.run(command).returncode:
        stop_test = pytest.fail if os.environ.get("FASTK_REQUIRE_PROGRAMS") else pytest.skip
        stop_test("needs a package index")
    yield SimpleNamespace(wheel=wheel, python=python, script=python.with_name("fastk"))
    shutil.rmtree(directory)


def run_script(environment, *arguments):
    command = [environment.script, *arguments, "--import", "support.patch_detector"]
    return subprocess.run(command, text=True, capture_output=True)


def test_wheel_contains_only_runtime(environment):
    names = zipfile.ZipFile(environment.wheel).namelist()
    packages = {name.split("/")[1] for name in names if name.startswith("fastk/")}
    assert packages == {"__init__.py", "__main__.py", "py.typed", "errors", "runtime"}
    for module_name in ("torch", "mmengine"):
        command = [environment.python, "-c", f"import {module_name}"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert "ModuleNotFoundError" in result.stderr


def test_predictions_match_full_package(environment, scene_export):
    photo = write_image(Path("a.png"), draw_scene(LIVE_FACE))
    result = run_script(environment, "predict", scene_export, photo, "--json", "--bpcer", "0.5")
    actual = json.loads(result.stdout)
    expected = Predictor(scene_export, bpcer=0.5)(photo)
    assert (actual["label"], actual["threshold"]) == (expected.label, expected.threshold)
    assert actual["score"] == pytest.approx(expected.score, abs=1e-4)


def test_calibration_matches_full_package(environment, scene_export, site):
    options = "--data", site, "--apcer", "0.2", "--out", "actual"
    result = run_script(environment, "calibrate", scene_export, *options)
    assert result.returncode == 0, result.stderr
    expected = load(scene_export).calibrate(site, "expected", apcer=0.2)
    assert Predictor("actual").threshold == pytest.approx(expected.threshold, abs=1e-4)


def test_serve_and_watch_run(environment, scene_export):
    clip = write_video(Path("a.avi"), [draw_scene(LIVE_FACE, seed=index) for index in range(40)])
    assert "face 1: live" in run_script(environment, "watch", scene_export, clip).stdout
    with (
        start_service(scene_export, ".", python=environment.python) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        response = client.post("/v1/predict", files={"file": clip.read_bytes()})
        assert response.json()["label"] == "live"
        assert client.get("/page.js").status_code == 200


def test_run_directory_error_suggests_full_package(environment, scene_export):
    photo = write_image(Path("a.png"), draw_scene(LIVE_FACE))
    result = run_script(environment, "predict", scene_export.with_name("run"), photo)
    assert (result.returncode, "install fastk in its place" in result.stderr) == (2, True)


def test_requirements_are_subset_without_upper_bounds():
    requirements = read_requirements("fastk-runtime", "heic")
    assert {*requirements} < {*read_requirements(".")}
    assert {bound.operator for item in requirements for bound in item.specifier} == {">="}
