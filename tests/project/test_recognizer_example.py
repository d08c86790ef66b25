"""examples/gate_recognizer.py, with OpenCV's alignment and a tiny graph in place of SFace's."""

import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from fastk.runtime.faces.detectors import Face
from support.patch_detector import Patches
from support.paths import REPOSITORY
from support.scenes import draw_scene
from support.training import write_image

LANDMARKS = np.array([[0.34, 0.46], [0.66, 0.46], [0.5, 0.64], [0.37, 0.82], [0.63, 0.82]])
# The embedding is the brightness of each of four quadrants, minus their mean.
EMBEDDING_GRAPH = """
<ir_version: 8, opset_import: ["": 13]>
embed (float[1, 3, 112, 112] data) => (float[1, 4] embedding) {
    cells = AveragePool <kernel_shape = [56, 56], strides = [56, 56]> (data)
    gray = ReduceMean <axes = [1]> (cells)
    flat = Flatten (gray)
    mean = ReduceMean <axes = [1]> (flat)
    embedding = Sub (flat, mean)
}"""
BRIGHT_QUADRANTS = {"ann": (0, 0), "bob": (1, 1), "stranger": (0, 1)}
LARGE, SMALL = (10, 20, 60), (100, 30, 40)


def draw_people(*people):
    """Each is (name, is_live, (left, top, side)). A bright quadrant is the person's identity."""
    image = draw_scene(*((is_live, *square) for _, is_live, square in people))
    for name, _, (left, top, side) in people:
        x, y = np.multiply(BRIGHT_QUADRANTS[name], side // 2) + np.array([left, top])
        image[y : y + side // 2, x : x + side // 2] += 25
    return image


@pytest.mark.parametrize(
    ("people", "expected_output"),
    [
        ([("ann", True, LARGE)], "accepted: ann"),
        ([("ann", False, LARGE)], "rejected: spoof"),
        ([("bob", True, LARGE), ("ann", False, SMALL)], "accepted: bob"),
        ([("stranger", True, LARGE), ("ann", False, SMALL)], "rejected: unknown person"),
        ([("stranger", True, SMALL), ("ann", False, LARGE)], "rejected: spoof"),
        ([], "rejected: no_face"),
    ],
)
def test_only_the_live_face_is_recognized(
    scene_export, monkeypatch, capsys, people, expected_output
):
    def detect_with_landmarks(detector, image, detect=Patches.detect):
        boxes = [face.box for face in detect(detector, image)]
        return [Face(box, box[:2] + LANDMARKS * box[2:]) for box in boxes]

    monkeypatch.setattr(Patches, "detect", detect_with_landmarks)
    onnx.save(onnx.parser.parse_model(EMBEDDING_GRAPH), "embed.onnx")
    for name in ("ann", "bob"):
        write_image(Path("gallery", f"{name}.jpg"), draw_people((name, False, LARGE)))
    write_image(Path("photo.png"), draw_people(*people))
    monkeypatch.setattr(sys, "argv", ["", str(scene_export), "embed.onnx", "gallery", "photo.png"])
    capsys.readouterr()
    status = runpy.run_path(REPOSITORY / "examples/gate_recognizer.py")["main"]()
    assert capsys.readouterr().out == f"{expected_output}\n"
    assert status == expected_output.startswith("rejected")
