"""Measures a head's yaw from five landmarks, in a way that tilting a flat picture cannot change."""

from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import Self

import numpy as np

MAX_FRONTAL_YAW, MIN_TURN_YAW = 0.15, 0.27
MAX_YAW = 0.4  # towards a profile the eyes coincide, and the measure diverges
# The detector misplaces the nose of a picture that is tilted by over 50 degrees. That face is
# narrower than a head of the same yaw, whose aspect ratio is above this line.
MIN_FRONTAL_ASPECT_RATIO, ASPECT_RATIO_SLOPE = 0.85, -0.9
MAX_STILL_YAW_RANGE, STILL_SECONDS = 0.1, 0.2
MEDIAN_LENGTH = 3  # frames, which removes a single outlier of the detector


@dataclass(frozen=True)
class Pose:
    """Two measures of a face's five landmarks.

    Attributes:
        yaw: The nose's first coordinate in the affine frame of the eye-to-eye and eyes-to-mouth
            vectors, which no affine transform of the image changes. In a frame that is not
            mirrored, it is positive when the person turns to their own left.
        aspect_ratio: The length of the first of those vectors over that of the second.
    """

    yaw: float
    aspect_ratio: float

    @classmethod
    def from_landmarks(cls, landmarks: np.ndarray) -> Self:
        """`landmarks` is [5, 2], as in `Face`."""
        eye_center, mouth_center = landmarks[:2].mean(axis=0), landmarks[3:].mean(axis=0)
        axes = np.column_stack([landmarks[1] - landmarks[0], mouth_center - eye_center])
        yaw, _ = np.linalg.lstsq(axes, landmarks[2] - eye_center)[0]
        width, height = np.linalg.norm(axes, axis=0)
        return cls(float(np.clip(yaw, -MAX_YAW, MAX_YAW)), float(width / max(height, 1)))

    @property
    def is_frontal(self) -> bool:
        return abs(self.yaw) <= MAX_FRONTAL_YAW

    @property
    def is_turned(self) -> bool:
        return abs(self.yaw) >= MIN_TURN_YAW

    @property
    def is_flat(self) -> bool:
        """Whether the face is too narrow for its yaw, as a steeply tilted picture is."""
        return self.aspect_ratio < MIN_FRONTAL_ASPECT_RATIO + ASPECT_RATIO_SLOPE * abs(self.yaw)


class PoseFilter:
    """Smooths the poses of one head.

    Attributes:
        pose: The median of the latest frames.
        is_still: Whether the yaw has been about constant for STILL_SECONDS.
    """

    def __init__(self, pose: Pose, timestamp: float) -> None:
        self._history = deque([(timestamp, pose)] * (MEDIAN_LENGTH - 1))
        self.pose, self.is_still = pose, False

    def add_pose(self, pose: Pose, timestamp: float) -> None:
        history = self._history
        history.append((timestamp, pose))
        while len(history) > MEDIAN_LENGTH and history[0][0] < timestamp - STILL_SECONDS:
            history.popleft()
        yaws = [pose.yaw for _, pose in history]
        aspect_ratios = [pose.aspect_ratio for _, pose in history]
        self.pose = Pose(median(yaws[-MEDIAN_LENGTH:]), median(aspect_ratios[-MEDIAN_LENGTH:]))
        self.is_still = max(yaws) - min(yaws) <= MAX_STILL_YAW_RANGE
