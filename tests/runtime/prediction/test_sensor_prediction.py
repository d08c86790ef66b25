"""Predicting with, exporting and serving a model that reads depth and infrared."""

import json
import pickle
import shutil
from base64 import b64encode
from pathlib import Path

import cv2
import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from fastk import LivenessChallenge, Predictor, load
from fastk.errors import UserError
from fastk.runtime.service.access import AccessPolicy
from fastk.runtime.service.app import Service, build_app
from fastk.runtime.service.uploads import ServiceLimits
from support.scenes import parse_predictions, read_written_scores
from support.sensors import write_plane
from support.training import write_video


@pytest.fixture(scope="module")
def sensor_export(sensor_run, tmp_path_factory):
    return load(sensor_run).export(tmp_path_factory.mktemp("sensor_export") / "export").path


@pytest.fixture
def files(sensor_manifest):
    """The paths of one live test capture, by modality."""
    return {name: sensor_manifest.parent / name / "c0_live0.png" for name in ("rgb", "depth", "ir")}


@pytest.fixture
def expected_score(sensor_run, files):
    return pytest.approx(read_written_scores(sensor_run)[str(files["rgb"])], abs=1e-3)


@pytest.mark.parametrize("model", ["sensor_run", "sensor_export"])
def test_command_reproduces_training_scores(model, sensor_run, sensor_manifest, fastk, request):
    expected, root = read_written_scores(sensor_run), sensor_manifest.parent
    arguments = request.getfixturevalue(model), *expected, "--json", "--ir", root / "ir"
    records = parse_predictions(fastk("predict", *arguments, "--depth", root / "depth"))
    assert {r["path"]: r["score"] for r in records} == pytest.approx(expected, abs=1e-3)
    records = parse_predictions(
        fastk("predict", *arguments, "--modalities", "rgb,ir", "--threshold", 0)
    )
    masked = read_written_scores(sensor_run, "target_rgb+ir")
    assert {r["path"]: r["score"] for r in records} == pytest.approx(masked, abs=1e-3)


def test_file_without_matching_plane_is_error(sensor_export, files, fastk):
    Path("depth").mkdir()
    arguments = sensor_export, files["rgb"], "--ir", files["ir"], "--json"
    (record,) = parse_predictions(fastk("predict", *arguments, "--depth", "depth"), code=1)
    assert record["label"] == "error"
    assert "also reads depth" in record["error"]
    assert "gives no depth" in fastk("predict", *arguments).err


@pytest.mark.parametrize(
    "convert",
    [str, Path.read_bytes, Image.open, lambda path: cv2.imread(path, cv2.IMREAD_UNCHANGED) / 1000],
    ids=["path", "bytes", "pil", "float_array"],
)
def test_predictor_accepts_each_plane_type(sensor_export, files, expected_score, convert):
    prediction = Predictor(sensor_export)(
        files["rgb"], depth=convert(files["depth"]), ir=files["ir"]
    )
    assert prediction.score == pytest.approx(expected_score.expected, abs=0.02)


def test_clip_needs_one_plane_frame_for_each_colour_frame(sensor_export, files):
    clip = write_video(Path("a.avi"), [np.array(Image.open(files["rgb"]))] * 3)
    for name in ("depth", "ir"):
        assert cv2.imwritemulti(f"{name}.tiff", [cv2.imread(files[name], cv2.IMREAD_UNCHANGED)] * 3)
    predictor = Predictor(sensor_export)
    assert predictor(clip, depth="depth.tiff", ir="ir.tiff").score is not None
    prediction = predictor(clip, depth=files["depth"], ir="ir.tiff")
    assert "has 1 frames, and the colour has 3" in prediction.error


def test_missing_or_unexpected_modality_fails_closed(sensor_export, scene_export, files):
    predictor = Predictor(sensor_export)
    for call, message in [
        (lambda: predictor(files["rgb"], ir=files["ir"]), "gives no depth"),
        (lambda: predictor([files["rgb"]]), "gives no depth"),
        (lambda: predictor(files["rgb"], depth=np.ones((4, 4, 3)), ir=b"x"), "expected numbers"),
        (lambda: LivenessChallenge(predictor), "A challenge gives no depth"),
        (lambda: Predictor(sensor_export, modalities=["rgb"]), "Give a threshold for rgb"),
        (lambda: Predictor(scene_export)(files["rgb"], depth=files["depth"]), "reads rgb"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    square = write_plane("square.png", np.ones((9, 9), np.uint8))
    assert predictor(files["rgb"], depth=square, ir=files["ir"]).label == "error"


def test_pickle_keeps_modalities(sensor_export):
    predictor = Predictor(sensor_export, threshold=1, modalities=["ir", "rgb"])
    assert pickle.loads(pickle.dumps(predictor)).modalities == ("rgb", "ir")


def test_export_without_modalities_key_is_damaged(sensor_export):
    file = Path(shutil.copytree(sensor_export, "copy"), "export.json")
    settings = json.loads(file.read_text())
    del settings["modalities"]
    file.write_text(json.dumps(settings))
    with pytest.raises(UserError, match="is damaged"):
        Predictor("copy")


def test_calibration_needs_every_modality(sensor_export, sensor_manifest, captures, fastk):
    arguments = "calibrate", sensor_export, "--bpcer", 0.2, "--out", "out", "--data"
    assert "The model reads depth" in fastk(*arguments, captures).err
    result = fastk(*arguments, sensor_manifest)
    assert result.code == 0, result.err


def test_service_takes_planes_in_form_and_json(sensor_export, files, expected_score):
    app = build_app(
        Service(Predictor(sensor_export), ServiceLimits()), AccessPolicy(None, "localhost")
    )
    client = TestClient(app, "http://localhost", client=("127.0.0.1", 1))
    contents = {name: path.read_bytes() for name, path in files.items()}
    colour = contents.pop("rgb")
    response = client.post("/v1/predict", files={"file": colour} | contents)
    assert response.json()["score"] == expected_score
    fields = {name: b64encode(data).decode() for name, data in ({"img": colour} | contents).items()}
    assert client.post("/v1/predict", json=fields).json()["score"] == expected_score
    response = client.post("/v1/predict", files={"file": colour, "ir": contents["ir"]})
    assert (response.status_code, response.json()["label"]) == (422, "error")
    assert client.get("/v1/model").json()["modalities"] == ["rgb", "depth", "ir"]
