"""The screen grid cue, on generated images."""

import av
import cv2
import numpy as np
import pytest
import torch

import fastk as package
from fastk.errors import UserError
from fastk.models.backbones import ScreenGridDetector
from fastk.models.branch import Branch
from fastk.runtime.faces.spectrum import compute_face_spectrum
from fastk.runtime.prediction.spectrum_history import SpectrumHistory
from support.selfies import add_grid, compress_jpeg, draw_selfie, get_face
from support.training import get_tiny_backbone_overrides

CONFIG = "pretrained/tiny"
FLOOR = 5  # the head's `grid_floor`; a lower peak changes no score
GRID_ONLY = {
    "protocol.crop.detector.type": "SkinEllipse",
    "limits.too_close": None,
    "limits.blurred": None,
    "model.head.scene": 0,
    "model.head.texture": 0,
    "model.head.offset": 3,
}


def measure_spectrum_peak(spectrum):
    return ScreenGridDetector()(torch.tensor(spectrum).permute(2, 0, 1)[None] / 255).item()


def measure_peak(image, face):
    return measure_spectrum_peak(compute_face_spectrum(image, face, 64))


def write_h264(path, frames, crf):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, {"crf": str(crf), "threads": "1"})
        stream.height, stream.width = frames[0].shape[:2]
        for frame in (*(av.VideoFrame.from_ndarray(f, format="rgb24") for f in frames), None):
            container.mux(stream.encode(frame))
    return path


@pytest.fixture(scope="module")
def selfie():
    return draw_selfie()


@pytest.mark.parametrize("pitch", [2.3, 3.1, 4.6, 6.5])
@pytest.mark.parametrize("degrees", [0, 7, 30, 45])
def test_grid_is_found(selfie, pitch, degrees):
    image, face = selfie
    assert measure_peak(add_grid(image, pitch, degrees), face) > 2 * FLOOR


@pytest.mark.parametrize("quality", [100, 75, 40, 10])
def test_jpeg_blocks_are_no_grid(selfie, quality):
    image, face = selfie
    assert measure_peak(compress_jpeg(image, quality), face) < FLOOR


@pytest.mark.parametrize("scale", [0.7, 1.3, 1.5, 2, 3])
def test_resized_jpeg_blocks_are_no_grid(selfie, scale):
    image, face = selfie
    resized = cv2.resize(compress_jpeg(image, 60), None, fx=scale, fy=scale)
    assert measure_peak(resized, get_face(scale * face.box)) < FLOOR


@pytest.mark.parametrize("crf", [20, 38])
def test_video_blocks_are_no_grid(crf):
    frames = [draw_selfie(seed=0, box=(110 + i, 150, 260, 340))[0] for i in range(6)]
    predictor = package.Predictor(CONFIG, overrides=get_tiny_backbone_overrides(CONFIG) | GRID_ONLY)
    prediction = predictor(write_h264("clip.mp4", frames, crf))
    assert [face.score for face in prediction.faces] == [3] * 6


@pytest.mark.parametrize("pitch", [3.3, 5, 7])
@pytest.mark.parametrize(
    "rows", [np.s_[430:], np.s_[:240], np.s_[350:]], ids=["shirt", "hat", "mask"]
)
def test_striped_garment_is_no_grid(selfie, pitch, rows):
    image, face = selfie
    image = image.copy()
    image[rows] = add_grid(image, pitch, 20, amplitude=25)[rows]
    assert measure_peak(image, face) < FLOOR


@pytest.mark.parametrize("slope", [0, 0.3])
def test_hair_is_no_grid(selfie, slope):
    image, face = selfie
    image, rng = image.copy(), np.random.default_rng(0)
    for x in rng.integers(0, 400, 150).tolist():
        end = x + round(400 * (slope + rng.normal(0, 0.01))), 520
        cv2.line(image, (x, 120), end, (50, 40, 30), 1, cv2.LINE_AA)
    assert measure_peak(image, face) < FLOOR


@pytest.mark.parametrize("side", [1, 40, 63, 64, 65])
def test_small_frame_has_no_grid(selfie, side):
    assert (
        measure_peak(selfie[0][300 : 300 + side, 200 : 200 + side], get_face([0, 0, side, side]))
        < FLOOR
    )


def test_averaged_frames_show_a_grid_that_one_frame_hides():
    history, box = SpectrumHistory(), (110, 150, 260, 340)
    single_peaks = []
    for index in range(4):
        image, face = draw_selfie(seed=index)
        spectrum = compute_face_spectrum(add_grid(image, 3.1, 7, amplitude=0.3), face, 64)
        single_peaks.append(measure_spectrum_peak(spectrum))
        averaged = history.average_spectra({"a": spectrum}, box, index, 0)["a"]
    assert measure_spectrum_peak(averaged) > 1.25 * np.mean(single_peaks)


@pytest.mark.parametrize(
    ("box", "frame_index", "shot_index", "expected"),
    [
        ((0, 0, 50, 50), 6, 0, 20),
        ((200, 0, 50, 50), 6, 0, 30),  # another face
        ((0, 0, 50, 50), 6, 1, 30),  # after a cut
        ((0, 0, 50, 50), 4, 0, 30),  # an earlier frame
    ],
)
def test_only_one_face_in_one_shot_is_averaged(box, frame_index, shot_index, expected):
    history = SpectrumHistory()
    history.average_spectra({"a": np.uint8([10])}, (0, 0, 50, 50), 5, 0)
    assert (
        history.average_spectra({"a": np.uint8([30])}, box, frame_index, shot_index)["a"]
        == expected
    )


@pytest.mark.usefixtures("shallow_minifasnet")
def test_run_and_export_reject_a_close_replay(selfie):
    run = package.load(CONFIG, get_tiny_backbone_overrides(CONFIG) | GRID_ONLY)
    images = [selfie[0], add_grid(selfie[0], 3.1, 7)]
    for model in (run, run.export("export")):
        predictions = package.Predictor(model)(images, "rgb")
        assert [prediction.label for prediction in predictions] == ["live", "spoof"]
        assert [prediction.score for prediction in predictions] == pytest.approx([3, 3 - 4 * FLOOR])


def test_branch_with_own_crop_rule_refuses_a_scale():
    with pytest.raises(UserError, match="scale=2, but ScreenGridDetector has its own crop rule"):
        Branch(None, scale=2, backbone={"type": "ScreenGridDetector"})
