"""Confidence intervals of HTER, by a bootstrap over subjects at fixed thresholds.

Percentile intervals are too narrow with few subjects or few errors, and have zero width with no
errors. So the bootstrap only estimates the variance. The interval is then the exact binomial one
for the effective sample size that this variance implies (Korn and Graubard, 1998).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from fastk.evaluation.origins import Origins, factorize

REPLICATE_COUNT = 2000
MAX_UNIT_COUNT = 200  # per stratum; more are resampled in groups, which preserves the variance
HAS_LIVE, HAS_SPOOF = 1, 2  # bit flags of a unit's stratum
ErrorTerm = tuple[Origins, np.ndarray]  # a value for each sample; the classes' means are averaged


@dataclass(frozen=True)
class Difference:
    """A difference of two rates, with its 95% interval and p-value where they exist."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None


class BootstrapWeights(NamedTuple):
    """The resampling weights that several test sets share."""

    weights: np.ndarray  # [REPLICATE_COUNT, columns]; a column is a unit or a group of units
    sample_columns: list[np.ndarray]  # for each test set, the column of each sample, [N]
    degrees_of_freedom: int  # 0 if the variance cannot be estimated
    counts: np.ndarray  # the integer draws that `weights` scales, of the same shape


def _import_special() -> Any:
    """Imports scipy.special on first use, since it is slow to import."""
    return import_module("scipy.special")


def _index_shared_units(test_sets: Sequence[Origins]) -> list[np.ndarray]:
    """Returns each test set's unit indices, [N], in one numbering for all sets."""
    if len(test_sets) == 1:
        return [test_sets[0].units]
    _, indices = factorize(name for origins in test_sets for name in origins.unit_names)
    offsets = np.cumsum([len(origins.unit_names) for origins in test_sets[:-1]])
    mappings = np.split(indices, offsets)
    return [mapping[origins.units] for mapping, origins in zip(mappings, test_sets, strict=True)]


@lru_cache(maxsize=16)
def draw_weights(test_sets: tuple[Origins, ...]) -> BootstrapWeights:
    """Resamples the units of `test_sets` jointly.

    Units with only live samples, only attacks, and both are separate strata, so that every
    replicate has both classes.
    """
    units_by_set = _index_shared_units(test_sets)
    strata = np.zeros(max(units.max() for units in units_by_set) + 1, int)
    for units, origins in zip(units_by_set, test_sets, strict=True):
        strata[units[origins.live]] |= HAS_LIVE
        strata[units[~origins.live]] |= HAS_SPOOF

    rng = np.random.default_rng(0)
    unit_columns = np.zeros_like(strata)
    blocks: list[np.ndarray] = []
    count_blocks = []
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        column_count = min(len(members), MAX_UNIT_COUNT)
        first_column = sum(block.shape[1] for block in blocks)
        unit_columns[members] = first_column + rng.permutation(len(members)) % column_count
        # Drawing n - 1 of n units removes the bias of the variance (Rao and Wu).
        draw_count = max(column_count - 1, 1)
        counts = rng.multinomial(draw_count, [1 / column_count] * column_count, REPLICATE_COUNT)
        count_blocks.append(counts.astype(np.int16))
        blocks.append(counts * column_count / draw_count)

    degrees_of_freedom = sum(block.shape[1] - 1 for block in blocks)
    # A class with one unit has an unknown variance, regardless of the other class's unit count.
    class_unit_counts = np.max([origins.units_per_class for origins in test_sets], axis=0)
    if class_unit_counts.min() <= 1:
        degrees_of_freedom = 0
    sample_columns = [unit_columns[units] for units in units_by_set]
    return BootstrapWeights(
        np.hstack(blocks), sample_columns, degrees_of_freedom, np.hstack(count_blocks)
    )


def has_interval(origins: Origins) -> bool:
    """Whether each class has enough independent units for an interval."""
    return draw_weights((origins,)).degrees_of_freedom > 0


