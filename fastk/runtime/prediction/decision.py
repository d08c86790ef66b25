"""The rule that turns the scores of a capture's faces into one label. It fails closed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from math import inf, nan

import numpy as np

from fastk.runtime.prediction.captures import IN_MEMORY_PATH, Capture
from fastk.runtime.prediction.predictions import Prediction, ScoredFace, get_class_name
from fastk.runtime.prediction.tracking import build_tracks

MIN_RECOGNIZABLE_SIDE = 48  # pixels
# A live face's score dips too, so a short run of frames is spoof only by a margin, in logits.
SHORT_RUN_LENGTH, SHORT_RUN_MARGIN = 3, 1.0
NEIGHBOR_MARGIN = 2.0  # larger, since adjacent frames' dips are correlated
LONG_RUN_DIVISOR = (
    8  # a long run is this fraction of the face's frames, and longer than a short one
)

# A score that must reach the threshold, and the indices of the scores that it was computed from.
Criterion = tuple[float, list[int]]


def compute_lower_tercile(scores: np.ndarray, weights: np.ndarray) -> float:
    """Returns the score that is below a threshold if over a third of the total weight is."""
    order = np.argsort(scores)
    fractions = weights[order].cumsum() / weights.sum()
    return float(scores[order][np.argmax(fractions > 1 / 3 + 1e-9)])


def _iterate_runs(
    scores: np.ndarray, track: list[int], length: int, margin: float
) -> Iterator[Criterion]:
    for start in range(len(track) - length + 1):
        indices = track[start : start + length]
        yield float(scores[indices].max() + margin), indices


def iterate_criteria(scores: np.ndarray, track: list[int], stride: int = 1) -> Iterator[Criterion]:
    """Yields the criteria for one face.

    Args:
        scores: [detections].
        track: The face's indices into `scores`, in time order.
        stride: How many consecutive frames count as one in a run.
    """
    yield compute_lower_tercile(scores[track], np.ones(len(track))), track
    yield from _iterate_runs(scores, track, SHORT_RUN_LENGTH * stride, SHORT_RUN_MARGIN)
    long_run_length = max((SHORT_RUN_LENGTH + 1) * stride, len(track) // LONG_RUN_DIVISOR)
    yield from _iterate_runs(scores, track, long_run_length, margin=0)


def is_recognizable(side: int, largest_side: int) -> bool:
    """Whether a face counts beside the largest one. Both are shorter sides, in pixels."""
    return side >= min(MIN_RECOGNIZABLE_SIDE, largest_side / 2)


@dataclass(frozen=True)
class CaptureScores:
    """A capture with the score of each of its detections."""

    capture: Capture
    scores: np.ndarray

    @property
    def error(self) -> str | None:
        if self.capture.error or np.isfinite(self.scores).all():
            return self.capture.error
        return f"{self.capture.path or IN_MEMORY_PATH}: its score is not finite"

    @cached_property
    def _indices_by_frame(self) -> dict[int, list[int]]:
        return self.capture.group_by_frame()

    def _is_largest(self, index: int) -> bool:
        return self._indices_by_frame[self.capture.detections[index].frame][0] == index

    def _is_recognizable(self, index: int) -> bool:
        if self.capture.selection.is_largest_only:
            return self._is_largest(index)
        detections = self.capture.detections
        largest_index = self._indices_by_frame[detections[index].frame][0]
        return is_recognizable(detections[index].side, detections[largest_index].side)

    def _iterate_tracks(self, timeline: list[int]) -> Iterator[tuple[list[int], int]]:
        """Yields each face's detection indices, and the frame count of its shot."""
        boxes = [detection.box for detection in self.capture.detections]
        for _, frame_indices in groupby(timeline, self.capture.get_shot_index):
            frames = [self._indices_by_frame.get(index, []) for index in frame_indices]
            if self.capture.selection.is_largest_only:
                frames = [indices[:1] for indices in frames]
            for track in build_tracks(boxes, frames):
                yield track, len(frames)

    def _iterate_criteria(self) -> Iterator[Criterion]:
        for timeline in self.capture.timelines:
            isolated_indices = []
            for track, shot_length in self._iterate_tracks(timeline):
                if len(track) == 1 and shot_length > 1:
                    isolated_indices += track
                else:
                    yield from iterate_criteria(self.scores, track)
            # One isolated detection may be a false positive, unless it is the only detection.
            isolated_indices.sort(key=lambda index: self.scores[index])
            first_counted = 1 if len(self.scores) > 1 else 0
            if self.capture.selection.is_largest_only and isolated_indices[:1] == [0]:
                first_counted = 0  # it is `faces[0]`, which the caller recognises
            for index in isolated_indices[first_counted:]:
                yield float(self.scores[index]), [index]
        for neighborhood in self.capture.neighborhoods:
            for track, _ in self._iterate_tracks(neighborhood):
                yield from _iterate_runs(self.scores, track, SHORT_RUN_LENGTH, NEIGHBOR_MARGIN)

    @cached_property
    def _lowest_scores(self) -> tuple[float, float]:
        """The lowest criterion of the largest faces, and of the other recognizable faces."""
        if self.error or not self.capture.detections:
            return nan, inf
        main_scores, other_scores = [], [inf]
        for score, indices in self._iterate_criteria():
            if 2 * sum(map(self._is_largest, indices)) >= len(indices):
                main_scores.append(score)
            elif any(map(self._is_recognizable, indices)):
                other_scores.append(score)
        if not main_scores:
            main_scores = [self.scores[indices[0]] for indices in self._indices_by_frame.values()]
        return float(min(main_scores)), min(other_scores)

    @property
    def decisive_score(self) -> float:
        """The highest threshold at which the capture is live, or NaN if there is none."""
        return nan if self.capture.reason else float(np.min(self._lowest_scores))

    def find_suspect_frames(self, threshold: float) -> list[int]:
        """Returns the frames of an otherwise live capture that show a clearly spoof face."""
        if not self.decisive_score >= threshold:
            return []
        indices = np.flatnonzero(self.scores < threshold - NEIGHBOR_MARGIN).tolist()
        detections = self.capture.detections
        return sorted({detections[index].frame for index in filter(self._is_recognizable, indices)})

    def _describe_face(self, index: int, threshold: float) -> ScoredFace:
        detection, score = self.capture.detections[index], float(self.scores[index])
        label = get_class_name(score >= threshold)
        face = ScoredFace(
            detection.box, score, label, detection.frame, landmarks=detection.landmarks
        )
        has_box = detection.box_index is not None
        checks_quality = has_box or (self.capture.is_low_quality and self._is_largest(index))
        if checks_quality and detection.quality_failure:
            return replace(face, label="retry", reason=detection.quality_failure)
        return replace(face, ignored=not (has_box or self._is_recognizable(index)))

    def _describe_boxes(self, threshold: float) -> list[ScoredFace]:
        """Returns a face for each given box. Of several in one box, a face that is not live."""
        faces = [*self.capture.unmatched_faces]
        for index, detection in enumerate(self.capture.detections):
            box_index = detection.box_index
            if box_index is not None and faces[box_index].label in ("no_face", "live"):
                faces[box_index] = self._describe_face(index, threshold)
        return faces

    def decide(self, threshold: float) -> Prediction:
        capture = self.capture
        prediction = Prediction(capture.path, "retry", reason=capture.reason, threshold=threshold)
        if self.error:
            return replace(prediction, label="error", error=self.error, reason=None)
        if capture.selection.boxes is not None:
            return capture.selection.decide_boxes(prediction, self._describe_boxes(threshold))
        if not capture.detections:
            return prediction if capture.reason else replace(prediction, label="no_face")
        faces = [self._describe_face(index, threshold) for index in range(len(self.scores))]
        main_score, _ = self._lowest_scores
        faces.sort(key=lambda face: face.frame)
        prediction = replace(prediction, score=main_score, faces=faces)
        if self.decisive_score >= threshold:
            return replace(prediction, label="live")
        if main_score < threshold and not capture.is_low_quality:
            return replace(prediction, label="spoof", reason=None)
        return replace(prediction, reason=capture.reason or "several_faces")
