"""The detector, against OpenCV's; and on drawn faces, where its file can be had."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from numpy.random import default_rng
from torch import nn

from fastk.data.file_cropper import Frames
from fastk.data.synthetic import draw_face
from fastk.errors import UserError
from fastk.runtime.faces.detectors import YuNet, find_yunet_file
from support.training import create_cropper, write_image, write_video


@pytest.fixture(scope="module")
def yunet():
    try:
        return YuNet()
    except UserError as error:
        pytest.skip(f"YuNet's file cannot be had: {error}")


def draw_frame(*faces, size=(480, 640), angle=0):
    """Each face is (left, top, side)."""
    image = np.full((*size, 3), 150, np.uint8)
    for left, top, side in faces:
        face = np.clip(draw_face(default_rng(4), default_rng(1), side), 0, 1) * 255
        image[top : top + side, left : left + side] = face
    turn = cv2.getRotationMatrix2D((size[1] / 2, size[0] / 2), angle, 1)
    return cv2.warpAffine(image, turn, size[::-1], borderValue=(150, 150, 150))


def crop_file(path, frames=1):
    return create_cropper(64, dict(type="YuNet"), margin=0.1).crop_file(path, Frames(frames)).crops


@pytest.mark.parametrize(
    ("size", "left", "top", "side"),
    [((480, 640), 300, 100, 240), ((1944, 1455), 20, 200, 1400), ((1080, 1920), 900, 500, 130)],
)
def test_faces_of_any_size_are_found_in_the_originals_pixels(yunet, size, left, top, side):
    (face,) = yunet.detect(draw_frame((left, top, side), size=size))
    centre = face.box[:2] + face.box[2:] / 2
    assert centre == pytest.approx([left + side / 2, top + side / 2], abs=0.1 * side)
    left_eye, right_eye, nose, left_corner, right_corner = face.landmarks
    assert left_eye[0] < nose[0] < right_eye[0]
    assert left_corner[0] < right_corner[0]
    assert left_eye[1] < nose[1] < left_corner[1]


def test_landmarks_turn_with_the_face(yunet):
    def compute_slope(angle):
        (face,) = yunet.detect(draw_frame((170, 90, 300), angle=angle))
        return (face.landmarks[0] - face.landmarks[1])[1]

    assert compute_slope(-20) < compute_slope(0) < compute_slope(20)


def test_largest_face_is_cropped(yunet):
    small = draw_frame((20, 20, 140))[:, :250, ::-1]
    both = np.hstack([small, draw_frame((300, 100, 320))[:, 250:]])
    assert len(yunet.detect(both)) == 2
    (found,) = crop_file(write_image(Path("a.png"), both))
    assert found.image[32, 32, 0] > found.image[32, 32, 2]  # the small one has blue skin


def test_face_that_enters_late_is_found_and_an_empty_scene_has_none(yunet):
    video = write_video(
        Path("a.mp4"), [draw_frame()] * 9 + [draw_frame((200, 100, 240))] * 3, "libx264"
    )
    assert [face.frame for face in crop_file(video)] == [9]
    assert crop_file(write_image(Path("a.png"), draw_frame())) == []


class Untrained(nn.Module):
    """YuNet's inputs and outputs, with random weights."""

    KINDS = (("cls", 1), ("obj", 1), ("bbox", 4), ("kps", 10))

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict(
            {f"{k}_{s}": nn.Conv2d(3, n, s, s) for k, n in self.KINDS for s in (8, 16, 32)}
        )

    def forward(self, image):
        maps = (head((image - 128) / 100) for head in self.heads.values())
        cells = [face.permute(0, 2, 3, 1).reshape(1, -1, face.shape[1]) for face in maps]
        return *map(torch.sigmoid, cells[:6]), *(face + 1 for face in cells[6:])


@pytest.mark.parametrize("real", [False, True])
def test_detections_match_opencv(request, monkeypatch, real):
    if real:
        actual, file = request.getfixturevalue("yunet"), find_yunet_file()
        image = draw_frame((10, 20, 110), (150, 60, 150), size=(230, 320), angle=10)
    else:
        torch.manual_seed(0)
        network, file = Untrained().eval(), Path("untrained.onnx")
        names = {"input_names": ["input"], "output_names": [*network.heads]}
        torch.onnx.export(network, (torch.zeros(1, 3, 256, 320),), **names).save(file)
        monkeypatch.setattr("fastk.runtime.faces.detectors.find_yunet_file", lambda _: file)
        actual, image = YuNet(), default_rng(0).integers(256, size=(230, 320, 3), dtype=np.uint8)
    expected_faces = cv2.FaceDetectorYN.create(str(file), "", (320, 230), 0.6)
    _, expected = expected_faces.detect(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    found = [np.r_[face.box, face.landmarks.ravel()] for face in actual.detect(image)]
    assert len(found) > 1
    np.testing.assert_allclose(found, expected[:, :14], atol=0.01)


def test_wrong_local_file_is_refused(monkeypatch):
    monkeypatch.setenv("FASTK_YUNET", "other.onnx")
    with pytest.raises(UserError, match="not a file"):
        find_yunet_file()
    Path("other.onnx").write_text("another model")
    with pytest.raises(UserError, match="SHA-256 differs"):
        find_yunet_file()
