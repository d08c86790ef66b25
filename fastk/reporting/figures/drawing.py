"""Draws a figure from run directories, and saves it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from mmengine.config import Config

from fastk.errors import UserError
from fastk.reporting.external_scores import add_external_rows, parse_sources
from fastk.reporting.figures import KINDS
from fastk.reporting.figures.layout import STYLE, WIDTHS, FigureRequest, save_figure
from fastk.reporting.outline import expand_sweeps
from fastk.reporting.runs import find_runs
from fastk.reporting.tables.table import ResultTable, build_tables
from fastk.runs.directory import WORK_DIRS
from fastk.runtime.common.files import generate_numbered_names

OUTPUT_DIRECTORY = WORK_DIRS / "figures"
MAX_SAMPLE_COUNTS = {"attention": 32, "augment": 64, "failures": 32, "map": 32, "similarity": 1024}
SCORE_FILE_KINDS = ("roc", "det", "scores")


def resolve_output_stem(kind: str, output: Path | None) -> Path:
    """Returns the path of a figure's files, without a suffix.

    Args:
        kind: The default file name.
        output: A file name or a directory. With None, an unused name in OUTPUT_DIRECTORY.
    """
    if not output:
        names = (
            name
            for name in generate_numbered_names(kind)
            if not any(OUTPUT_DIRECTORY.glob(f"{name}.*"))
        )
        return OUTPUT_DIRECTORY / next(names)
    if output.suffix in (".png", ".pdf"):
        return output.with_suffix("")
    return output / kind if output.is_dir() else output


def _parse_size(size: Sequence[str]) -> list[float]:
    """Returns the width in inches, followed by the height if `size` has one."""
    with suppress(ValueError):
        lengths = [WIDTHS.get(text) or float(text) for text in size]
        if len(lengths) <= 2 and all(1.5 <= length <= 20 for length in lengths):
            return lengths
    raise UserError(
        "--size is column, page or a width, then optionally a height, from 1.5 to 20 inches; "
        f"not '{' '.join(size)}'."
    )


def _check_range(option: str, value: int | None, minimum: int, maximum: int) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise UserError(f"{option} is from {minimum} to {maximum}, not {value}.")


def _load_tables(
    kind: str, sources: Sequence[str | Path], live_label: str | None
) -> list[ResultTable]:
    paths, _ = expand_sweeps([*map(Path, sources)])
    directories, score_files = parse_sources(paths, live_label)
    if score_files and kind not in SCORE_FILE_KINDS:
        raise UserError(f"A score file can be drawn only in roc, det and scores, not in {kind}.")
    runs, _ = find_runs(directories)
    tables = build_tables(runs)
    add_external_rows(tables, score_files)
    return tables


def write_figure(
    kind: str,
    source: Sequence[str | Path] | Config,
    output: Path | None = None,
    sample_count: int | None = None,
    step_count: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    size: Sequence[str] = ("column",),
    live_label: str | None = None,
) -> list[Path]:
    """Writes a figure as PNG and PDF, and returns the two paths.

    Args:
        kind: A key of KINDS.
        source: The paths that `Report` takes. For "augment", a loaded config.
        output: The files' name, or their directory. By default, a new name in work_dirs/figures.
        sample_count: How many faces to use. Each kind has its own default.
        step_count: The number of points along each axis of a "landscape".
        overrides: Dotted keys to change in the runs' configs.
        size: "column", "page" or a width in inches; and optionally a height in inches.
        live_label: The number that means live in the score files, if their labels are numbers.
    """
    _check_range("--samples", sample_count, 4, MAX_SAMPLE_COUNTS.get(kind, 10_000))
    _check_range("--steps", step_count, 3, 101)
    width, *height = _parse_size(size)
    with rc_context(STYLE):
        draw_figure = getattr(import_module(f"{__package__}.{KINDS[kind]}"), f"draw_{kind}")
        if isinstance(source, Config):
            figure = draw_figure(source, sample_count)
        else:
            tables = _load_tables(kind, source, live_label)
            request = FigureRequest(tables, sample_count, step_count, dict(overrides or {}), width)
            figure = draw_figure(request)
        if height:
            figure.set_figheight(*height)
        return save_figure(figure, resolve_output_stem(kind, output))
