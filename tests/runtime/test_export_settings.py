"""An export's settings and device either take effect or are refused with a message."""

import json
import shutil
from copy import deepcopy
from functools import cache, reduce
from operator import getitem
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import fastk as package
from fastk.errors import UserError
from fastk.runtime import export
from support.paths import TESTS_DIRECTORY
from support.scenes import draw_scene
from support.training import get_tiny_backbone_overrides

CONFIG, CUDA = "pretrained/tiny", "CUDAExecutionProvider"
STORED_EXPORT = TESTS_DIRECTORY / "stored/format_2/export"
DELETED = object()
FRAMES = [draw_scene((True, 40, 25, 40)), draw_scene((True, 2, 2, 92))]  # the second is too_close


@pytest.fixture(scope="module")
def branched_export(tmp_path_factory):
    overrides = get_tiny_backbone_overrides(CONFIG) | {"protocol.crop.detector.type": "Patches"}
    return package.load(CONFIG, overrides).export(tmp_path_factory.mktemp("branched")).path


def list_key_paths(node, prefix=()):
    children = node.items() if isinstance(node, dict) else ()
    for key, child in enumerate(node) if isinstance(node, list) else children:
        yield (*prefix, key)
        yield from list_key_paths(child, (*prefix, key))


def write_settings(settings, key_path, value):
    parent = reduce(getitem, key_path[:-1], changed := deepcopy(settings))
    if value is DELETED:
        del parent[key_path[-1]]
    else:
        parent[key_path[-1]] = value
    Path("export/export.json").write_text(json.dumps(changed))


def predict_frames():
    return [prediction.to_dict() for prediction in package.Predictor("export")(FRAMES, "rgb")]


@pytest.mark.parametrize(
    "value", [DELETED, "text", [[]], np.nan], ids=["deleted", "text", "list", "nan"]
)
def test_damaged_key_is_refused_or_changes_no_prediction(branched_export, monkeypatch, value):
    monkeypatch.setattr(export, "open_session", cache(export.open_session))  # graphs are unchanged
    settings = json.loads(
        Path(shutil.copytree(branched_export, "export"), "export.json").read_text()
    )
    expected, failures = predict_frames(), {}
    for key_path in list_key_paths(settings):
        if key_path[0] in ("agreement", "required_keys") and len(key_path) > 1:
            continue
        write_settings(settings, key_path, value)
        try:
            if predict_frames() != expected:
                failures[key_path] = "the predictions changed"
        except UserError:
            pass
        except Exception as error:
            failures[key_path] = repr(error)
    assert not failures


@pytest.mark.parametrize(
    ("key_path", "value", "cause"),
    [
        (["boxes"], DELETED, "'boxes' is missing"),
        (["boxes", "near"], DELETED, "'size', 'boxes' and 'measurements' give the crop sizes"),
        (["size"], 33, "'size', 'boxes' and 'measurements' give the crop sizes"),
        (["measurements", "spectrum", 0], "fft", "'measurements.spectrum' is ['fft', 64]"),
        (["threshold"], -np.inf, "'threshold' has the invalid value -inf"),
        (["config", "limits", "too_close"], DELETED, "'config.limits.too_close' is missing"),
    ],
)
def test_damaged_key_is_named(fastk, captures, branched_export, key_path, value, cause):
    settings = json.loads(
        Path(shutil.copytree(branched_export, "export"), "export.json").read_text()
    )
    write_settings(settings, key_path, value)
    result = fastk("predict", "export", captures / "c")
    assert (result.code, f"export.json is damaged: its {cause}" in result.err) == (2, True)


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "mps", 0])
def test_unavailable_device_is_refused(monkeypatch, device):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(UserError, match=f"device='{device}'"):
        package.Predictor(STORED_EXPORT, overrides={"device": device})


@pytest.mark.parametrize("initialises", [True, False])
def test_cuda_provider_is_requested_and_must_initialise(monkeypatch, initialises):
    requested = []

    class MockSession(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers):
            super().__init__(graph, options, ["CPUExecutionProvider"])
            requested.extend(providers)

        def get_providers(self):
            return [CUDA] * initialises + ["CPUExecutionProvider"]

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(onnxruntime, "InferenceSession", MockSession)
    if initialises:
        package.Predictor(STORED_EXPORT, overrides={"device": "cuda:1"})
    else:
        with pytest.raises(UserError, match="failed to initialise"):
            package.Predictor(STORED_EXPORT, overrides={"device": "cuda:1"})
    assert requested[0] == (CUDA, {"device_id": 1, "use_tf32": 0})
