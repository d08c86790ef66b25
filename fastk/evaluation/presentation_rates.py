"""The rates of ISO/IEC 30107-3 for each attack species, with their counts and 95% intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from more_itertools import map_reduce

from fastk.evaluation.intervals import compute_binomial_interval
from fastk.evaluation.origins import factorize
from fastk.runtime.validation_scores import UNNAMED_SPECIES, get_clip_key
from fastk.structures import Sample


@dataclass(frozen=True)
class Rate:
    """A count of presentations out of `total`, and the 95% interval of that fraction.

    The interval treats `unit_count` subjects or clips as independent.
    """

    count: int
    total: int
    low: float
    high: float
    unit: Literal["subject", "clip"]
    unit_count: int

    @property
    def value(self) -> float:
        return self.count / self.total


@dataclass(frozen=True)
class GroupRates:
    """The rates of the bona fide presentations, or of one attack species.

    Attributes:
        error: APCER or BPCER, of all presentations. A non-response counts as a rejection.
        non_response: APNRR or BPNRR.
        error_among_responses: The same as `error`, without non-responses. None if all are.
    """

    error: Rate
    non_response: Rate
    error_among_responses: Rate | None


def estimate_rate(samples: Sequence[Sample], is_counted: np.ndarray) -> Rate:
    """Returns the fraction of N samples that the mask `is_counted`, [N], selects.

    The variance is between subjects if two or more are named, and otherwise between clips.
    """
    clip_keys = [*map(get_clip_key, samples)]
    subjects = [sample.subject.casefold() for sample in samples]
    has_subjects = len({*subjects} - {""}) > 1
    unit_keys = clip_keys
    if has_subjects:
        unit_keys = [subject or clip for subject, clip in zip(subjects, clip_keys, strict=True)]
    names, units = factorize(unit_keys)
    unit_count, count, total = len(names), int(is_counted.sum()), len(samples)
    variance, degrees_of_freedom = 0.0, np.inf  # independent samples have the exact interval
    if 1 < unit_count < total:
        residuals = np.bincount(units, is_counted - count / total)
        variance = float(residuals @ residuals) / total**2 * unit_count / (unit_count - 1)
        degrees_of_freedom = unit_count - 1
    bounds = compute_binomial_interval(
        count / total, variance, len({*clip_keys}), degrees_of_freedom
    )
    return Rate(count, total, *bounds, "subject" if has_subjects else "clip", unit_count)


def compute_group_rates(
    samples: Sequence[Sample], is_accepted: np.ndarray, has_response: np.ndarray
) -> tuple[GroupRates, dict[str, GroupRates]]:
    """Returns the bona fide rates and those of each species, of N samples and two masks, [N]."""
    is_error = is_accepted != [sample.live for sample in samples]

    def estimate_rows(rows: list[int], is_counted: np.ndarray) -> Rate:
        return estimate_rate([samples[row] for row in rows], is_counted[rows])

    def compute_rates(rows: list[int]) -> GroupRates:
        response_rows = [row for row in rows if has_response[row]]
        return GroupRates(
            estimate_rows(rows, is_error),
            estimate_rows(rows, ~has_response),
            estimate_rows(response_rows, is_error) if response_rows else None,
        )

    live_rows = [row for row, sample in enumerate(samples) if sample.live]
    attack_rows = (row for row, sample in enumerate(samples) if not sample.live)
    rows_by_species = map_reduce(attack_rows, lambda row: samples[row].attack or UNNAMED_SPECIES)
    return compute_rates(live_rows), {
        name: compute_rates(rows) for name, rows in sorted(rows_by_species.items())
    }
