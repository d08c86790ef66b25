"""The error rates of a calibration on its own captures, and how little they may prove."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import exp, fsum, lgamma, log, log1p

from fastk.runtime.media.discovery import is_video
from fastk.runtime.thresholds import OperatingPoint
from fastk.runtime.validation_scores import ScoredSamples, ScoreGroup, group_scores

CONFIDENCE = 0.95
BISECTION_STEP_COUNT = 40
MIN_SUBJECT_COUNT = 10
MAX_OTHER_RATE = 0.2  # of the class that did not set the threshold; a higher one gets a note


@dataclass(frozen=True)
class ErrorCount:
    """The errors of the live class or of one species. A file with no score is rejected."""

    errors: int
    total: int
    no_score: int

    def __str__(self) -> str:
        text = f"{self.errors / self.total:.1%} ({self.errors} of {self.total})"
        return f"{text}; {self.no_score} with no score count as rejected" if self.no_score else text


def count_errors(group: ScoreGroup, threshold: float, is_live: bool) -> ErrorCount:
    total = len(group.scores) + group.unscored_count
    accepted_count = sum(score >= threshold for score in group.scores)
    error_count = total - accepted_count if is_live else accepted_count
    return ErrorCount(error_count, total, group.unscored_count)


def compute_upper_bound(error_count: int, total: int) -> float:
    """Returns the one-sided Clopper-Pearson bound of a rate, without SciPy."""
    log_coefficients = [
        lgamma(total + 1) - lgamma(count + 1) - lgamma(total - count + 1)
        for count in range(error_count + 1)
    ]
    low, high = 0.0, 1.0
    for _ in range(BISECTION_STEP_COUNT):
        rate = (low + high) / 2
        probability = fsum(
            exp(coefficient + count * log(rate) + (total - count) * log1p(-rate))
            for count, coefficient in enumerate(log_coefficients)
        )
        low, high = (rate, high) if probability > 1 - CONFIDENCE else (low, rate)
    return high


def compute_rate_bound(samples: ScoredSamples, point: OperatingPoint) -> tuple[float, int]:
    """Returns the upper bound of the requested rate on new captures, and the clips behind it.

    The threshold is an order statistic, so its true rate has the binomial bound of the errors
    that it allows. Of several species, the one with the highest bound is returned.
    """
    live_group, groups_by_species = group_scores(samples)
    groups = [*groups_by_species.values()] if point.apcer else [live_group]
    rate = point.apcer or point.bpcer or 0
    return max(
        (compute_upper_bound(group.count_allowed_errors(rate), len(group.clips)), len(group.clips))
        for group in groups
    )


def describe_limitations(
    samples: ScoredSamples, point: OperatingPoint, threshold: float
) -> Iterator[str]:
    """Yields a note on each reason that new captures may get other rates."""
    name, other_name = ("APCER", "BPCER") if point.apcer else ("BPCER", "APCER")
    bound, clip_count = compute_rate_bound(samples, point)
    yield (
        f"With {clip_count} clips or photos, the {name} of new captures like these is at most "
        f"{bound:.1%}, at {CONFIDENCE:.0%} confidence."
    )
    deciding_samples = [sample for sample, _ in samples if sample.live == bool(point.bpcer)]
    if any(not (sample.video or is_video(sample.path)) for sample in deciding_samples):
        yield (
            "That counts each image with no `video` as independent. If some are frames of one "
            "clip, the rate can be much higher: name their `video` in a manifest."
        )
    subject_count = len({sample.subject for sample in deciding_samples} - {""})
    if 0 < subject_count < MIN_SUBJECT_COUNT:
        yield (
            f"The captures that set the threshold name {subject_count} subjects. With fewer than "
            f"{MIN_SUBJECT_COUNT}, the bound does not hold for other people."
        )
    live_group, groups_by_species = group_scores(samples)
    if groups_by_species:
        names = ", ".join(map(repr, groups_by_species))
        yield f"The attack species are {names}. Any other may be accepted far more often."
    other_groups = [live_group] if point.apcer else [*groups_by_species.values()]
    counts = [count_errors(group, threshold, bool(point.apcer)) for group in other_groups]
    rates = [count.errors / count.total for count in counts if count.total]
    if not rates:
        missing_class = "live capture" if point.apcer else "attack"
        yield f"There is no {missing_class} in the data, so the {other_name} is unknown."
    elif max(rates) > MAX_OTHER_RATE:
        yield (
            f"Warning: {other_name} is {max(rates):.0%} at this threshold. Request a higher "
            f"{name}, or improve the model with `fastk adapt`."
        )
