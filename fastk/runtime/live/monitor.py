"""Tracks the faces of a live source, and applies the decision rule to each one's latest frames."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import count
from math import inf

import numpy as np

from fastk.runtime.live.repeats import RepeatDetector
from fastk.runtime.prediction.captures import Detection, find_majority_failure
from fastk.runtime.prediction.decision import (
    CaptureScores,
    compute_lower_tercile,
    is_recognizable,
    iterate_criteria,
)
from fastk.runtime.prediction.predictions import Box, get_class_name
from fastk.runtime.prediction.tracking import match_boxes

MIN_FRAME_COUNT, MIN_SPAN_SECONDS = 3, 0.25  # of a face, before it gets a decision
WINDOW_SECONDS = 1.5  # that a decision depends on; the window holds at least MIN_FRAME_COUNT frames
RULE_FRAME_COUNT = 12  # in a window with more frames, several count as one in a run
LIVE_TIMEOUT_SECONDS = 0.5  # of frames in which a face is absent or not live
FROZEN_TIMEOUT_SECONDS = 1.0  # of frames that repeat earlier ones
TRACK_TIMEOUT_SECONDS = 2  # for which a hidden face keeps its number


@dataclass(frozen=True)
class FaceState:
    """The decision on one face. It is true only if it is live."""

    face: int  # its number, from 1
    label: str | None  # live, spoof, retry or no_face; None until there is evidence
    box: Box
    score: float | None = None
    reason: str | None = None  # of a retry
    ignored: bool = False  # whether it is too small to count beside the largest face

    def __bool__(self) -> bool:
        return self.label == "live"


@dataclass(frozen=True)
class Observation:
    time: float
    detection: Detection
    score: float
    is_repeat: bool


class Track:
    """One face's latest observations."""

    def __init__(self, number: int, observation: Observation) -> None:
        self.number = number
        self.window: deque[Observation] = deque()
        self.clear_evidence()
        self.add_observation(observation)

    def clear_evidence(self, is_expired: bool = False) -> None:
        self.window.clear()
        self.is_expired, self._is_frozen = is_expired, False
        self._new_frame_times: list[float] = []  # the first, and up to MIN_FRAME_COUNT - 1 more

    def add_observation(self, observation: Observation) -> None:
        time = observation.time
        if not self.window or not observation.is_repeat:
            self._last_change_time = time
        if not observation.is_repeat:
            self._new_frame_times.append(time)
            del self._new_frame_times[1 : 1 - MIN_FRAME_COUNT]
        elif time - self._last_change_time > FROZEN_TIMEOUT_SECONDS:
            self._new_frame_times, self._is_frozen = [], True
        self.window.append(observation)
        while len(self.window) > MIN_FRAME_COUNT and self.window[0].time < time - WINDOW_SECONDS:
            self.window.popleft()
        self.last, self.is_expired = observation, False
        earlier = self._get_observations_since(time - LIVE_TIMEOUT_SECONDS)[0]
        change = np.subtract(observation.detection.box, earlier.detection.box)
        elapsed_seconds = max(time - earlier.time, MIN_SPAN_SECONDS / 2)
        self._velocity = (change[:2] + change[2:] / 2) / elapsed_seconds  # pixels per second

    def predict_box(self, time: float) -> Box:
        """Extrapolates the motion, which tells crossing faces apart."""
        left, top, width, height = self.last.detection.box
        x, y = self._velocity * min(time - self.last.time, TRACK_TIMEOUT_SECONDS / 2)
        return round(left + x), round(top + y), width, height

    def _get_observations_since(self, time: float) -> list[Observation]:
        return [observation for observation in self.window if observation.time >= time]

    def compute_score(self, expiry_time: float) -> float:
        """Returns the lowest criterion. A live frame from before `expiry_time` is too old."""
        scores = np.array([observation.score for observation in self.window])
        stride = max(1, round(len(scores) / RULE_FRAME_COUNT))
        criteria = [score for score, _ in iterate_criteria(scores, [*range(len(scores))], stride)]
        # Neither a burst of frames nor repeated frames may outweigh the others.
        durations = np.diff([observation.time for observation in self.window])
        if durations.any():
            weights = np.append(durations, np.median(durations))
            criteria.append(compute_lower_tercile(scores, weights))
        is_new = np.array([not observation.is_repeat for observation in self.window])
        if is_new.sum() >= MIN_FRAME_COUNT:
            criteria.append(compute_lower_tercile(scores, is_new))
        start_time = max(self.last.time - LIVE_TIMEOUT_SECONDS, min(expiry_time, self.last.time))
        latest = self._get_observations_since(start_time)
        return min(*criteria, max(observation.score for observation in latest))

    def get_state(self, threshold: float, expiry_time: float) -> FaceState:
        """Returns the decision on this face alone."""
        state = FaceState(self.number, None, self.last.detection.box)
        if self.is_expired:
            return replace(state, label="retry", reason="too_slow")
        if not self.window:
            return replace(state, label="no_face")
        if not _is_enough_evidence([observation.time for observation in self.window]):
            return state
        score = self.compute_score(expiry_time)
        latest = self._get_observations_since(self.last.time - LIVE_TIMEOUT_SECONDS)
        for observations in (latest, self.window):
            failures = (observation.detection.quality_failure for observation in observations)
            if reason := find_majority_failure(failures):
                return replace(state, label="retry", score=score, reason=reason)
        if score < threshold or _is_enough_evidence(self._new_frame_times):
            return replace(state, label=get_class_name(score >= threshold), score=score)
        if self._is_frozen:
            return replace(state, label="retry", score=score, reason="frozen")
        return state


