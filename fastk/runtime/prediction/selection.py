"""Selects the faces of a frame that are judged: by region, by size, or by a caller's boxes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastk.errors import UserError
from fastk.runtime.faces.detectors import Face
from fastk.runtime.prediction.predictions import Box, Prediction, ScoredFace

FACE_POLICIES = ("all", "largest")
MAX_BOX_COUNT = 64  # each may cost two passes of the detector
MAX_COORDINATE = 1_000_000  # pixels
MAX_BOX_SIZE_RATIO = 2.5  # between the sides of two detectors' boxes of one face
SEARCH_REGION_SCALE = 3  # the side of the region that is searched, in longer sides of the box
ROI_TOLERANCE = 1e-6  # for the rounding of left + width

Roi = tuple[float, float, float, float]  # left, top, width, height, as fractions of the frame
DetectFaces = Callable[[np.ndarray], list[Face]]


def _convert_to_numbers(values: Any) -> np.ndarray:
    """Returns a float array, which is a scalar NaN unless `values` holds only numbers."""
    try:
        array = np.asarray(values)
    except ValueError, TypeError:  # ragged, or a tensor on a GPU
        return np.array(np.nan)
    return array.astype(float) if array.dtype.kind in "iuf" else np.array(np.nan)


def _parse_roi(roi: Any) -> Roi:
    values = _convert_to_numbers(roi)
    if values.shape == (4,) and ((values >= 0) & (values <= 1)).all():
        left, top, width, height = values.tolist()
        if min(width, height) > 0 and max(left + width, top + height) <= 1 + ROI_TOLERANCE:
            return left, top, width, height
    raise UserError(
        f"roi is {roi!r:.80}; expected left, top, width and height as fractions of the frame, "
        "such as 0.2, 0, 0.6, 1. The region must lie inside the frame, and not be empty."
    )


def _parse_boxes(boxes: Any) -> tuple[Box, ...]:
    values = _convert_to_numbers(boxes)
    if values.shape in ((0,), (0, 4)):
        return ()
    is_table = values.ndim == 2 and values.shape[1] == 4
    if not (is_table and (abs(values) <= MAX_COORDINATE).all() and (values[:, 2:] >= 1).all()):
        raise UserError(
            f"boxes is {boxes!r:.80}; expected a list of (left, top, width, height) in pixels, "
            "with a width and a height of at least 1."
        )
    if len(values) > MAX_BOX_COUNT:
        raise UserError(f"boxes has {len(values)} boxes; expected at most {MAX_BOX_COUNT}.")
    return tuple(map(tuple, values.round().astype(int).tolist()))


def _get_center(box: np.ndarray) -> np.ndarray:
    return box[:2] + box[2:] / 2


def _contains_point(box: np.ndarray, point: np.ndarray) -> bool:
    return bool((abs(point - _get_center(box)) <= box[2:] / 2).all())


def is_same_face(first_box: Box | np.ndarray, second_box: Box | np.ndarray) -> bool:
    """Whether two boxes of one frame have similar sizes, and each contains the other's centre."""
    first, second = np.asarray(first_box), np.asarray(second_box)
    smaller_area, larger_area = sorted([first[2:].prod(), second[2:].prod()])
    return (
        _contains_point(first, _get_center(second))
        and _contains_point(second, _get_center(first))
        and bool(larger_area <= MAX_BOX_SIZE_RATIO**2 * smaller_area)
    )


def _filter_matches(faces: Sequence[Face], box: np.ndarray) -> list[Face]:
    return [face for face in faces if is_same_face(face.box, box)]


def translate_face(face: Face, offset: np.ndarray) -> Face:
    """Returns `face` moved by `offset`, which is (x, y) in pixels."""
    landmarks = None if face.landmarks is None else face.landmarks + offset
    return replace(face, box=face.box + np.r_[offset, 0, 0], landmarks=landmarks)


def _search_around(image: np.ndarray, box: np.ndarray, detect: DetectFaces) -> list[Face]:
    """Detects the faces that match `box` in a region around it, where they appear larger."""
    radius = SEARCH_REGION_SCALE * box[2:].max() / 2
    corners = _get_center(box) + np.array([[-radius], [radius]])
    (left, top), (right, bottom) = corners = corners.clip(0, image.shape[1::-1]).astype(int)
    if right <= left or bottom <= top:
        return []
    faces = detect(np.ascontiguousarray(image[top:bottom, left:right]))
    return _filter_matches([translate_face(face, corners[0]) for face in faces], box)


