"""The grids beside the main one: validation metrics, intervals and the paired comparison."""

from dataclasses import replace

from fastk.evaluation.intervals import Difference
from fastk.evaluation.reliability import COVERAGE_KINDS
from fastk.evaluation.summary import METRIC_HEADINGS, format_interval, format_metric, merge_messages
from fastk.reporting.runs import SCORE_FILES
from fastk.reporting.tables.comparison import REASONS, Comparison
from fastk.reporting.tables.grid import Column, Grid, GridCell, GridRow
from fastk.reporting.tables.hyperparameters import Candidates
from fastk.reporting.tables.notes import CHOICE_NOTE, describe_caveats
from fastk.reporting.tables.table import ResultRow, ResultTable

VALIDATION_HEADINGS = ("EER", "AUC", "Loss")
INTERVAL_NOTE = (
    "Intervals are of the mean over these runs, at their thresholds. The bootstrap draws subjects; "
    "clips or files where the data names none."
)
COMPARISON_NOTE = (
    "Both use the same bootstrap draws of subjects. The variance between seeds is included. "
    "The p-values are not adjusted for the number of comparisons."
)


def _format_validation_cells(row: ResultRow, target: str, candidates: Candidates) -> list[GridCell]:
    candidate = candidates.get((row.label, target))
    if not (candidate and candidate.rank):
        return [GridCell()] * len(VALIDATION_HEADINGS)
    eer, auc = (
        GridCell.from_metric(metric, *row.cells[target].summarize_metric("validation", metric))
        for metric in ("eer", "auc")
    )
    loss = GridCell(f"{candidate.rank.loss:.4g}")
    return [replace(eer, is_chosen=candidate.is_chosen), auc, loss]


def build_validation_grid(table: ResultTable, candidates: Candidates) -> Grid:
    """Returns the validation metrics of the rows that differ only in hyper-parameters."""
    rows = []
    for row in table.rows:
        cells = []
        for target in table.targets:
            cells += _format_validation_cells(row, target, candidates)
        rows.append(GridRow([row.label, "validation"], cells))
    groups = map(table.get_heading, table.targets)
    return Grid(
        f"Validation metrics for each target of {table.title}; rates in %",
        ["Method", "Selection"],
        [Column(group, heading) for group in groups for heading in VALIDATION_HEADINGS],
        [row for row in rows if not row.is_empty],
        [CHOICE_NOTE],
    )


def build_interval_grid(table: ResultTable) -> Grid:
    """Returns the 95% intervals of HTER for each row, selection and target."""
    rows = []
    for row, selection in table.lines:
        if selection in SCORE_FILES:
            cells = [row.get_cell(target, selection) for target in table.targets]
            intervals = [cell.intervals[selection] if cell else None for cell in cells]
            grid_cells = [GridCell(format_interval(bounds)) for bounds in intervals]
            rows.append(GridRow([row.label, selection], grid_cells))
    return Grid(
        f"95% intervals of HTER on {table.title}",
        ["Method", "Selection"],
        [Column("", table.get_heading(target)) for target in table.targets],
        rows,
        [INTERVAL_NOTE, *describe_caveats(table, lambda caveat: caveat["kind"] in COVERAGE_KINDS)],
    )


def _format_difference(metric: str, difference: Difference) -> list[GridCell]:
    """Returns the cells of the value, the interval and the p-value."""
    if difference.value is None:
        return [GridCell()] * 3
    text = format_metric(metric, difference.value)
    value = GridCell(text if text.startswith("-") else f"+{text}")
    if difference.p is None:
        return [value, GridCell(), GridCell()]
    bounds = f"{format_metric(metric, difference.low)} to {format_metric(metric, difference.high)}"
    p_value = f"{difference.p:.3f}" if round(difference.p, 3) else "<0.001"
    return [value, GridCell(bounds), GridCell(p_value)]


def build_comparison_grid(table: ResultTable, comparison: Comparison, metric: str) -> Grid:
    """Returns the differences in `metric` between two rows, with intervals and p-values.

    It has no rows if the metric has no value on any target, which the main grid explains.
    """
    results = [result for result in comparison.results if result.metric == metric]
    if all(result.reason == "no_value" for result in results):
        results = []
    rows, reasons = [], []
    for result in results:
        name = table.get_heading(result.target) if result.target in table.targets else result.target
        cells = _format_difference(metric, result.difference)
        rows.append(GridRow([name, result.selection], cells))
        if result.reason:
            reasons.append((name, REASONS[result.reason]))
    heading = METRIC_HEADINGS.get(metric, metric)
    unit = ", in points" if metric in METRIC_HEADINGS else ""
    return Grid(
        f"{heading} of {comparison.first_label} minus that of {comparison.second_label}{unit}",
        ["Target", "Selection"],
        [Column("", heading) for heading in ("Difference", "95% interval", "p")],
        rows,
        [COMPARISON_NOTE, *merge_messages(reasons, 0)],
    )