def _is_enough_evidence(times: list[float]) -> bool:
    return len(times) >= MIN_FRAME_COUNT and times[-1] - times[0] >= MIN_SPAN_SECONDS


class Monitor:
    """Keeps a running decision on each face of one source. All times are seconds on one clock.

    Args:
        threshold: The lowest live score.
        max_age_seconds: A face's evidence is dropped once its latest frame is older than this.
    """

    def __init__(self, threshold: float, max_age_seconds: float) -> None:
        self.threshold, self.max_age_seconds = threshold, max_age_seconds
        self._tracks: list[Track] = []
        self._numbers = count(1)
        self._repeat_detector = RepeatDetector()
        # Spoof detections that continue no track's window, with the number of their track.
        self._isolated_spoofs: list[tuple[int, Observation]] = []
        self._frame_time = -inf
        self._timeout_count = 0  # since a frame last arrived in time

    def clear_evidence(self) -> None:
        """Makes every face `no_face`, since the source has stalled or ended."""
        self._frame_time, self._timeout_count = -inf, 0
        for track in self._tracks:
            track.clear_evidence()

    def _expire_evidence(self, now: float) -> None:
        expiry_time = now - self.max_age_seconds
        if -inf < self._frame_time < expiry_time:
            self._timeout_count += 1
        for track in self._tracks:
            if track.window and track.last.time < expiry_time:
                track.clear_evidence(is_expired=True)

    def add_frame(self, frame: CaptureScores, time: float, now: float) -> None:
        """Adds a frame that arrived at `time`, and whose scoring ended at `now`.

        `frame.capture.image` must be set, unless the frame has an error. Then it shows no face.
        """
        if time < self._frame_time:  # overtaken by a concurrent request
            time = self._frame_time
        if now - self._frame_time <= self.max_age_seconds:
            self._timeout_count = 0
        self._expire_evidence(now)
        self._frame_time = time
        self._tracks = [t for t in self._tracks if time - t.last.time < TRACK_TIMEOUT_SECONDS]
        is_largest_only = frame.capture.selection.is_largest_only
        observations = self._observe_faces(frame, time)[: 1 if is_largest_only else None]
        matches = match_boxes(
            [track.predict_box(time) for track in self._tracks],
            [observation.detection.box for observation in observations],
        )
        for index, observation in enumerate(observations):
            if index in matches:
                self._tracks[matches[index]].add_observation(observation)
            else:
                self._tracks.append(Track(next(self._numbers), observation))
        is_unscored = frame.capture.reason == "several_faces"
        # With face_policy="largest", a face loses its decision as soon as another is the largest.
        largest = observations[0] if observations and is_largest_only else None
        for track in self._tracks:
            is_superseded = largest is not None and track.last is not largest
            if is_unscored or is_superseded or time - track.last.time > LIVE_TIMEOUT_SECONDS:
                track.clear_evidence()
        self._record_isolated_spoofs(time)

    def _record_isolated_spoofs(self, time: float) -> None:
        self._isolated_spoofs = [
            (number, observation)
            for number, observation in self._isolated_spoofs
            if time - observation.time <= WINDOW_SECONDS
        ]
        for track in self._tracks:
            is_isolated = len(track.window) == 1 and track.last.time == time
            if is_isolated and track.last.score < self.threshold:
                self._isolated_spoofs.append((track.number, track.last))

    def _observe_faces(self, frame: CaptureScores, time: float) -> list[Observation]:
        image = frame.capture.image
        if frame.error or image is None:
            return []
        return [
            Observation(time, face, score, self._repeat_detector.is_repeat(image, face.box, time))
            for face, score in zip(frame.capture.detections, frame.scores.tolist(), strict=True)
        ]

    def get_faces(self, now: float) -> list[FaceState]:
        """Returns every face that is in view or has just left, in the order of their numbers."""
        self._expire_evidence(now)
        expiry_time = now - self.max_age_seconds
        visible_tracks = [track for track in self._tracks if track.window]
        largest_side = max((track.last.detection.side for track in visible_tracks), default=0)
        # As in a clip, a face in a single frame may be a false positive.
        spoof_sides = [
            track.last.detection.side
            for track in visible_tracks
            if len(track.window) > 1 and track.compute_score(expiry_time) < self.threshold
        ]
        states = []
        for track in self._tracks:
            state, side = track.get_state(self.threshold, expiry_time), track.last.detection.side
            isolated_count = sum(
                number != track.number and is_recognizable(observation.detection.side, side)
                for number, observation in self._isolated_spoofs
            )
            has_spoof_neighbor = isolated_count > 1 or any(
                is_recognizable(spoof_side, side) for spoof_side in spoof_sides
            )
            if state.label == "live" and has_spoof_neighbor:
                state = replace(state, label="retry", reason="several_faces")
            elif state.label is None and self._timeout_count > 1:
                state = replace(state, label="retry", reason="too_slow")
            states.append(replace(state, ignored=not is_recognizable(side, largest_side)))
        return states
