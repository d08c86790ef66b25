"""The challenge's Python API."""

import secrets
from dataclasses import replace
from math import isfinite
from numbers import Real
from random import Random

import cv2
import numpy as np

from fastk.errors import UserError
from fastk.runtime.challenge.session import MIN_TURN_COUNT, ChallengeSession
from fastk.runtime.challenge.states import ChallengeState
from fastk.runtime.prediction.predictions import Prediction
from fastk.runtime.prediction.predictor import Predictor
from fastk.runtime.prediction.sources import expand_sources


class LivenessChallenge:
    """Asks one person for random head turns, while `predictor` judges their frontal frames.

    Create one for each attempt, and call `update` from one thread at a time.

    Args:
        predictor: Several challenges may share one. Its threshold, `roi` and `face_policy` apply.
        seed: For tests only, since it makes the instructions predictable.
        turn_count: From 4 to 8. Each further turn about halves a recording's chance of passing.
    """

    def __init__(
        self, predictor: Predictor, seed: int | None = None, turn_count: int = MIN_TURN_COUNT
    ) -> None:
        if not isinstance(predictor, Predictor):
            raise UserError(
                f"predictor is a {type(predictor).__name__}; expected fastk.Predictor(model)."
            )
        random = secrets.SystemRandom() if seed is None else Random(int(seed))
        self._predictor, self._session = predictor, ChallengeSession(predictor, random, turn_count)
        self._reference_image: np.ndarray | None = None
        self._last_timestamp = -np.inf

    @property
    def state(self) -> ChallengeState:
        """What the latest `update` returned. Before the first, it has the first instruction."""
        state = self._session.state
        return replace(state, reference_image=self._reference_image) if state else state

    def update(
        self, frame: np.ndarray, timestamp: float, channels: str | None = None
    ) -> ChallengeState:
        """Takes the camera's next frame. Once the challenge has ended, its state never changes.

        Args:
            frame: uint8 [height, width, 3], upright and not mirrored; at least 5 each second.
            timestamp: In seconds, on a clock that the person cannot set: `time.monotonic()`.
            channels: "rgb", or "bgr" if `frame` comes from OpenCV.
        """
        if self._session.state.label:
            return self.state
        if not isinstance(frame, np.ndarray):
            raise UserError(
                f"frame is a {type(frame).__name__}; expected a uint8 array [height, width, 3]."
            )
        (image,) = expand_sources(frame, channels)
        assert isinstance(image, np.ndarray)
        self._check_timestamp(timestamp)
        self._last_timestamp = float(timestamp)
        if self._session.add_frame(image, self._last_timestamp, self._predict_image):
            is_bgr = channels == "bgr"
            self._reference_image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if is_bgr else image
        if self._session.state.label not in (None, "live"):
            self._reference_image = None
        return self.state

    def _check_timestamp(self, timestamp: object) -> None:
        if not (isinstance(timestamp, Real) and isfinite(timestamp)):
            raise UserError(f"timestamp is {timestamp!r:.40}; expected a number of seconds.")
        if timestamp < self._last_timestamp:
            raise UserError(
                f"timestamp is {timestamp}, before the previous frame's {self._last_timestamp}. "
                "Give the frames in order, with time.monotonic()."
            )

    def _predict_image(self, image: np.ndarray) -> Prediction:
        return self._predictor.build_prediction(self._predictor.batch_scorer.score_source(image))
