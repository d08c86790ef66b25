"""Builds the charts that need only a run's files, and no model."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from fastk.evaluation.metrics import Scores, find_eer_threshold
from fastk.reporting.charts import (
    COLOURS,
    DASHES,
    Axis,
    Chart,
    Line,
    LineStyle,
    StyleCycle,
    make_linear_axis,
    make_log_axis,
    make_mean_line,
    make_probit_axis,
)
from fastk.reporting.names import join_nonempty
from fastk.reporting.runs import RunRecord
from fastk.reporting.tables.ranking import CLASS_NAMES, MAX_UNSCORED_EXCESS
from fastk.reporting.tables.table import ResultCell, ResultRow, ResultTable

SPLIT_STYLES = {
    "training": LineStyle(COLOURS[2], DASHES[2]),
    "validation": LineStyle(COLOURS[0], DASHES[1]),
    "target": LineStyle(COLOURS[1], DASHES[0]),
}
# By metric, the splits that a chart of several rows can show, in order of preference.
PREFERRED_SPLITS = {"loss": ("validation", "training"), "auc": ("target", "validation")}
FPR_LABEL = "Attacks accepted, %"
MAX_MARKER_COUNT = 11


def compute_roc(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Returns the fractions of attacks and of live faces accepted, as the threshold falls."""
    live, spoof = scores.live, scores.spoof
    thresholds = np.unique(np.concatenate([live.scores, spoof.scores, [np.inf]]))[::-1]
    false_accept_rates = spoof.count_accepted(thresholds) / spoof.total
    true_accept_rates = live.count_accepted(thresholds) / live.total
    return false_accept_rates, true_accept_rates


def _interpolate_rocs(runs: Sequence[RunRecord]) -> tuple[np.ndarray, np.ndarray]:
    """Returns common FPRs, [N], and TPRs, [runs, N]. Each FPR is sampled just below and above."""
    curves = [compute_roc(run.scores) for run in runs]
    fprs = np.unique(np.concatenate([fpr for fpr, _ in curves])).repeat(2)
    offset_fprs = fprs + np.resize([-1e-12, 1e-12], len(fprs))
    return fprs, np.array([np.interp(offset_fprs, *curve).round(7) for curve in curves])


def _describe_unscored(cells: Sequence[ResultCell]) -> list[str]:
    """Returns a phrase for each class in which over MAX_UNSCORED_EXCESS has no score."""
    bound = "up to " if sum(len(cell.runs) for cell in cells) > 1 else ""
    rates = {name: max(cell.unscored_rates[name] for cell in cells) for name in CLASS_NAMES}
    return [
        f"no score for {bound}{rate:.0%} of {CLASS_NAMES[name]}"
        for name, rate in rates.items()
        if rate > MAX_UNSCORED_EXCESS
    ]


def _format_roc_label(row: ResultRow) -> str:
    cells = [cell for cell in row.cells.values() if cell.selections]
    auc = fmean(fmean(cell.get_values(cell.selections[0], "auc")) for cell in cells)
    auc_name = "mean AUC" if len(cells) > 1 else "AUC"
    details = "; ".join([f"{auc_name} {100 * auc:.1f}", *_describe_unscored(cells)])
    return f"{join_nonempty(row.label, cells[0].runs[0].score_source)} ({details})"


def _assign_row_styles(table: ResultTable, styles: StyleCycle) -> dict[str, LineStyle]:
    return {row.label: styles.get_style(f"{row.label} {table.title}") for row in table.rows}


