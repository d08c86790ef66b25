"""Combines the turns, the head's track and the passive model into one challenge's state."""

from collections.abc import Callable
from dataclasses import replace
from random import Random

import numpy as np

from fastk.errors import UserError
from fastk.runtime.challenge.continuity import HeadObservation, HeadTrack, normalize_box
from fastk.runtime.challenge.evidence import PassiveEvidence
from fastk.runtime.challenge.states import FACE_CAMERA, ChallengeFailure, ChallengeState
from fastk.runtime.challenge.turns import TurnSequence
from fastk.runtime.faces.detectors import WholeImage
from fastk.runtime.prediction.predictions import Prediction, ScoredFace
from fastk.runtime.prediction.predictor import Predictor
from fastk.runtime.prediction.selection import is_same_face

MIN_TURN_COUNT, MAX_TURN_COUNT = 4, 8
MAX_DURATION_SECONDS, MAX_FRAME_COUNT = 45, 1800  # from the first frame
NO_LANDMARKS_MESSAGE = (
    "A challenge needs five landmarks, and this model's face detector, {name}, gives none. "
    "Use a model whose protocol.crop.detector is YuNet."
)
PredictImage = Callable[[np.ndarray], Prediction]


class ChallengeSession:
    """The logic of one challenge, on RGB images. Its caller stores the reference image."""

    def __init__(self, predictor: Predictor, random: Random, turn_count: int) -> None:
        if not (isinstance(turn_count, int) and MIN_TURN_COUNT <= turn_count <= MAX_TURN_COUNT):
            raise UserError(
                f"turn_count is {turn_count!r:.40}; expected an integer from {MIN_TURN_COUNT} to "
                f"{MAX_TURN_COUNT}."
            )
        predictor.check_planes((), "A challenge")
        self._predictor, self._finder = predictor, predictor.batch_scorer.cropper.finder
        if self._finder.factory is WholeImage:
            raise UserError(NO_LANDMARKS_MESSAGE.format(name=WholeImage.__name__))
        self._turns, self._evidence = TurnSequence(random, turn_count), PassiveEvidence()
        self._track: HeadTrack | None = None  # from the first frame that the model can judge
        self._reference_face: ScoredFace | None = None
        self._start_time: float | None = None
        self._frame_count = 0
        self.state = ChallengeState(FACE_CAMERA, 0, turn_count)

    @property
    def has_started(self) -> bool:
        return self._start_time is not None

    def check_timeout(self, timestamp: float) -> None:
        """Ends the challenge if a time limit has passed by `timestamp`."""
        if self.state.label or self._start_time is None:
            return
        try:
            if self._track:
                self._track.check_timeout(timestamp)
            self._turns.check_timeout(timestamp)
        except ChallengeFailure as failure:
            self._set_final_state(failure.reason)
            return
        is_overdue = timestamp - self._start_time > MAX_DURATION_SECONDS
        if is_overdue or self._frame_count >= MAX_FRAME_COUNT:
            self._set_final_state(self._evidence.retry_reason or "timeout")

    def add_frame(self, image: np.ndarray, timestamp: float, predict: PredictImage) -> bool:
        """Updates `state`. Returns whether `image` replaces the reference image."""
        self.check_timeout(timestamp)
        if self.state.label:
            return False
        if self._start_time is None:
            self._start_time = timestamp
        self._frame_count += 1
        try:
            is_reference = self._process_frame(image, timestamp, predict)
        except ChallengeFailure as failure:
            self._set_final_state(failure.reason)
            return False
        instruction = self._turns.instruction
        if instruction == FACE_CAMERA:
            instruction = self._evidence.retry_reason or FACE_CAMERA
        self.state = ChallengeState(instruction, self._turns.completed_count, self.state.turn_count)
        if self._turns.is_complete:
            self._set_final_state(None)
        return is_reference

    def _process_frame(self, image: np.ndarray, timestamp: float, predict: PredictImage) -> bool:
        head, is_reference = self._observe_head(image), False
        is_tracked = self._track is None or self._track.add_frame(head, timestamp)
        if head is None or not is_tracked:
            return False
        if head.pose.is_frontal and self._evidence.is_due(timestamp):
            prediction = _require_face(predict(image), head, image)
            if is_reference := self._evidence.add_prediction(prediction, head.pose.yaw, timestamp):
                self._reference_face = prediction.faces[0]
        if self._track:
            self._turns.add_pose(self._track.pose_filter, timestamp, self._evidence.is_sufficient)
        elif self._evidence.has_scores:
            self._track = HeadTrack(head, timestamp)
        return is_reference

    def _observe_head(self, image: np.ndarray) -> HeadObservation | None:
        """Returns the largest face in the predictor's `roi`."""
        selection = self._predictor.face_selection
        face = next((f for f in self._finder(image) if selection.is_in_roi(f.box, image)), None)
        if face is None:
            return None
        if face.landmarks is None:
            raise UserError(NO_LANDMARKS_MESSAGE.format(name=self._finder.settings["type"]))
        return HeadObservation.from_face(image, face)

    def _set_final_state(self, reason: str | None) -> None:
        """Sets the final state. `reason` is None if every turn was completed."""
        score = self._evidence.compute_score()
        state = replace(self.state, instruction=FACE_CAMERA, score=score)
        if score is not None and score < self._predictor.threshold:
            self.state = replace(state, label="spoof", reason="low_score")
        elif reason or not self._reference_face:
            self.state = replace(state, label="retry", reason=reason or "low_score")
        else:
            self.state = replace(state, label="live", reference_face=self._reference_face)


def _require_face(prediction: Prediction, head: HeadObservation, image: np.ndarray) -> Prediction:
    """Returns `prediction`, or a retry if it judged another face than `head`."""
    faces = prediction.faces
    if faces and not is_same_face(head.box, normalize_box(faces[0].box, image)):
        return Prediction(None, "retry", reason="several_faces")
    return prediction