def _find_box_faces(
    image: np.ndarray, faces: Sequence[Face], box: np.ndarray, detect: DetectFaces
) -> list[Face]:
    """Returns the detector's own faces for `box`, so that no crop depends on the box's style."""
    if matches := _filter_matches(faces, box):
        return matches
    # The first search region depends on the style of `box`, and the second only on the face.
    return [
        refined_face
        for face in _search_around(image, box, detect)
        for refined_face in _search_around(image, face.box, detect) or [face]
    ]


@dataclass(frozen=True)
class FaceSelection:
    """The options that say which faces count. `replace_options` validates them.

    Attributes:
        roi: A face whose centre is outside it is dropped before it is cropped.
        face_policy: With "largest", only the largest face of each frame decides the label.
        boxes: Another detector's faces in one image. None selects every detected face.
    """

    roi: Roi | None = None
    face_policy: str = "all"
    boxes: tuple[Box, ...] | None = None

    def replace_options(self, roi: Any = None, face_policy: Any = None, boxes: Any = None) -> Self:
        """Returns a copy with each option that is not None replaced."""
        if face_policy is not None and face_policy not in FACE_POLICIES:
            raise UserError(f"face_policy is {face_policy!r:.40}; expected 'all' or 'largest'.")
        return type(self)(
            self.roi if roi is None else _parse_roi(roi),
            face_policy or self.face_policy,
            self.boxes if boxes is None else _parse_boxes(boxes),
        )

    @property
    def is_largest_only(self) -> bool:
        return self.face_policy == "largest"

    def format_options(self) -> str:
        """Returns the command-line options that differ from the defaults, or an empty string."""
        options = ["--roi " + ",".join(f"{value:g}" for value in self.roi)] if self.roi else []
        return " ".join([*options, "--face-policy largest"] if self.is_largest_only else options)

    def is_in_roi(self, box: Box | np.ndarray, image: np.ndarray) -> bool:
        center = _get_center(np.asarray(box)) / image.shape[1::-1]
        return self.roi is None or _contains_point(np.array(self.roi), center)

    def select_faces(
        self, image: np.ndarray, faces: Sequence[Face], detect: DetectFaces
    ) -> list[tuple[Face, int | None]]:
        """Returns the faces to crop, the largest first; or for `boxes`, each with its box's index.

        Args:
            image: The caller's whole frame.
            faces: All that were detected in it, in its coordinates.
            detect: Searches a part of it, for a box that matches none of `faces`.
        """
        if self.boxes is None:
            # The detector's pass for small faces can find a larger face than its first pass.
            faces = sorted(faces, key=lambda face: -face.box[2:].prod())
            return [(face, None) for face in faces if self.is_in_roi(face.box, image)]
        return [
            (face, box_index)
            for box_index, box in enumerate(self.boxes)
            if self.is_in_roi(box, image)
            for face in _find_box_faces(image, faces, np.array(box), detect)
        ]

    def list_unmatched_faces(self, image: np.ndarray) -> list[ScoredFace]:
        """Returns what a prediction reports for each of `boxes` if it holds no face."""
        return [
            ScoredFace(box, None, "no_face", ignored=not self.is_in_roi(box, image))
            for box in self.boxes or ()
        ]

    def decide_boxes(self, prediction: Prediction, faces: list[ScoredFace]) -> Prediction:
        """Sets the label of `prediction` from `faces`, which has one face for each of `boxes`.

        If `prediction` has a `reason`, such as a truncated file, it is not live at any score.
        """
        areas = [width * height for *_, width, height in self.boxes or ()]
        counted = [index for index, face in enumerate(faces) if not face.ignored]
        counted.sort(key=lambda index: -areas[index])
        if self.is_largest_only and counted:
            # The caller may recognise the first box or the largest, so both must be live.
            counted = [0, counted[0]]
        faces = [replace(face, ignored=index not in counted) for index, face in enumerate(faces)]
        if not counted:
            return replace(prediction, label="no_face", faces=faces, reason=None)
        main_face, *other_faces = (faces[index] for index in counted)
        label, reason = main_face.label, main_face.reason
        if main_face and not all(other_faces):
            label, reason = "retry", "several_faces"
        elif prediction.reason and label in ("live", "no_face"):
            label, reason = "retry", prediction.reason
        return replace(prediction, label=label, score=main_face.score, faces=faces, reason=reason)
