"""Selects a model's threshold for a target error rate, from labelled scores."""

from dataclasses import dataclass
from math import isfinite
from typing import TYPE_CHECKING

import numpy as np

from fastk.errors import UserError
from fastk.runtime.validation_scores import (
    ScoredSamples,
    ScoreGroup,
    group_scores,
    read_scored_samples,
)

if TYPE_CHECKING:
    from fastk.runtime.model import Model


def find_lowest_threshold(sorted_scores: np.ndarray, accepted_count: int) -> float:
    """Returns the lowest threshold, in the scores' dtype, that accepts at most that many."""
    if accepted_count >= len(sorted_scores):
        return -np.inf
    highest_rejected = sorted_scores[-accepted_count - 1]
    return float(np.nextafter(highest_rejected, sorted_scores.dtype.type(np.inf)))


def _count_allowed_scores(group: ScoreGroup, rate: float, rate_name: str, description: str) -> int:
    """Returns how many of the group's scores may be errors. Raises if it has too few clips."""
    group.require_enough_clips(rate, rate_name, description)
    return group.count_allowed_errors(rate) * len(group.scores) // len(group.clips)


def select_apcer_threshold(samples: ScoredSamples, rate: float) -> float:
    """Returns the lowest threshold that holds every attack species to `rate`."""
    _, groups_by_species = group_scores(samples)
    if not groups_by_species:
        ScoreGroup().require_enough_clips(rate, "APCER", "attacks")
    thresholds = []
    # The smallest first, so that an error names the rate that every species supports.
    for species, group in sorted(groups_by_species.items(), key=lambda item: len(item[1].clips)):
        error_count = _count_allowed_scores(group, rate, "APCER", f"attacks of species {species!r}")
        # Scores are float32, and a caller may compare the threshold in that precision.
        sorted_scores = np.sort(np.array(group.scores, np.float32))
        thresholds.append(find_lowest_threshold(sorted_scores, error_count))
    return max(thresholds)


def select_bpcer_threshold(samples: ScoredSamples, rate: float) -> float:
    """Returns the highest threshold that holds the live samples that show a face to `rate`."""
    group, _ = group_scores(samples)
    return sorted(group.scores)[_count_allowed_scores(group, rate, "BPCER", "live samples")]


def describe_threshold_change(threshold: float, origin: str, previous_threshold: float) -> str:
    note = f"The threshold is {threshold:.4g}, {origin}, in place of {previous_threshold:.4g}."
    if threshold < previous_threshold:
        note += " A lower threshold accepts more attacks."
    return note


@dataclass(frozen=True)
class OperatingPoint:
    """A threshold, or the error rate that it should give. With none, the model keeps its own."""

    threshold: float | None = None
    apcer: float | None = None
    bpcer: float | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.threshold, self.apcer, self.bpcer)) > 1:
            raise UserError("Give only one of threshold, apcer and bpcer: each fixes the others.")
        if self.threshold is not None and not isfinite(self.threshold):
            raise UserError(f"A threshold is a finite number, not {self.threshold}.")
        for rate in (self.apcer, self.bpcer):
            if rate is not None and not 0 < rate < 1:
                raise UserError(f"A rate lies between 0 and 1, as in 0.01 for 1%; not {rate:g}.")

    @property
    def selection(self) -> str:
        """The requested rate, such as "apcer=0.05"."""
        return f"apcer={self.apcer:g}" if self.apcer else f"bpcer={self.bpcer:g}"

    def describe_rate(self) -> str:
        """Returns the requested rate, such as "APCER 5%"."""
        rate = self.apcer or self.bpcer or 0
        return f"{'APCER' if self.apcer else 'BPCER'} {100 * rate:g}%"

    def select_threshold(self, samples: ScoredSamples) -> float:
        """Returns the threshold that gives the requested rate on `samples`."""
        if self.apcer:
            return select_apcer_threshold(samples, self.apcer)
        assert self.bpcer
        return select_bpcer_threshold(samples, self.bpcer)

    def apply_to(self, model: Model) -> None:
        """Sets the model's `threshold`, `selection` and `threshold_notes`."""
        if self.threshold is not None:
            threshold, selection, origin = float(self.threshold), "given", "as given"
        elif self.apcer or self.bpcer:
            if not (file := model.validation_scores):
                raise UserError(
                    "This model has no validation scores to set a threshold from. Run "
                    "`fastk calibrate` on your own captures."
                )
            samples = read_scored_samples(file)
            try:
                threshold = self.select_threshold(samples)
            except UserError as error:
                raise UserError(f"Too few validation scores: {error}") from None
            selection = self.selection
            origin = f"for {self.describe_rate()} on the validation scores"
        else:
            return
        note = describe_threshold_change(threshold, origin, model.threshold)
        model.threshold, model.selection, model.threshold_notes = threshold, selection, [note]
