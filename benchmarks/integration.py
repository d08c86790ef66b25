"""Measures how `boxes`, `roi` and `face_policy` change decisions, on a manifest of whole frames.

python benchmarks/integration.py {boxes,portrait} MODEL MANIFEST
"""

import argparse
import csv
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tabulate import tabulate

from fastk import Predictor
from fastk.runtime.faces.inputs import Crop
from fastk.runtime.prediction.predictions import Box, Prediction

# By name, the scale of a box's sides, and its shift as a fraction of them.
BOX_STYLES = {
    "looser (1.5)": (1.5, 0),
    "tighter (0.7)": (0.7, 0),
    "shifted": (1, 0.1),
    "looser, shifted": (1.5, 0.1),
    "tighter, shifted": (0.7, -0.1),
}
PORTRAIT_SCALE, PORTRAIT_MARGIN, PORTRAIT_BORDER = 0.6, 1.5, 6  # the border is in pixels


def iterate_frames(manifest: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the label and the RGB pixels of each row, which has the columns path and label."""
    with manifest.open(newline="") as file:
        for row in csv.DictReader(file):
            yield row["label"], cv2.imread(str(manifest.parent / row["path"]), cv2.IMREAD_COLOR_RGB)


class CachingPredictor:
    """Judges a frame with any selection, and scores identical crops only once."""

    def __init__(self, model: str) -> None:
        self._predictor, self._scores = Predictor(model), dict[str, float]()

    def _score_crops(self, crops: Sequence[Crop]) -> np.ndarray:
        for crop in crops:
            if crop.content not in self._scores:
                (self._scores[crop.content],) = self._predictor.batch_scorer.score_crops([crop])
        return np.array([self._scores[crop.content] for crop in crops])

    def __call__(self, frame: np.ndarray, **options: Any) -> Prediction:
        scorer, selection = (
            self._predictor.batch_scorer,
            self._predictor.create_selection(**options),
        )
        capture = scorer.reader.read_capture(frame, selection=selection)
        (scores,) = scorer.score_captures([capture], self._score_crops)
        return self._predictor.build_prediction(scores)


def restyle_box(box: Box, scale: float, shift: float) -> np.ndarray:
    corner, extent = np.reshape(box, (2, 2))
    return np.r_[corner + extent * (shift + (1 - scale) / 2), extent * scale]


def benchmark_boxes(model: str, manifest: Path) -> None:
    predictor, changed_counts, frame_count = CachingPredictor(model), Counter[str](), 0
    for _, frame in iterate_frames(manifest):
        expected = predictor(frame)
        frame_count += bool(expected.faces)
        for name, style in BOX_STYLES.items():
            boxes = [restyle_box(face.box, *style) for face in expected.faces if not face.ignored]
            changed_counts[name] += predictor(frame, boxes=boxes).label != expected.label
    print(tabulate(changed_counts.items(), ["Boxes", f"Changed labels, of {frame_count} frames"]))


def paste_portrait(frame: np.ndarray, box: Box, portrait: np.ndarray) -> list[float] | None:
    """Draws `portrait` in the top corner that is farther from `box`, if it fits beside that.

    Returns the rest of the frame as a roi, or None if nothing was drawn.
    """
    left, _, width, height = box
    side = round(PORTRAIT_SCALE * PORTRAIT_MARGIN * height)
    frame_height, frame_width = frame.shape[:2]
    right_space = frame_width - left - width
    if side > min(max(left, right_space), frame_height):
        return None
    start = 0 if left > right_space else frame_width - side
    picture = cv2.resize(portrait, (side, side), interpolation=cv2.INTER_AREA)
    cv2.rectangle(picture, (0, 0), (side - 1, side - 1), (20, 20, 20), 2 * PORTRAIT_BORDER)
    frame[:side, start : start + side] = picture
    return [0 if start else side / frame_width, 0, 1 - side / frame_width, 1]


def benchmark_portrait(model: str, manifest: Path) -> None:
    """The portrait is the face of the latest earlier live frame."""
    predictor = CachingPredictor(model)
    counts, portrait = defaultdict[str, Counter[str]](Counter), None
    for label, frame in iterate_frames(manifest):
        original = predictor(frame)
        if not original.faces:
            continue
        box, scene = original.faces[0].box, frame.copy()
        if portrait is not None and (roi := paste_portrait(scene, box, portrait)):
            counts["Frames"][label] += 1
            counts["Live with no portrait"][label] += original.live
            counts["Live by default"][label] += predictor(scene).live
            counts["Live with roi"][label] += predictor(scene, roi=roi).live
            counts["Live with largest"][label] += predictor(scene, face_policy="largest").live
        if label == "live":
            side, center = round(PORTRAIT_MARGIN * box[3]), np.add(box[:2], np.divide(box[2:], 2))
            portrait = cv2.getRectSubPix(frame, (side, side), center.tolist())
    rows = [[name, count["live"], count["spoof"]] for name, count in counts.items()]
    print(tabulate(rows, ["", "Live faces", "Attacks"]))


if __name__ == "__main__":
    benchmarks = {"boxes": benchmark_boxes, "portrait": benchmark_portrait}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments.model, arguments.manifest)
