"""Collects the passive model's predictions on the frontal frames of a challenge."""

from collections import deque
from math import inf

import numpy as np

from fastk.runtime.challenge.pose import MAX_FRONTAL_YAW
from fastk.runtime.prediction.captures import find_majority_failure
from fastk.runtime.prediction.decision import iterate_criteria
from fastk.runtime.prediction.predictions import Prediction

# The model costs over ten times as much as the face detector, so it does not judge every frame.
PREDICTION_INTERVAL_SECONDS = 0.55
INITIAL_INTERVAL_SECONDS = 0.25  # from the first score until there are MIN_SCORE_COUNT
MIN_SCORE_COUNT = 3
RECENT_PREDICTION_COUNT = 3  # whose majority sets `retry_reason`
MAX_REFERENCE_YAW = MAX_FRONTAL_YAW / 2  # a frame within it is preferred to any other


class PassiveEvidence:
    def __init__(self) -> None:
        self._scores: list[float] = []
        self._reasons: deque[str | None] = deque(maxlen=RECENT_PREDICTION_COUNT)
        self._prediction_time = -inf
        self._best_rank = (False, -inf)
        self._is_latest_judged = False

    def is_due(self, timestamp: float) -> bool:
        is_initial = 0 < len(self._scores) < MIN_SCORE_COUNT
        interval_seconds = INITIAL_INTERVAL_SECONDS if is_initial else PREDICTION_INTERVAL_SECONDS
        return timestamp - self._prediction_time >= interval_seconds

    def add_prediction(self, prediction: Prediction, yaw: float, timestamp: float) -> bool:
        """Returns whether this is the best live frame so far."""
        self._prediction_time = timestamp
        self._reasons.append(prediction.reason)
        self._is_latest_judged = prediction.label in ("live", "spoof")
        if not self._is_latest_judged or prediction.score is None:
            return False
        self._scores.append(prediction.score)
        rank = abs(yaw) <= MAX_REFERENCE_YAW, prediction.score
        if is_best := prediction.live and rank > self._best_rank:
            self._best_rank = rank
        return is_best

    @property
    def has_scores(self) -> bool:
        return bool(self._scores)

    @property
    def retry_reason(self) -> str | None:
        """What the person must correct before the next instruction."""
        return find_majority_failure(self._reasons)

    @property
    def is_sufficient(self) -> bool:
        """Whether there is a score, and the latest frontal frame is part of it."""
        has_score = len(self._scores) >= MIN_SCORE_COUNT
        return has_score and self._is_latest_judged and self.retry_reason is None

    def compute_score(self) -> float | None:
        """Returns the score of the judged frames, as of one face in a clip."""
        if len(self._scores) < MIN_SCORE_COUNT:
            return None
        criteria = iterate_criteria(np.array(self._scores), [*range(len(self._scores))])
        return min(score for score, _ in criteria)
