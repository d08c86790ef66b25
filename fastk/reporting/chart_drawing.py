"""Draws a chart with matplotlib: onto a figure's axes, or as SVG for the report page."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastk.reporting.charts import Chart, Line

BAND_RESOLUTION = 1000  # steps along the y axis
SVG_SIZE = 4, 3.1  # inches; page.css shows a chart at least 340 pixels wide
SVG_AXES_BOUNDS = 0.18, 0.17, 0.785, 0.81  # left, bottom, width and height, as fractions
SVG_STYLE: dict[Any, Any] = {"font.size": 10.5, "axes.linewidth": 0.6, "svg.fonttype": "none"}
NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
GROUP_ID = re.compile(r'(?<=<g) id="[^"]*"')  # matplotlib repeats these in every chart


def _draw_band(axes: Axes, x: np.ndarray, bounds: np.ndarray, colour: str) -> None:
    """Fills between `bounds`, [2, len(x)]. matplotlib does not simplify filled paths itself."""
    is_step = np.diff((bounds * BAND_RESOLUTION).round()).any(axis=0)
    is_kept = np.r_[True, is_step] | np.r_[is_step, True]
    low, high = bounds[:, is_kept]
    axes.fill_between(x[is_kept], low, high, color=colour, alpha=0.15, linewidth=0)


def _draw_line(axes: Axes, chart: Chart, line: Line) -> Artist:
    x, y = chart.x.normalize_values(line.x), chart.y.normalize_values(line.y)
    colour, linestyle = line.style.colour, (0, line.style.dashes)
    marker = "o" if line.has_markers else ""
    (handle,) = axes.plot(
        x, y, color=colour, linestyle=linestyle, linewidth=1.2, marker=marker, markersize=3
    )
    if line.band:
        _draw_band(axes, x, chart.y.normalize_values(np.array(line.band)), colour)
    if line.is_filled:
        return axes.fill(x, y, color=colour, alpha=0.3)[0]
    return handle


def draw_chart(axes: Axes, chart: Chart, x_tick_step: int = 1) -> dict[str, Artist]:
    """Draws `chart` without its title, and returns the legend's handles by label.

    Args:
        axes: The axes to draw on.
        chart: The lines and axes to draw.
        x_tick_step: 2 omits every second tick of the x axis.
    """
    axes.set(xlim=(0, 1), ylim=(0, 1), axisbelow=True)
    handles = {line.label: _draw_line(axes, chart, line) for line in chart.lines}
    for drawn_axis, axis, step in ((axes.xaxis, chart.x, x_tick_step), (axes.yaxis, chart.y, 1)):
        ticks = [*axis.ticks][::step]
        drawn_axis.set_ticks(axis.normalize_values(ticks), [axis.ticks[tick] for tick in ticks])
        drawn_axis.set_label_text(axis.label)
    axes.grid(color="0.92", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    return handles


class SvgRenderer:
    """Renders the charts of one page. It reuses one figure, since creating axes is slow."""

    def __init__(self) -> None:
        self._figure = Figure(SVG_SIZE)
        self._axes = self._figure.add_axes(SVG_AXES_BOUNDS)
        # Fixed positions spare matplotlib from measuring every tick label.
        self._axes.xaxis.set_label_coords(0.5, -0.13)
        self._axes.yaxis.set_label_coords(-0.165, 0.5)
        self._axes.set_title("", y=1)
        self._chart_count = 0

    def render_chart(self, chart: Chart) -> str:
        """Returns an `<svg>` element without title or legend. Its ids are unique in the page."""
        for artist in (*self._axes.lines, *self._axes.collections, *self._axes.patches):
            artist.remove()
        draw_chart(self._axes, chart)
        self._chart_count += 1
        matplotlib.rcParams["svg.hashsalt"] = str(self._chart_count)
        output = io.StringIO()
        self._figure.savefig(output, format="svg", metadata=NO_METADATA)
        document = output.getvalue()
        return GROUP_ID.sub("", document[document.index("<svg") :])


@contextmanager
def open_svg_renderer() -> Iterator[SvgRenderer]:
    """Yields a renderer that ignores the user's matplotlib style, which is restored on exit."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(SVG_STYLE)
        yield SvgRenderer()
