"""The paired comparison of two rows' metrics, on the same subjects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from fastk.errors import UserError, suggest_name
from fastk.evaluation.evaluators import STANDARD_METRICS, Metrics, compute_standard_metrics
from fastk.evaluation.intervals import Difference, compute_difference
from fastk.evaluation.metrics import Scores
from fastk.evaluation.paired_metrics import MetricTerm, compute_metric_differences
from fastk.registry import EVALUATORS
from fastk.reporting.grouping import group_by
from fastk.reporting.runs import SCORE_FILES, RunRecord
from fastk.reporting.tables.grid import MEAN_HEADING
from fastk.reporting.tables.ranking import has_too_many_unscored
from fastk.reporting.tables.table import ResultCell, ResultRow, ResultTable

REASONS = {  # why a difference has no value or no interval
    "one_row": "No difference: only one of the rows has this result.",
    "other_samples": "No difference: the rows were not tested on the same samples.",
    "unscored": "No difference: too many samples of a row have no score.",
    "few_subjects": "No interval: there are too few known subjects or clips to bound it.",
    "no_value": "No difference: a row has no value of this metric.",
    "no_evaluator": "No interval: the metric's evaluator is not loaded. Load it with --import.",
    "no_variance": "No interval: the difference is the same for every draw of subjects.",
}
Estimate = tuple[Difference, str | None]  # with a key of REASONS


@dataclass(frozen=True)
class PairedResult:
    target: str
    selection: str
    metric: str
    difference: Difference
    reason: str | None  # a key of REASONS


@dataclass(frozen=True)
class Comparison:
    """The first row's metrics minus the second's."""

    first_label: str
    second_label: str
    results: list[PairedResult]


def _estimate_seed_variance(cell: ResultCell, selection: str, metric: str) -> float:
    """Estimates the variance of the cell's mean of `metric` from its seeds."""
    seed_groups = group_by(cell.runs, lambda run: run.seed)
    means = [fmean(ResultCell(runs).get_values(selection, metric)) for runs in seed_groups]
    return variance(means) / len(means) if len(means) > 1 else 0


def _list_plugin_configs(run: RunRecord) -> list[Mapping[str, Any]]:
    return [config for config in (run.config.get("evaluators") or {}).values() if config]


def _has_loaded_evaluators(run: RunRecord) -> bool:
    return all(config["type"] in EVALUATORS.list_names() for config in _list_plugin_configs(run))


def _make_metric_term(
    run: RunRecord, selection: str, metrics: Sequence[str], weight: float
) -> MetricTerm:
    threshold = run.reported[selection]["threshold"]
    standard_names = [name for name in metrics if name in STANDARD_METRICS]
    needs_plugins = len(standard_names) < len(metrics)
    plugins = [*map(EVALUATORS.build, _list_plugin_configs(run))] if needs_plugins else []

    def compute_metrics(scores: Scores) -> Metrics:
        values = compute_standard_metrics(standard_names, scores, threshold)
        for plugin in plugins:
            values |= plugin.evaluate(scores, threshold)
        return values

    return MetricTerm(run.load_scores(selection), compute_metrics, weight)


def _estimate_differences(
    pairs: Sequence[Sequence[ResultCell]], selection: str, metrics: Sequence[str]
) -> dict[str, Estimate]:
    """Returns each metric's mean difference over `pairs`, which has two cells for each target."""
    weighted_cells = [
        (cell, sign / len(pairs))
        for pair in pairs
        for cell, sign in zip(pair, (1, -1), strict=True)
    ]
    can_run_plugins = all(
        _has_loaded_evaluators(run) for cell, _ in weighted_cells for run in cell.runs
    )
    estimates: dict[str, Estimate] = {}
    values, seed_variances = {}, {}
    for metric in metrics:
        if any(None in cell.get_values(selection, metric) for cell, _ in weighted_cells):
            estimates[metric] = Difference(), "no_value"
            continue
        value = sum(
            weight * fmean(cell.get_values(selection, metric)) for cell, weight in weighted_cells
        )
        if metric not in STANDARD_METRICS and not can_run_plugins:
            estimates[metric] = Difference(value), "no_evaluator"
            continue
        values[metric] = value
        seed_variances[metric] = sum(
            weight**2 * _estimate_seed_variance(cell, selection, metric)
            for cell, weight in weighted_cells
        )

    del values["hter"]
    error_terms = [
        term for cell, weight in weighted_cells for term in cell.make_error_terms(selection, weight)
    ]
    differences = {"hter": compute_difference(error_terms, seed_variances["hter"])}
    metric_terms = [
        _make_metric_term(run, selection, [*values], weight / len(cell.runs))
        for cell, weight in weighted_cells
        for run in cell.runs
    ]
    differences |= compute_metric_differences(
        metric_terms, values, seed_variances, [*STANDARD_METRICS]
    )
    for metric, difference in differences.items():
        is_bounded = metric not in STANDARD_METRICS and differences["hter"].p is not None
        reason = "no_variance" if is_bounded else "few_subjects"
        estimates[metric] = difference, reason if difference.p is None else None
    return {metric: estimates[metric] for metric in metrics}