def build_roc_and_det(table: ResultTable, target: str, styles: StyleCycle) -> tuple[Chart, Chart]:
    """Returns the ROC and DET charts of `target`, with each row's mean over its runs."""
    title, row_styles = table.get_heading(target), _assign_row_styles(table, styles)
    tpr_axis = make_linear_axis("Live accepted, %", 0, 100)
    roc = Chart(title, make_linear_axis(FPR_LABEL, 0, 100), tpr_axis)
    det = Chart(title, make_probit_axis(FPR_LABEL), make_probit_axis("Live rejected, %"))
    for row in table.rows:
        if (cell := row.cells.get(target)) and cell.selections:
            fprs, tprs = _interpolate_rocs(cell.runs)
            label, style = _format_roc_label(row), row_styles[row.label]
            roc.lines.append(make_mean_line(label, 100 * fprs, 100 * tprs, style))
            det.lines.append(make_mean_line(label, 100 * fprs, 100 - 100 * tprs, style))
    return roc, det


def build_score_histogram(scores: Scores, title: str, thresholds: Sequence[float]) -> Chart:
    """Returns a chart of each class's scores, whose axis also spans `thresholds`."""
    classes = {"live": scores.live, "spoof": scores.spoof}
    values = np.r_[scores.live.scores, scores.spoof.scores, thresholds]
    bin_count = int(np.clip(3 * len(values) ** 0.5, 15, 50))
    edges = np.histogram_bin_edges(values, bin_count)
    heights = [
        100 * np.histogram(group.scores, edges)[0] / group.total for group in classes.values()
    ]
    chart = Chart(
        title,
        make_linear_axis("Score; higher is live", edges[0], edges[-1]),
        make_linear_axis("Share of class, %", 0, 1.05 * np.max(heights)),
    )
    for name, class_heights, colour in zip(classes, heights, COLOURS, strict=False):
        x, y = np.repeat(edges, 2), np.pad(np.repeat(class_heights, 2), 1)
        chart.lines.append(Line(name, x, y, LineStyle(colour), is_filled=True))
    return chart


def build_histogram(run: RunRecord, title: str = "Scores") -> Chart:
    """Returns a chart of each class's scores, with vertical lines at the thresholds."""
    thresholds = {run.selection: run.threshold}
    if run.selection == "source_selected":
        # The stored oracle threshold may belong to another checkpoint than these scores.
        thresholds["oracle"] = find_eer_threshold(run.scores)
    title = join_nonempty(title, run.score_source, *_describe_unscored([ResultCell([run])]))
    chart = build_score_histogram(run.scores, title, [*thresholds.values()])
    for selection, threshold in thresholds.items():
        is_recomputed = run.reported[selection].get("step") != run.results.get("step")
        is_recomputed &= selection != run.selection
        label = f"{selection} threshold" + (" of this step" if is_recomputed else "")
        chart.add_vertical_line(label, threshold, selection, is_faint=is_recomputed)
    return chart


def _read_history(run: RunRecord, split: str, metric: str) -> dict[int, float]:
    """Returns a metric by step. AUC is in percent."""
    if split == "training":
        entries = {entry["step"]: entry for entry in run.results.get("training", [])}
    else:
        entries = {entry["step"]: entry.get(split, {}) for entry in run.results["history"]}
    scale = 100 if metric == "auc" else 1
    return {step: scale * entry[metric] for step, entry in entries.items() if metric in entry}


def _build_history_line(
    runs: Sequence[RunRecord], split: str, metric: str, label: str, style: LineStyle
) -> Line | None:
    """Returns the runs' mean at the steps that all of them recorded; None if there are none."""
    histories = [_read_history(run, split, metric) for run in runs]
    steps = [step for step in histories[0] if all(step in history for history in histories)]
    if not steps:
        return None
    values = [[history[step] for step in steps] for history in histories]
    line = make_mean_line(label, steps, values, style)
    return replace(line, has_markers=len(steps) <= MAX_MARKER_COUNT)


