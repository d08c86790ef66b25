"""The panels, style and output files that all figures share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import fill
from typing import Any

from matplotlib.figure import Figure

from fastk.errors import UserError
from fastk.reporting.chart_drawing import draw_chart
from fastk.reporting.charts import Chart
from fastk.reporting.runs import RunRecord
from fastk.reporting.tables.table import ResultTable
from fastk.runtime.common.files import write_atomically

MAX_PANEL_COUNT = 24
WIDTHS = {"column": 3.25, "page": 6.875}  # inches, in a two-column paper
MIN_PANEL_WIDTH, MAX_PANEL_HEIGHT, CHARACTER_WIDTH, FACE_WIDTH = 1.6, 2.8, 0.066, 0.8  # inches
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "legend.frameon": False,
    "legend.handlelength": 2.6,  # long enough to distinguish the dash patterns
    "legend.labelspacing": 0.3,
    "legend.columnspacing": 1.0,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 300,
    "text.parse_math": False,  # a name with dollar signs stays text
}


@dataclass(frozen=True)
class FigureRequest:
    """The runs to draw. `sample_count` and `step_count` are None for each kind's default."""

    tables: Sequence[ResultTable]
    sample_count: int | None = None
    step_count: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # of the runs' configs
    width: float = WIDTHS["column"]

    @property
    def faces_per_row(self) -> int:
        return max(2, int(self.width / FACE_WIDTH))

    def list_runs(self, separator: str = " ") -> list[tuple[str, RunRecord]]:
        """Returns each cell's first run, titled with its row and target around `separator`."""
        runs = [
            (f"{row.label}{separator}on {table.get_heading(target)}", row.cells[target].runs[0])
            for table in self.tables
            for row in table.rows
            for target in table.targets
            if target in row.cells
        ]
        if len(runs) > MAX_PANEL_COUNT:
            raise UserError(f"These runs make {len(runs)} panels. Name at most {MAX_PANEL_COUNT}.")
        return runs

    def create_panels(
        self, count: int, aspect: float, min_width: float = MIN_PANEL_WIDTH, **options: Any
    ) -> tuple[Figure, list[Any]]:
        """Creates `count` axes, as many in a row as fit. `aspect` is their height by width."""
        row_count = math.ceil(count / max(1, int(self.width / min_width)))
        column_count = math.ceil(count / row_count)
        panel_height = min(aspect * self.width / column_count, MAX_PANEL_HEIGHT)
        figure = self.create_figure(row_count * panel_height + 0.2)
        return figure, [
            figure.add_subplot(row_count, column_count, index + 1, **options)
            for index in range(count)
        ]

    def create_figure(self, height: float) -> Figure:
        return Figure((self.width, height), layout="constrained")


def wrap_text(text: str, width: float) -> str:
    """Breaks `text` into lines of at most `width` inches."""
    character_count = max(6, int(width / CHARACTER_WIDTH))
    return "\n".join(fill(line, character_count) for line in text.split("\n"))


def add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Adds a legend under the panels, in as many columns as fit. `handles` is by label."""
    labels = [wrap_text(label, figure.get_figwidth() - 0.6) for label in handles]
    entry_width = 0.5 + CHARACTER_WIDTH * max(map(len, labels))
    column_count = max(1, min(len(labels), int(figure.get_figwidth() / entry_width)))
    line_count = math.ceil(len(labels) / column_count) + "".join(labels).count("\n")
    figure.set_figheight(figure.get_figheight() + 0.15 * line_count)
    figure.legend(handles.values(), labels, loc="outside lower center", ncols=column_count)


def show_image(axes: Any, image: Any, border_colour: str | None = None) -> None:
    """Shows `image`, [H, W, 3], without ticks."""
    axes.imshow(image)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=bool(border_colour), color=border_colour or "none", linewidth=2)


def draw_charts(request: FigureRequest, charts: Sequence[Chart]) -> Figure:
    """Draws each chart as a panel, with one legend. Adjacent panels share equal axes' labels."""
    figure, panels = request.create_panels(len(charts), 0.95 if len(charts) > 1 else 0.75)
    column_count = panels[0].get_gridspec().ncols
    panel_width = request.width / column_count
    handles: dict[str, Any] = {}
    for index, (axes, chart) in enumerate(zip(panels, charts, strict=True)):
        has_overlapping_ticks = len("".join(chart.x.ticks.values())) > 4 * panel_width + 6
        handles |= draw_chart(axes, chart, x_tick_step=2 if has_overlapping_ticks else 1)
        axes.set_title(wrap_text(chart.title, panel_width - 0.3))
        if index % column_count and chart.y == charts[index - 1].y:
            axes.set(ylabel="", yticklabels=[])
        index_below = index + column_count
        if index_below < len(charts) and chart.x == charts[index_below].x:
            axes.set(xlabel="")
    add_legend(figure, handles)
    return figure


def save_figure(figure: Figure, stem: Path) -> list[Path]:
    """Writes `stem`.png and `stem`.pdf, and returns their paths."""
    paths = [stem.with_name(f"{stem.name}.{suffix}") for suffix in ("png", "pdf")]
    for path in paths:
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format=path.suffix[1:])
    return paths