def _estimate_sum(terms: Sequence[ErrorTerm]) -> tuple[float, float, int]:
    """Returns the sum of the terms, its variance, and the variance's degrees of freedom."""
    totals: dict[Origins, np.ndarray] = {}
    for origins, values in terms:
        totals[origins] = totals.get(origins, 0) + values
    weights, sample_columns, degrees_of_freedom, _ = draw_weights(tuple(totals))
    estimate = 0.0
    replicates = np.zeros(REPLICATE_COUNT)
    for (origins, values), columns in zip(totals.items(), sample_columns, strict=True):
        for class_mask in (origins.live, ~origins.live):
            sums = np.bincount(columns[class_mask], values[class_mask], weights.shape[1])
            counts = np.bincount(columns[class_mask], minlength=weights.shape[1])
            mean = sums.sum() / counts.sum()
            replicate_sizes = weights @ counts  # 0 if a replicate has no unit of a small fold
            replicate_means = weights @ sums / replicate_sizes.clip(min=1e-9)
            replicates += np.where(replicate_sizes, replicate_means, mean) / 2
            estimate += float(mean) / 2
    return estimate, float(replicates.var()), degrees_of_freedom


def compute_interval(terms: Sequence[ErrorTerm]) -> tuple[float, float] | None:
    """Returns the 95% interval of an error rate, or None if there are too few subjects.

    Args:
        terms: For each run, its samples' origins and their weighted errors, [N]. The rate is the
            sum over the terms of the mean of the two classes' means.
    """
    rate, variance, degrees_of_freedom = _estimate_sum(terms)
    if not degrees_of_freedom:
        return None
    rate = min(rate, 1)
    live_count, spoof_count = terms[0][0].clips_per_class
    # The upper bound of the effective sample size: that of independent clips.
    sample_size = 4 * live_count * spoof_count / (live_count + spoof_count)
    return compute_binomial_interval(rate, variance, sample_size, degrees_of_freedom)


def compute_binomial_interval(
    rate: float, variance: float, sample_size: float, degrees_of_freedom: float
) -> tuple[float, float]:
    """Returns the 95% interval for the effective sample size, which is at most `sample_size`."""
    if variance > 1e-15:
        sample_size = min(sample_size, rate * (1 - rate) / variance)
    special = _import_special()
    sample_size *= float(special.ndtri(0.975) / special.stdtrit(degrees_of_freedom, 0.975)) ** 2
    error_count = rate * sample_size
    correct_count = (1 - rate) * sample_size
    low = special.betaincinv(error_count, correct_count + 1, 0.025) if error_count else 0.0
    high = special.betaincinv(error_count + 1, correct_count, 0.975) if correct_count else 1.0
    return float(low), float(high)


def compute_difference(terms: Sequence[ErrorTerm], seed_variance: float = 0) -> Difference:
    """Estimates a paired difference of error rates: each replicate uses the same subjects for all.

    There is no interval if the subjects are so few that it would extend beyond -1 or 1.

    Args:
        terms: As for `compute_interval`, with negative weights for the runs to subtract.
        seed_variance: The variance between seeds, which is added to the bootstrap's.
    """
    value, variance, degrees_of_freedom = _estimate_sum(terms)
    if not degrees_of_freedom:
        return Difference(value)
    test_sets = [origins for origins, _ in terms]
    return build_difference(value, variance, seed_variance, degrees_of_freedom, test_sets)


def build_difference(
    value: float,
    variance: float,
    seed_variance: float,
    degrees_of_freedom: int,
    rate_test_sets: Sequence[Origins],
) -> Difference:
    """Adds a t interval and a p-value to the difference `value`.

    Args:
        value: The difference.
        variance: Its variance over bootstrap samples of subjects.
        seed_variance: Its variance between seeds.
        degrees_of_freedom: Of `variance`.
        rate_test_sets: The test sets, if the metric lies between 0 and 1. Otherwise empty.
    """
    if rate_test_sets:
        # Methods that agree on every clip have zero variance. Floor it at the effect of one error.
        single_error_rate = 0.5 / max(min(origins.clips_per_class) for origins in rate_test_sets)
        variance = max(variance, single_error_rate**2)
    deviation = (variance + seed_variance) ** 0.5
    special = _import_special()
    half_width = float(special.stdtrit(degrees_of_freedom, 0.975)) * deviation
    if not deviation or (rate_test_sets and abs(value) + half_width > 1):
        return Difference(value)
    p_value = 2 * float(special.stdtr(degrees_of_freedom, -abs(value) / deviation))
    return Difference(value, value - half_width, value + half_width, p_value)
