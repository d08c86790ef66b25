"""Paired differences of any metric, by recomputing it on bootstrap samples of subjects.

HTER is a mean over samples, so `intervals.compute_difference` handles it without recomputing.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastk.errors import UserError
from fastk.evaluation.intervals import Difference, build_difference, draw_weights
from fastk.evaluation.metrics import Scores

REPLICATE_COUNT = 200  # gives the standard error to about 5%


class MetricTerm(NamedTuple):
    """One run's part in a difference, which is the sum of `weight` times the metric."""

    scores: Scores
    compute_metrics: Callable[[Scores], Mapping[str, float | None]]  # at the run's threshold
    weight: float


def _compute_replicates(
    term: MetricTerm, names: Sequence[str], counts: np.ndarray, sample_columns: np.ndarray
) -> np.ndarray:
    """Returns the term's deviations from its estimates, [replicates, len(names)].

    Args:
        term: The run.
        names: The metrics.
        counts: How often each column of subjects is drawn, [replicates, columns].
        sample_columns: The column of each of the run's samples, [N].
    """

    def compute_values(scores: Scores) -> np.ndarray:
        metrics = term.compute_metrics(scores)
        return np.array([metrics.get(name) for name in names], float)

    estimates = compute_values(term.scores)
    order = np.argsort(term.scores.values)  # sorted scores are quicker to sort again
    ordered_columns = sample_columns[order]
    deviations = np.zeros((len(counts), len(names)))
    for index, column_counts in enumerate(counts):
        try:
            resampled = term.scores.select_samples(order.repeat(column_counts[ordered_columns]))
        except UserError:  # the replicate drew no scored sample of one class of a small fold
            continue
        deviations[index] = compute_values(resampled) - estimates
    return np.nan_to_num(deviations)


def compute_metric_differences(
    terms: Sequence[MetricTerm],
    values: Mapping[str, float],
    seed_variances: Mapping[str, float],
    rate_names: Sequence[str],
) -> dict[str, Difference]:
    """Adds an interval and a p-value to each difference in `values`, which is keyed by metric.

    Args:
        terms: The runs, with negative weights for those to subtract.
        values: The differences, from the metrics that the runs stored.
        seed_variances: By metric, the variance between seeds, which is added to the bootstrap's.
        rate_names: The metrics that lie between 0 and 1.
    """
    test_sets = tuple(dict.fromkeys(term.scores.origins for term in terms))
    bootstrap = draw_weights(test_sets)
    if not (values and bootstrap.degrees_of_freedom):
        return {name: Difference(value) for name, value in values.items()}
    columns = dict(zip(test_sets, bootstrap.sample_columns, strict=True))
    counts = bootstrap.counts[:REPLICATE_COUNT]
    replicates = [
        term.weight * _compute_replicates(term, [*values], counts, columns[term.scores.origins])
        for term in terms
    ]
    variances = np.sum(replicates, axis=0).var(axis=0).tolist()
    return {
        name: build_difference(
            value,
            variance,
            seed_variances[name],
            bootstrap.degrees_of_freedom,
            test_sets if name in rate_names else (),
        )
        for (name, value), variance in zip(values.items(), variances, strict=True)
    }
