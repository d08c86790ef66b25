"""Figures that need a run's files, and no model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from more_itertools import flatten, interleave_longest

from fastk.errors import UserError
from fastk.reporting.charts import COLOURS, Chart, StyleCycle
from fastk.reporting.figures.layout import (
    MIN_PANEL_WIDTH,
    FigureRequest,
    add_legend,
    draw_charts,
    show_image,
    wrap_text,
)
from fastk.reporting.names import join_nonempty
from fastk.reporting.page import curves
from fastk.reporting.page.errors import Misclassification, find_worst_errors
from fastk.reporting.runs import SCORE_FILES, RunRecord

NO_SCORES_MESSAGE = "These runs had no test or validation data, so they have no scores."


def _list_scored_runs(request: FigureRequest) -> list[tuple[str, RunRecord]]:
    runs = [(title, run) for title, run in request.list_runs() if run.reported]
    if not runs:
        raise UserError(NO_SCORES_MESSAGE)
    return runs


def _build_roc_and_det_pairs(request: FigureRequest) -> list[tuple[Chart, Chart]]:
    styles = StyleCycle()
    pairs = [
        curves.build_roc_and_det(table, target, styles)
        for table in request.tables
        for target in table.targets
    ]
    if not any(roc.lines for roc, _ in pairs):
        raise UserError(NO_SCORES_MESSAGE)
    return pairs


def draw_roc(request: FigureRequest) -> Figure:
    """Draws the ROC curves, with a panel for each target."""
    return draw_charts(request, [roc for roc, _ in _build_roc_and_det_pairs(request)])


def draw_det(request: FigureRequest) -> Figure:
    """Draws the DET curves, with a panel for each target."""
    return draw_charts(request, [det for _, det in _build_roc_and_det_pairs(request)])


def draw_scores(request: FigureRequest) -> Figure:
    """Draws a histogram of each run's scores."""
    charts = [curves.build_histogram(run, title) for title, run in _list_scored_runs(request)]
    return draw_charts(request, charts)


def draw_learning(request: FigureRequest) -> Figure:
    """Draws the loss and the AUC against the step. Several methods share each target's panels."""
    styles, charts_by_target = StyleCycle(), []
    for table in request.tables:
        for target in table.targets:
            if len(table.rows) > 1:
                charts = curves.build_shared_learning_charts(table, target, styles)
            else:
                runs = table.rows[0].cells[target].runs
                charts = curves.build_learning_charts(runs, table.get_heading(target))
            charts_by_target.append(charts)
    if request.width < 3 * MIN_PANEL_WIDTH:
        charts = [*flatten(charts_by_target)]  # a row of panels for each target
    else:
        charts = [*interleave_longest(*charts_by_target)]  # a row for each metric
    if not charts:
        raise UserError("These runs recorded fewer than two losses. Lower train_cfg.log_interval.")
    return draw_charts(request, charts)


def draw_shots(request: FigureRequest) -> Figure:
    """Draws TPR against the number of shots."""
    styles = StyleCycle()
    charts = [
        chart
        for table in request.tables
        for selection in SCORE_FILES
        if (chart := curves.build_shots_chart(table, selection, styles))
    ]
    if not charts:
        raise UserError("These runs do not differ in protocol.shots. See the sweep vitaf_figure2.")
    if not any(chart.lines for chart in charts):
        raise UserError("TPR at 1% FPR needs at least 100 attacks, and these test sets have fewer.")
    return draw_charts(request, charts)


def _draw_errors(
    panels: Sequence[Any], errors: Sequence[Misclassification], faces: Sequence[np.ndarray | None]
) -> None:
    for axes, error, face in zip(panels, errors, faces, strict=False):
        class_name = "live" if error.live else error.attack or "spoof"
        if face is None:
            image, score_text = np.full((1, 1, 3), 0.9), "no face"
        else:
            image, score_text = face, f"{error.score:.2f}"
        show_image(axes, image, COLOURS[0] if error.live else COLOURS[1])
        axes.set_xlabel(f"{class_name:.10}\n{score_text}")
    for axes in panels[len(errors) :]:
        axes.set_axis_off()


def draw_failures(request: FigureRequest) -> Figure:
    """Draws, for each run, the live faces that it rejected, then the attacks that it accepted."""
    from fastk.reporting.page.faces import FaceReader

    runs, count_per_class = _list_scored_runs(request), max(1, (request.sample_count or 8) // 2)
    errors_by_run = [
        [*flatten(find_worst_errors(run, live, count_per_class) for live in (True, False))]
        for _, run in runs
    ]
    column_count = min(request.faces_per_row, max(map(len, errors_by_run)))
    if not column_count:
        raise UserError("These runs made no error at their thresholds, so there is none to draw.")
    row_counts = [math.ceil(len(errors) / column_count) for errors in errors_by_run]
    row_height = request.width / request.faces_per_row + 0.3
    heights = [0.35 + row_height * row_count for row_count in row_counts]
    figure = request.create_figure(sum(heights) + 0.1)
    subfigures = figure.subfigures(len(runs), squeeze=False, height_ratios=heights).ravel()
    reader = FaceReader(request.overrides.get("data_root"))
    for index, (title, run) in enumerate(runs):
        subfigure, errors = subfigures[index], errors_by_run[index]
        outcome = f"threshold {run.threshold:.2f}" if errors else "no errors"
        heading = f"{join_nonempty(title, run.score_source)}: {outcome}"
        subfigure.suptitle(wrap_text(heading, request.width), size=8)
        if errors:
            panels = subfigure.subplots(row_counts[index], column_count, squeeze=False).ravel()
            _draw_errors(panels, errors, reader.load_faces(run, errors))
    colours = {"live, rejected": COLOURS[0], "attack, accepted": COLOURS[1]}
    add_legend(
        figure,
        {label: Patch(fill=False, color=colour, linewidth=2) for label, colour in colours.items()},
    )
    return figure