def _find_unpaired_reason(table: ResultTable, cells: Sequence[ResultCell]) -> str | None:
    if len(cells) == 1:
        return "one_row"
    if any(has_too_many_unscored(table, cell) for cell in cells):
        return "unscored"
    return "other_samples" if cells[0].test_fingerprints != cells[1].test_fingerprints else None


def _iter_results(
    table: ResultTable, rows: Sequence[ResultRow], selection: str, metrics: Sequence[str]
) -> Iterator[PairedResult]:
    """Yields the results of each target that a row has, and of their mean if all are paired."""
    pairs = []
    unbounded_metrics: dict[str, str] = {}  # with the reason of the first such target
    for target in table.targets:
        cells = [cell for row in rows if (cell := row.get_cell(target, selection))]
        if not cells:
            continue
        if reason := _find_unpaired_reason(table, cells):
            for metric in metrics:
                yield PairedResult(target, selection, metric, Difference(), reason)
            continue
        pairs.append(cells)
        for metric, estimate in _estimate_differences([cells], selection, metrics).items():
            result = PairedResult(target, selection, metric, *estimate)
            if result.reason:
                unbounded_metrics.setdefault(metric, result.reason)
            yield result
    # Columns that differ in their modalities share their samples, and so are not independent.
    subsets = {run.modalities for run in table.runs}
    if len(pairs) == len(table.targets) > 1 and len(subsets) == 1:
        for metric, estimate in _estimate_differences(pairs, selection, metrics).items():
            if metric in unbounded_metrics:  # an unknown variance is not zero
                estimate = Difference(estimate[0].value), estimate[1] or unbounded_metrics[metric]
            yield PairedResult(MEAN_HEADING, selection, metric, *estimate)


def _compare_pair(
    table: ResultTable, rows: Sequence[ResultRow], metrics: Sequence[str]
) -> Comparison | None:
    """Returns None if the two `rows` have no target in common."""
    results: list[PairedResult] = []
    for selection in dict.fromkeys([*rows[0].selections, *rows[1].selections]):
        if selection in SCORE_FILES:
            results += _iter_results(table, rows, selection, metrics)
    if all(result.reason == "one_row" for result in results):
        return None
    return Comparison(rows[0].label, rows[1].label, results)


def compare_rows(
    tables: Sequence[ResultTable], labels: Sequence[str] = (), metrics: Sequence[str] = ()
) -> list[Comparison | None]:
    """For each table, compares the two rows in `labels`, or else its only two rows, if any.

    HTER is compared, and each of `metrics`.
    """
    metrics = [*dict.fromkeys(["hter", *metrics])]
    known_labels = {row.label for table in tables for row in table.rows}
    for label in labels:
        if label not in known_labels:
            raise UserError(f"No row is named '{label}'. {suggest_name(label, known_labels)}")
    comparisons = []
    for table in tables:
        named_rows = [row for label in labels for row in table.rows if row.label == label]
        rows = named_rows if labels else table.rows
        comparisons.append(_compare_pair(table, rows, metrics) if len(rows) == 2 else None)
    if labels and not any(comparisons):
        raise UserError(
            f"--compare: the rows '{labels[0]}' and '{labels[1]}' have no target in common."
        )
    return comparisons
