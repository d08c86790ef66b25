"""The HTML report: one file with no script, which fetches nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from os.path import commonpath
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from fastk.evaluation.summary import LEGEND
from fastk.reporting.charts import Chart, Line, StyleCycle
from fastk.reporting.names import join_names
from fastk.reporting.page import curves, errors
from fastk.reporting.page.errors import Misclassification
from fastk.reporting.page.headline import build_headline, format_thresholds
from fastk.reporting.page.inline_images import encode_data_url
from fastk.reporting.report import Report
from fastk.reporting.runs import RunRecord
from fastk.reporting.tables.grid import MEAN_HEADING, Grid
from fastk.reporting.tables.ranking import has_too_many_unscored
from fastk.reporting.tables.table import ResultCell, ResultTable

MAX_BLOCK_COLUMNS = 5
MAX_BANNER_ROWS = 3
MAX_LISTED_ERRORS = 6  # of each class, in each cell
FaceLoader = Callable[[RunRecord, Sequence[Misclassification]], Sequence[np.ndarray | None]]


@dataclass(frozen=True)
class ErrorList:
    title: str
    total_count: int
    worst: list[tuple[Misclassification, str | None]]  # each with its face's data URL


@dataclass(frozen=True)
class CellDetail:
    """What the page shows when a cell is expanded."""

    charts: list[Chart]
    breakdown: Grid | None
    error_lists: list[ErrorList]


def _split_into_blocks(grid: Grid) -> list[tuple[str, Grid]]:
    """Returns named grids that are narrow enough for a phone or paper. Means come first."""
    if not grid.caption and len(grid.columns) <= MAX_BLOCK_COLUMNS:
        return [("", grid)]
    grid = grid.drop_empty_headings()
    is_target = [column.group.partition(",")[0] != MEAN_HEADING for column in grid.columns]
    grid = grid.select_columns(sorted(range(len(is_target)), key=is_target.__getitem__))
    return [
        (name, block)
        for name, heading_grid in grid.split_by_heading().items()
        for block in heading_grid.split_columns(MAX_BLOCK_COLUMNS)
    ]


def list_errors(run: RunRecord, live: bool, load_faces: FaceLoader | None = None) -> ErrorList:
    """Returns the worst false rejects (if `live`) or false accepts."""
    worst = errors.find_worst_errors(run, live, MAX_LISTED_ERRORS)
    urls: list[str | None] = [None] * len(worst)
    if load_faces and worst and not run.is_external:
        urls = [None if face is None else encode_data_url(face) for face in load_faces(run, worst)]
    title = "False rejects" if live else "False accepts"
    return ErrorList(
        title, len(errors.find_error_rows(run, live)), [*zip(worst, urls, strict=True)]
    )


def _build_cell_detail(cell: ResultCell, load_faces: FaceLoader | None) -> CellDetail:
    run = cell.runs[0]
    has_trained = any(entry["step"] for entry in run.results["history"])
    charts = curves.build_learning_charts(cell.runs) if has_trained else []
    if not run.reported:
        return CellDetail(charts, None, [])
    title = f"Scores of seed {run.seed} {run.fold}" if len(cell.runs) > 1 else "Scores"
    return CellDetail(
        [curves.build_histogram(run, title), *charts],
        errors.build_breakdown_grid(cell),
        [list_errors(run, live, load_faces) for live in (False, True)],
    )


def _build_curve_charts(table: ResultTable, styles: StyleCycle) -> list[Chart]:
    """Returns every target's ROC chart, then every target's DET chart."""
    pairs = [curves.build_roc_and_det(table, target, styles) for target in table.targets]
    return [roc for roc, _ in pairs] + [det for _, det in pairs]


def _collect_legend_lines(charts: Sequence[Chart]) -> list[Line]:
    return [*{line.label: line for chart in charts for line in chart.lines}.values()]


def _has_bands(charts: Sequence[Chart]) -> bool:
    return any(line.band for chart in charts for line in chart.lines)


def _list_warnings(report: Report) -> list[str]:
    """Returns the banner's sentences. The notes under each table have the details."""
    warnings = report.failures[:1]
    if len(report.failures) > 1:
        warnings.append("The notes under the table name more such results.")
    labels = {
        row.label: None
        for section in report.sections
        for row in section.table.rows
        if any(has_too_many_unscored(section.table, cell) for cell in row.cells.values())
    }
    if labels:
        names = join_names([*labels]) if len(labels) <= MAX_BANNER_ROWS else f"{len(labels)} rows"
        warnings.append(f"Too many samples have no score to rank {names}: see the table's notes.")
    return warnings


@contextmanager
def open_environment() -> Iterator[Environment]:
    """Yields the template environment, with the functions that the macros call."""
    from fastk.reporting.chart_drawing import open_svg_renderer  # importing matplotlib is slow

    environment = Environment(
        loader=PackageLoader("fastk.reporting.page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with open_svg_renderer() as renderer:
        environment.globals |= {
            "collect_legend_lines": _collect_legend_lines,
            "render_chart": renderer.render_chart,
            "split_into_blocks": _split_into_blocks,
        }
        yield environment


def render_page(report: Report, load_faces: FaceLoader | None = None) -> str:
    """Returns the HTML. `load_faces` returns the faces of a run's errors; None shows no faces."""
    base_directory = Path(commonpath([run.path.absolute() for run in report.runs])).parent
    with open_environment() as environment:
        environment.globals |= {
            "LEGEND": LEGEND,
            "build_cell_detail": partial(_build_cell_detail, load_faces=load_faces),
            "build_curve_charts": partial(_build_curve_charts, styles=StyleCycle()),
            "build_headline": build_headline,
            "format_path": lambda run: run.path.absolute().relative_to(base_directory).as_posix(),
            "format_thresholds": format_thresholds,
            "has_bands": _has_bands,
        }
        return environment.get_template("page.html.jinja").render(
            report=report, warnings=_list_warnings(report), has_faces=bool(load_faces)
        )
