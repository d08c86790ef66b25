"""The plot of `fastk stress`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from fastk.reporting.charts import COLOURS
from fastk.reporting.figures.layout import STYLE, add_legend, save_figure

HATCHED = {"hatch": "/////", "edgecolor": "white", "linewidth": 0}
BARS: dict[str, tuple[str, float, dict[str, Any]]] = {  # by rate: label, vertical offset and style
    "apcer": ("Attacks accepted", -0.2, {"color": COLOURS[1]}),
    "bpcer": ("Live faces rejected", 0.2, {"color": COLOURS[0]}),
    "retry": ("Of those, as retry", 0.2, {"color": COLOURS[0], **HATCHED}),
}


def write_stress_figure(rows: Sequence[Mapping[str, Any]], stem: Path) -> list[Path]:
    """Draws a group of bars for each row, and returns the paths of the PNG and the PDF.

    Args:
        rows: Each has `condition`, `level`, `unit`, and the rates in BARS as fractions. The first
            is the result on the unmodified captures.
        stem: The output path without a suffix.
    """
    with rc_context(STYLE):
        figure = Figure((4.6, 0.8 + 0.32 * len(rows)), layout="constrained")
        axes, positions, handles = figure.add_subplot(), np.arange(len(rows)), {}
        for rate, (label, offset, style) in BARS.items():
            percentages = [100 * row[rate] for row in rows]
            handles[label] = axes.barh(positions + offset, percentages, 0.4, **style)
        names = [f"{row['condition']}: {row['level']:g} {row['unit']}" for row in rows[1:]]
        axes.set_yticks(positions, ["as captured", *names])
        axes.set(xlabel="Percent", xlim=(0, 100), ylim=(len(rows) - 0.4, -0.6), axisbelow=True)
        axes.grid(axis="x", color="0.92", linewidth=0.6)
        axes.spines[["top", "right"]].set_visible(False)
        add_legend(figure, handles)
        return save_figure(figure, stem)
