"""Line charts as plain data. `chart_drawing` draws them, for both the page and the figures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri  # type: ignore[import-untyped]

# Okabe and Ito's palette, which is safe for the common kinds of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ((), (4, 2), (1, 1.5), (5, 1.5, 1, 1.5))  # in line widths
SELECTION_DASHES = {"source_selected": DASHES[0], "oracle": DASHES[1], "validation": DASHES[2]}
AXIS_MARGIN = 0.025  # beyond an axis's limits, so that a line on the limit is visible


@dataclass(frozen=True)
class Axis:
    """An axis from `low` to `high`. `ticks` maps values to their labels."""

    label: str
    low: float
    high: float
    ticks: dict[float, str]
    scale: Callable[[np.ndarray], np.ndarray] = field(default=np.asarray, compare=False)

    def normalize_values(self, values: ArrayLike) -> np.ndarray:
        """Maps `values` to positions; the axis spans 0 to 1. Infinite positions are clipped."""
        low, high = self.scale(np.array([self.low, self.high]))
        with np.errstate(divide="ignore"):
            fractions = (self.scale(np.asarray(values, float)) - low) / (high - low)
        return AXIS_MARGIN + (1 - 2 * AXIS_MARGIN) * fractions.clip(-1, 2)


@dataclass(frozen=True)
class LineStyle:
    colour: str
    dashes: Sequence[float] = ()


@dataclass(frozen=True)
class Line:
    """One line of a chart. Lines with the same `label` share an entry in the legend."""

    label: str
    x: ArrayLike
    y: ArrayLike
    style: LineStyle
    is_filled: bool = False
    has_markers: bool = False
    band: tuple[ArrayLike, ArrayLike] | None = None  # the minimum and maximum y over runs


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: list[Line] = field(default_factory=list)

    def add_vertical_line(
        self, label: str, x: float, selection: str, is_faint: bool = False
    ) -> None:
        """Adds a vertical line at `x`, with the dashes of `selection`."""
        colour = "#999999" if is_faint else "#333333"
        style = LineStyle(colour, SELECTION_DASHES.get(selection, DASHES[3]))
        self.lines.append(Line(label, [x, x], [self.y.low, self.y.high], style))


class StyleCycle:
    """Assigns each name the same style in every chart. There are 28 distinct styles."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}

    def get_style(self, name: str) -> LineStyle:
        index = self._indices.setdefault(name, len(self._indices))
        return LineStyle(COLOURS[index % len(COLOURS)], DASHES[index % len(DASHES)])


def make_mean_line(label: str, x: ArrayLike, y_by_run: ArrayLike, style: LineStyle) -> Line:
    """Returns the mean of `y_by_run`, [runs, len(x)]. With several runs, it has their range."""
    y = np.asarray(y_by_run)
    band = (y.min(axis=0), y.max(axis=0)) if len(y) > 1 else None
    return Line(label, x, y.mean(axis=0), style, band=band)


def make_linear_axis(label: str, low: float, high: float, integer_ticks: bool = False) -> Axis:
    """Returns a linear axis with ticks at multiples of 1, 2 or 5 times a power of ten."""
    if high <= low:
        high = low + 1
    magnitude = 10 ** math.floor(math.log10((high - low) / 5))
    steps = (multiple * magnitude for multiple in (1, 2, 5, 10))
    step = next(step for step in steps if step * 6 >= high - low)
    if integer_ticks:
        step = max(step, 1)
    first, last = math.ceil(low / step), math.floor(high / step + 1e-9)
    ticks = [index * step for index in range(first, last + 1)]
    return Axis(label, low, high, {tick: f"{tick:g}" for tick in ticks})


def make_log_axis(label: str, low: float, high: float) -> Axis:
    """Returns a logarithmic axis, extended to integer powers of ten."""
    first = math.floor(math.log10(max(low, 1e-9)))
    last = max(math.ceil(math.log10(max(high, 1e-9))), first + 1)
    ticks = {}
    for exponent in range(last, first - 1, -math.ceil((last - first) / 6)):
        ticks[10.0**exponent] = f"{10.0**exponent:g}" if abs(exponent) < 3 else f"1e{exponent}"
    return Axis(label, 10.0**first, 10.0**last, ticks, np.log10)


def make_probit_axis(label: str) -> Axis:
    """Returns a DET curve's axis, in percent: two normal distributions give a straight line."""
    ticks = {tick: f"{tick:g}" for tick in (0.1, 1, 5, 20, 60)}
    return Axis(label, 0.1, 60, ticks, lambda values: ndtri((values / 100).clip(0, 1)))