def _build_history_chart(
    title: str, metric: str, optional_lines: Sequence[Line | None], split: str = ""
) -> Chart | None:
    """Returns None if no line has two points."""
    lines = [line for line in optional_lines if line]
    if not any(np.size(line.x) > 1 for line in lines):
        return None
    values = np.concatenate([np.asarray(line.band or line.y).ravel() for line in lines])
    if metric == "loss":
        y_axis = make_log_axis(f"{split} loss".strip().capitalize(), values.min(), values.max())
    else:
        low = min(95, np.floor(values.min()))
        y_axis = make_linear_axis(f"{split.capitalize()} AUC, %".strip(), low, 100)
    last_step = max(np.asarray(line.x).max() for line in lines)
    return Chart(title, make_linear_axis("Step", 0, last_step, integer_ticks=True), y_axis, lines)


def build_learning_charts(runs: Sequence[RunRecord], title: str = "") -> list[Chart]:
    """Returns charts of each split's loss and AUC by step. One run has its chosen steps marked."""
    charts = []
    for metric in ("loss", "auc"):
        lines = [
            _build_history_line(runs, split, metric, split, style)
            for split, style in SPLIT_STYLES.items()
        ]
        if chart := _build_history_chart(title, metric, lines):
            charts.append(chart)
    if len(runs) == 1:
        for chart in charts:
            for selection, metrics in runs[0].reported.items():
                if "step" in metrics:
                    chart.add_vertical_line(f"{selection} step", metrics["step"], selection)
    return charts


def build_shared_learning_charts(
    table: ResultTable, target: str, styles: StyleCycle
) -> list[Chart]:
    """Returns a loss chart and an AUC chart of `target`, each with a line for every row."""
    row_styles, charts = _assign_row_styles(table, styles), []
    runs_by_label = {row.label: row.cells[target].runs for row in table.rows if target in row.cells}
    for metric, splits in PREFERRED_SPLITS.items():
        for split in splits:
            lines = [
                _build_history_line(runs, split, metric, label, row_styles[label])
                for label, runs in runs_by_label.items()
            ]
            if chart := _build_history_chart(table.get_heading(target), metric, lines, split):
                charts.append(chart)
                break
    return charts


def _locate_shot_counts(shot_counts: set[int | str]) -> dict[int | str, float]:
    """Returns positions on a log scale, with 0 and "all" one unit beyond its ends."""
    positions: dict[int | str, float] = {
        count: np.log2(count) for count in shot_counts if isinstance(count, int) and count
    }
    low, high = min(positions.values(), default=0), max(positions.values(), default=0)
    positions |= {0: low - 1, "all": high + 1}
    return {count: positions[count] for count in shot_counts}


def build_shots_chart(table: ResultTable, selection: str, styles: StyleCycle) -> Chart | None:
    """Returns TPR by the number of shots, for each method and target; None if shots do not vary."""
    tprs_by_label: dict[str, dict[int | str, float | None]] = {}
    has_several_methods = len({row.method for row in table.rows}) > 1
    for target in table.targets:
        for row in table.rows:
            if cell := row.get_cell(target, selection):
                label = join_nonempty(
                    target, row.method if has_several_methods else "", row.variant
                )
                shot_count = cell.runs[0].setting.get("shots", 0)
                tpr = cell.summarize_metric(selection, "tpr_at_fpr1").mean
                tprs_by_label.setdefault(label, {})[shot_count] = tpr
    positions = _locate_shot_counts({count for tprs in tprs_by_label.values() for count in tprs})
    if len(positions) < 2:
        return None
    lines = []
    for label, tprs in tprs_by_label.items():
        points = [(positions[count], 100 * tpr) for count, tpr in tprs.items() if tpr is not None]
        if points:
            x, y = np.array(sorted(points)).T
            lines.append(Line(label, x, y, styles.get_style(label), has_markers=True))
    title = f"{table.title}\n{selection}"
    if any(None in tprs.values() for tprs in tprs_by_label.values()):
        title += "\nNo point where there are under 100 attacks"
    ticks = {position: str(count) for count, position in positions.items()}
    x_axis = Axis("Shots per class", min(ticks), max(ticks), ticks)
    return Chart(title, x_axis, make_linear_axis("TPR at 1% FPR, %", 0, 100), lines)
