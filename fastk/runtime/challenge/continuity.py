"""Checks that consecutive frames show one face, in one uninterrupted shot."""

from collections import deque
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastk.runtime.challenge.pose import Pose, PoseFilter
from fastk.runtime.challenge.states import ChallengeFailure
from fastk.runtime.faces.detectors import Face
from fastk.runtime.faces.geometry import crop_box, resize_square
from fastk.runtime.prediction.predictions import Box
from fastk.runtime.prediction.tracking import MAX_SIZE_RATIO

MAX_GAP_SECONDS = 1.0  # between two frames that show the face
HEAD_SCALE = 1.5  # of the head's region, in face boxes
HEAD_THUMBNAIL_SIZE, SCENE_THUMBNAIL_SIZE = 12, 8  # pixels
SCENE_SAMPLE_COUNT = 64  # pixels along the shorter side that the scene's thumbnail averages
NORMALIZED_FRAME_SIDE = 1000  # boxes are scaled to it, since a client may change its resolution
MAX_HEAD_DRIFT = 0.45  # the distance of any frontal frame from the first
# A turn changes only the head's thumbnail, and a moving camera mostly the scene's. A cut does both.
MAX_JOINT_STEP = 0.13
HEAD_STEP_PER_YAW = 1.5  # the part of a step that a change of yaw explains
INTERVAL_COUNT = 3  # a step is limited by the longest of this many intervals between frames


@dataclass(frozen=True)
class StepLimit:
    """The largest change between two frames: `base` + `per_second` * interval, up to `maximum`."""

    base: float
    per_second: float
    maximum: float

    def is_exceeded(self, change: float, interval_seconds: float) -> bool:
        return change > min(self.base + self.per_second * interval_seconds, self.maximum)


HEAD_STEP_LIMIT = StepLimit(base=0.12, per_second=0.8, maximum=0.4)
TURNED_HEAD_STEP_LIMIT = StepLimit(base=0.2, per_second=1.2, maximum=0.45)
BOX_STEP_LIMIT = StepLimit(base=0.25, per_second=1.5, maximum=1)
YAW_STEP_LIMIT = StepLimit(base=0.2, per_second=1.2, maximum=0.6)


def _normalize_thumbnail(thumbnail: np.ndarray) -> np.ndarray:
    """Returns a vector with zero mean and unit norm, which the exposure does not change."""
    centered = (thumbnail - thumbnail.mean()).astype(np.float32).ravel()
    return centered / max(float(np.linalg.norm(centered)), 1)


def _compute_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Returns 1 minus the correlation of two normalized thumbnails."""
    return 1 - float(first @ second)


def _compute_box_step(first: Box, second: Box) -> float:
    """Returns the largest displacement of a side, in heights of the larger box."""
    change = np.subtract(first, second)
    return float(abs(np.r_[change[:2], change[:2] + change[2:]]).max() / max(first[3], second[3]))


@dataclass(frozen=True)
class HeadObservation:
    """The largest face of one frame."""

    box: Box  # in a frame whose longer side is NORMALIZED_FRAME_SIDE
    pose: Pose
    head_thumbnail: np.ndarray
    scene_thumbnail: np.ndarray

    @classmethod
    def from_face(cls, image: np.ndarray, face: Face) -> Self:
        assert face.landmarks is not None
        stride = max(1, min(image.shape[:2]) // SCENE_SAMPLE_COUNT)
        return cls(
            normalize_box(face.box, image),
            Pose.from_landmarks(face.landmarks),
            _normalize_thumbnail(crop_box(image, face, HEAD_SCALE, HEAD_THUMBNAIL_SIZE)),
            _normalize_thumbnail(resize_square(image[::stride, ::stride], SCENE_THUMBNAIL_SIZE)),
        )


def normalize_box(box: Box | np.ndarray, image: np.ndarray) -> Box:
    scale = NORMALIZED_FRAME_SIDE / max(image.shape[:2])
    left, top, width, height = np.ceil(scale * np.asarray(box)).astype(int).tolist()
    return left, top, width, height


class HeadTrack:
    """Follows one head from a frontal frame. Its methods raise `ChallengeFailure`."""

    def __init__(self, head: HeadObservation, timestamp: float) -> None:
        self._first_head = self._last_head = head
        self._last_head_time = self._last_frame_time = timestamp
        self._intervals: deque[float] = deque(maxlen=INTERVAL_COUNT)
        self.pose_filter = PoseFilter(head.pose, timestamp)

    def check_timeout(self, timestamp: float) -> None:
        if timestamp - self._last_head_time > MAX_GAP_SECONDS:
            has_later_frames = self._last_frame_time > self._last_head_time
            raise ChallengeFailure("face_lost" if has_later_frames else "low_frame_rate")

    def add_frame(self, head: HeadObservation | None, timestamp: float) -> bool:
        """Returns whether `head` is the tracked one. A much smaller face is in the background."""
        self._last_frame_time = timestamp
        if head is None or MAX_SIZE_RATIO * max(head.box[2:]) < max(self._last_head.box[2:]):
            return False
        # The median yaw lags by a frame, and a slow upload shortens the interval that follows it.
        self._intervals.append(timestamp - self._last_head_time)
        interval_seconds = max(self._intervals)
        if not self._is_same_head(head, interval_seconds):
            raise ChallengeFailure("face_changed")
        previous_yaw = self.pose_filter.pose.yaw
        self.pose_filter.add_pose(head.pose, timestamp)
        yaw_step = abs(self.pose_filter.pose.yaw - previous_yaw)
        if YAW_STEP_LIMIT.is_exceeded(yaw_step, interval_seconds):
            raise ChallengeFailure("pose_jump")
        self._last_head, self._last_head_time = head, timestamp
        return True

    def _is_same_head(self, head: HeadObservation, interval_seconds: float) -> bool:
        drift = _compute_distance(head.head_thumbnail, self._first_head.head_thumbnail)
        head_step = _compute_distance(head.head_thumbnail, self._last_head.head_thumbnail)
        scene_step = _compute_distance(head.scene_thumbnail, self._last_head.scene_thumbnail)
        box_step = _compute_box_step(head.box, self._last_head.box)
        is_turned = head.pose.is_turned or self._last_head.pose.is_turned
        explained_step = HEAD_STEP_PER_YAW * abs(head.pose.yaw - self._last_head.pose.yaw)
        head_step_limit = TURNED_HEAD_STEP_LIMIT if is_turned else HEAD_STEP_LIMIT
        return not (
            (head.pose.is_frontal and drift > MAX_HEAD_DRIFT)
            or head_step_limit.is_exceeded(head_step - explained_step, interval_seconds)
            or min(head_step, scene_step) > MAX_JOINT_STEP
            or BOX_STEP_LIMIT.is_exceeded(box_step, interval_seconds)
        )
