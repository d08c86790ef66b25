"""Face detectors."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from more_itertools import chunked

from fastk.errors import UserError
from fastk.runtime.common.construction import construct_from_options, get_defaults
from fastk.runtime.faces.detector_types import get_detector_type, register_detector
from fastk.runtime.model_files import YUNET, resolve_model_file, verify_model_file

STRIDES = (8, 16, 32)  # pixels between the cells of YuNet's three grids
SMALL_FACE_DOWNSCALE, MAX_SEARCH_SIDE = 3, 1280  # of the pass that detects small faces
ROTATION_PATCH_SIZE, ROTATION_PATCH_SCALES = 96, (1.6, 2.2)  # in pixels, and in face sizes
# A face is turned only if it is detected with this confidence after a rotation. A low confidence
# in the upright face, as under a head covering, is no evidence that it is turned.
MIN_ROTATED_CONFIDENCE = 0.82
CERTAIN_UPRIGHTNESS = 0.02  # below this, a second scale is consulted
NMS_IOU_THRESHOLD = 0.3  # intersection over union, above which two boxes show one face


@dataclass(frozen=True)
class Face:
    """A detected face, in the pixel coordinates of the image given to the detector."""

    box: np.ndarray  # x, y, width, height
    landmarks: np.ndarray | None = None  # [5, 2]: eyes, nose tip, mouth corners; image left first


def find_yunet_file(file: str | None = None) -> Path:
    """Finds and verifies YuNet's weights: `file`, FASTK_YUNET, FASTK_MODELS, or a download."""
    if not (local_file := file or os.environ.get("FASTK_YUNET")):
        try:
            return Path(resolve_model_file(YUNET))
        except UserError as error:
            raise UserError(
                f"{error}\nFASTK_YUNET may name that file instead. Images that are already face "
                "crops need no detector: --cfg-options protocol.crop.detector.type=WholeImage"
            ) from None
    if not (path := Path(local_file).expanduser()).is_file():
        source = "The face detector's `file`" if file else "FASTK_YUNET"
        raise UserError(f"{source} names {path}, which is not a file.")
    return verify_model_file(YUNET, path)


