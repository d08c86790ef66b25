"""Score files: fastk's own, which is a manifest with a `score` column, and Bob's."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastk.errors import UserError
from fastk.evaluation.metrics import Scores
from fastk.evaluation.origins import COLUMNS, Origins, factorize
from fastk.runtime.common.files import write_atomically
from fastk.runtime.datasets.labels import read_labels
from fastk.runtime.datasets.normalization import fold_name
from fastk.runtime.datasets.tables import CsvTable, format_manifest, read_table
from fastk.structures import Sample

THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
NO_RESPONSE_VALUES = ("na", "n/a")  # besides nan and an empty cell


def make_scores(samples: Sequence[Sample], values: np.ndarray) -> Scores:
    """Pairs N samples with their scores, [N]."""
    columns = {name: [str(getattr(sample, name)) for sample in samples] for name in COLUMNS}
    return Scores(values, Origins([sample.live for sample in samples], columns))


def _escape_column_name(column: str) -> str:
    """Renames a column that a spreadsheet would evaluate, or that a score file reserves."""
    is_plain = column[0].isalnum() and column not in ("score", "is_bonafide")
    return column if is_plain else f"manifest_{column}"


def write_scores(
    path: Path,
    samples: Sequence[Sample],
    values: np.ndarray,
    captions: Mapping[int, str] | None = None,
) -> None:
    """Writes a manifest of N samples with their scores, [N], in the last column.

    `captions` maps row numbers to text, and adds a `caption` column.
    """
    extra_columns = {}
    if captions:
        extra_columns["caption"] = [captions.get(row, "") for row in range(len(samples))]
    text = format_manifest(samples, _escape_column_name, **extra_columns, score=values.tolist())
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def _parse_score(cell: str) -> float:
    """Returns NaN for a missing response, and infinity for text that is not a number."""
    try:
        return float(cell.replace("\N{MINUS SIGN}", "-") or "nan")
    except ValueError:
        return math.nan if cell.casefold() in NO_RESPONSE_VALUES else math.inf


def _parse_values(table: CsvTable) -> np.ndarray:
    cells = table.get_column("score")
    if comma_rows := [row for row, cell in enumerate(cells) if "," in cell]:
        has_points = any("." in cell for cell in cells)
        if has_points or all(THOUSANDS_PATTERN.fullmatch(cells[row]) for row in comma_rows):
            raise table.create_error(
                comma_rows[0],
                f"the comma in score '{cells[comma_rows[0]]}' could mark decimals or thousands. "
                "Write scores with a decimal point and no grouping",
            )
        cells = [cell.replace(",", ".") for cell in cells]
    values = np.array([*map(_parse_score, cells)])
    if len(invalid_rows := np.flatnonzero(np.isinf(values))):
        row = invalid_rows[0]
        message = f"score '{table.get_column('score')[row]}' is not a finite number"
        raise table.create_error(row, f"{message}. Write nan where there was no response")
    return values


def _parse_bonafide(cell: str) -> bool:
    if cell.casefold() not in ("true", "false"):
        raise ValueError("is neither True nor False")
    return cell.casefold() == "true"


def _merge_frames(
    table: CsvTable, values: np.ndarray, labels: Iterable[tuple[bool, str]]
) -> tuple[np.ndarray, np.ndarray]:
    """Averages frames by video, as Bob does. Returns each video's first row and mean score."""
    keys = (key or row for row, key in enumerate(table.get_column("video_key")))
    _, video_indices = factorize(zip(keys, labels, strict=True))
    sums = np.bincount(video_indices, np.nan_to_num(values))
    counts = np.bincount(video_indices, ~np.isnan(values))
    with np.errstate(invalid="ignore"):
        means = sums / counts
    return np.unique(video_indices, return_index=True)[1], means


def read_score_table(path: Path) -> CsvTable:
    """Reads the columns of the score file `path` as text."""
    return read_table(path, ("label", "score"), ("is_bonafide", "score"))


def read_score_values(path: Path, row_count: int) -> np.ndarray:
    """Reads only the scores, [row_count], of a file from `write_scores`. It skips all cleaning."""
    layout: dict[str, Any] = dict(delimiter=",", quotechar='"', comments=None, skiprows=1)
    try:
        return np.loadtxt(path, usecols=-1, encoding="utf-8", **layout).reshape(row_count)
    except ValueError as error:
        raise UserError(str(error)) from None


def read_scores(path: Path, live_label: str | None = None) -> Scores:
    """Reads a score file. `live_label` is the number that means live, if labels are numbers."""
    _, scores = parse_score_table(read_score_table(path), live_label)
    return scores


def parse_score_table(table: CsvTable, live_label: str | None = None) -> tuple[CsvTable, Scores]:
    """Parses a score file's labels and scores.

    Args:
        table: The result of `read_score_table`, or some of its rows.
        live_label: The number that means live, if labels are numbers.

    Returns:
        The table with one row for each of N samples, which merges Bob's frames, and N scores.
    """
    values = _parse_values(table)
    columns = {name: table.get_column(name) for name in COLUMNS}
    if "is_bonafide" in table.columns:
        live = table.parse_column("is_bonafide", _parse_bonafide)
        columns["attack"] = table.parse_column("attack", fold_name)
        if "video_key" in table.columns:
            rows, values = _merge_frames(table, values, zip(live, columns["attack"], strict=True))
            columns["video"] = table.get_column("video_key")
            live = [live[row] for row in rows]
            columns = {name: [cells[row] for row in rows] for name, cells in columns.items()}
            table = table.drop_rows({*range(len(table.lines))} - {*rows.tolist()})
    else:
        live, columns["attack"] = read_labels(table, live_label)
    try:
        scores = Scores(values, Origins(live, columns))
    except UserError as error:
        raise UserError(f"{table.path}: {error}") from None
    scores.are_probabilities = 0 <= np.nanmin(values) <= np.nanmax(values) <= 1
    return table, scores