@register_detector
class YuNet:
    """YuNet (Wu et al., 2023). It matches OpenCV's FaceDetectorYN, in half the time.

    `detect` takes a uint8 RGB image [H, W, 3], and returns faces with a box and five landmarks.

    Args:
        confidence: The lowest score that counts as a face.
        sides: YuNet misses very large faces, so the image is resized. Its longer side is set to
            each of these in turn, until a face is found.
        file: A local copy of the ONNX model.
    """

    def __init__(
        self, confidence: float = 0.6, sides: tuple[int, ...] = (320, 640), file: str | None = None
    ) -> None:
        from fastk.runtime.onnx_sessions import open_session, remove_fixed_shapes

        self.confidence, self.sides = confidence, sides
        # Files are searched in parallel, so each gets one thread.
        self.session = open_session(remove_fixed_shapes(find_yunet_file(file)), threads=1)

    def _predict_candidates(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns scores [N], and points [N, 7, 2]: the box's corner, its size, five landmarks."""
        bottom, right = (-side % STRIDES[-1] for side in image.shape[:2])
        padded = cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT)
        names = [f"{kind}_{stride}" for stride in STRIDES for kind in ("cls", "obj", "bbox", "kps")]
        outputs = self.session.run(names, {"input": cv2.dnn.blobFromImage(padded, swapRB=True)})
        scores, points = [], []
        for stride, head_outputs in zip(STRIDES, chunked(outputs, 4), strict=True):
            class_score, objectness, box, landmarks = head_outputs
            score = np.sqrt(class_score * objectness).ravel()
            cells = np.flatnonzero(score >= self.confidence)
            cell_points = np.hstack([box[0, cells], landmarks[0, cells]]).reshape(-1, 7, 2)
            extent = np.exp(cell_points[:, 1])
            cell_points += np.stack(np.divmod(cells, padded.shape[1] // stride)[::-1], axis=1)[
                :, None
            ]
            cell_points[:, 0], cell_points[:, 1] = cell_points[:, 0] - extent / 2, extent
            scores.append(score[cells])
            points.append(stride * cell_points)
        return np.concatenate(scores), np.concatenate(points)

    def _detect_at_size(self, image: np.ndarray, side: int) -> list[Face]:
        size = np.array(image.shape[1::-1])
        scaled = np.maximum(1, np.round(size * side / size.max())).astype(int)
        small = cv2.resize(image, scaled.tolist(), interpolation=cv2.INTER_AREA)
        scores, points = self._predict_candidates(small)
        if not scores.size:
            return []
        boxes = points[:, :2].reshape(-1, 4).astype(int).tolist()
        kept = (
            points[cv2.dnn.NMSBoxes(boxes, scores.tolist(), 0, NMS_IOU_THRESHOLD)] * size / scaled
        )
        return [Face(box=face[:2].ravel(), landmarks=face[2:]) for face in kept]

    def detect(self, image: np.ndarray) -> list[Face]:
        return next(filter(None, (self._detect_at_size(image, side) for side in self.sides)), [])

    def _compare_rotations(self, image: np.ndarray, face: Face, patch_scale: float) -> float:
        side = 2 * ROTATION_PATCH_SIZE  # halved afterwards, which limits aliasing
        scale = side / (patch_scale * face.box[2:].max())
        shift = side / 2 - scale * (face.box[:2] + face.box[2:] / 2)
        patch = cv2.warpAffine(image, np.c_[scale * np.eye(2), shift], (side, side))
        patch = cv2.resize(patch, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        upright, *rotated = (
            self._predict_candidates(np.ascontiguousarray(np.rot90(patch, turns)))[0].max(initial=0)
            for turns in range(4)
        )
        return float(max(upright, MIN_ROTATED_CONFIDENCE) - max(rotated))

    def uprightness(self, image: np.ndarray, face: Face) -> float:
        """Returns the face's confidence, minus its highest after rotating by right angles.

        YuNet also finds a face that is rotated by 90 degrees, and gives it upright landmarks.
        """
        margin = self._compare_rotations(image, face, ROTATION_PATCH_SCALES[0])
        if abs(margin) >= CERTAIN_UPRIGHTNESS:
            return margin
        return (margin + self._compare_rotations(image, face, ROTATION_PATCH_SCALES[1])) / 2

    def detect_small(self, image: np.ndarray) -> list[Face]:
        """The faces that `detect` may miss in a large frame, though a recogniser could use them."""
        side = min(max(image.shape[:2]) // SMALL_FACE_DOWNSCALE, MAX_SEARCH_SIDE)
        return self._detect_at_size(image, side) if side > self.sides[0] else []


@register_detector
class WholeImage:
    """Returns the whole image [H, W, 3] as one face. Use it for images that are already crops."""

    def detect(self, image: np.ndarray) -> list[Face]:
        return [Face(box=np.array([0, 0, image.shape[1], image.shape[0]]))]


class FaceFinder:
    """The detector that a config names, built on first use so that a full cache needs none."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if "type" not in config:
            raise UserError(f"A face detector is configured as dict(type=...), not as {config!r}.")
        self.factory = get_detector_type(config["type"])
        self._options = {key: value for key, value in config.items() if key != "type"}
        self.settings = get_defaults(self.factory) | dict(config)
        self._detector: Any = None
        self._build_lock = threading.Lock()

    @property
    def detector(self) -> Any:
        with self._build_lock:
            if self._detector is None:
                detector = construct_from_options(self.factory, self._options)
                if not hasattr(detector, "detect"):
                    name = self.settings["type"]
                    raise UserError(f"{name} is no face detector: it lacks detect.")
                self._detector = detector
        return self._detector

    def __call__(self, image: np.ndarray) -> list[Face]:
        """The faces in an RGB image, the largest first."""
        return sorted(self.detector.detect(image), key=lambda face: -face.box[2:].prod())

    def find_all_faces(self, image: np.ndarray) -> list[Face]:
        """Returns the usual faces, followed by small ones if the detector has `detect_small`."""
        if not (faces := self(image)) or not hasattr(self.detector, "detect_small"):
            return faces

        def is_new(face: Face) -> bool:
            center = face.box[:2] + face.box[2:] / 2
            return not any(
                (abs(center - f.box[:2] - f.box[2:] / 2) < f.box[2:] / 2).all() for f in faces
            )

        small = filter(is_new, self.detector.detect_small(image))
        return faces + sorted(small, key=lambda face: -face.box[2:].prod())
