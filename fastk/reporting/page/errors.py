"""A model's misclassifications: grouped by each column of the manifest, and sample by sample."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from more_itertools import longest_common_prefix

from fastk.evaluation.saved_evaluation import DECISION_COLUMNS
from fastk.evaluation.summary import format_percent
from fastk.reporting.grouping import group_by
from fastk.reporting.names import join_nonempty
from fastk.reporting.runs import RunRecord
from fastk.reporting.sample_table import SampleTable
from fastk.reporting.tables.grid import Column, Grid, GridCell, GridRow
from fastk.reporting.tables.table import ResultCell

IGNORED_COLUMNS = {"path", "label", "video", "caption", "score", "", *DECISION_COLUMNS}
REQUIRED_COLUMNS = {"attack", "domain"}  # shown even if they have only one value
MAX_GROUP_COUNT = 12  # per column; beyond it, only the groups with the most errors are shown
MAX_COLUMN_COUNT = 30
BREAKDOWN_COLUMNS = [
    *(Column("Live", "Samples"), Column("Live", "Rejected, %")),
    *(Column("Attacks", "Samples"), Column("Attacks", "Accepted, %")),
]


@dataclass(frozen=True)
class Misclassification:
    row_index: int  # in the score file
    path: Path
    name: str  # the path, without the directories common to all samples
    live: bool
    attack: str
    score: float  # NaN: no face was found
    caption: str


def _count_errors(cell: ResultCell, column: str) -> dict[str, np.ndarray]:
    """Returns, for each value of `column`, [[live, rejected], [attacks, accepted]] over runs."""
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, 2)))
    for runs in group_by(cell.runs, lambda run: run.samples):
        samples = runs[0].samples
        error_counts = np.sum([run.compute_error_mask(cell.selections[0]) for run in runs], axis=0)
        values, indices = samples.encode_column(column)
        sums = [
            [
                np.bincount(indices, mask * weight, len(values))
                for weight in (len(runs), error_counts)
            ]
            for mask in (samples.live, ~samples.live)
        ]
        for value, value_counts in zip(values, np.moveaxis(np.array(sums), -1, 0), strict=True):
            counts[value] += value_counts
    return counts


def _is_grouping_column(samples: SampleTable, column: str) -> bool:
    values, indices = samples.encode_column(column)
    is_identifier = len(values) > max(MAX_GROUP_COUNT, len(indices) / 2)
    if is_identifier or values == [""]:
        return False
    return len(values) > 1 or column in REQUIRED_COLUMNS


def _format_counts(counts: np.ndarray, run_count: int) -> list[GridCell]:
    """Returns the sample count and the error rate of each class."""
    cells = []
    for total, error_count in counts:
        if total:
            cells += [
                GridCell(f"{total / run_count:.0f}"),
                GridCell(format_percent(error_count / total)),
            ]
        else:
            cells += [GridCell(), GridCell()]
    return cells


def build_breakdown_grid(cell: ResultCell) -> Grid:
    """Returns the error rates by each column that divides the samples into groups."""
    run, run_count, rows, notes = cell.runs[0], len(cell.runs), [], []
    columns = [name for name in run.samples.csv_table.columns if name not in IGNORED_COLUMNS]
    for column in columns[:MAX_COLUMN_COUNT]:
        if not _is_grouping_column(run.samples, column):
            continue
        groups = [*_count_errors(cell, column).items()]
        if len(groups) > MAX_GROUP_COUNT:
            groups.sort(key=lambda group: -group[1][:, 1].sum())
            notes.append(f"For {column}, only the {MAX_GROUP_COUNT} values with the most errors.")
        empty_label = "none" if column == "attack" else "not given"
        for value, counts in groups[:MAX_GROUP_COUNT]:
            rows.append(GridRow([column, value or empty_label], _format_counts(counts, run_count)))
    title = join_nonempty("Errors", *dict.fromkeys([cell.selections[0], run.score_source]))
    if run_count > 1:
        title += f", mean of {run_count} runs"
    return Grid(title, ["By", "Value"], BREAKDOWN_COLUMNS, rows, notes)


def find_error_rows(run: RunRecord, live: bool) -> np.ndarray:
    """Returns the row indices of the false rejects (if `live`) or false accepts, worst first."""
    rows = np.flatnonzero(run.compute_error_mask(run.selection) & (run.samples.live == live))
    scores = run.scores.values[rows]
    return rows[np.argsort(scores if live else -scores, kind="stable")]


def find_worst_errors(run: RunRecord, live: bool, count: int) -> list[Misclassification]:
    """Returns the `count` worst false rejects (if `live`) or false accepts."""
    paths, attacks, captions = map(run.samples.csv_table.get_column, ("path", "attack", "caption"))
    common_prefix = "".join(longest_common_prefix([min(paths), max(paths)]))
    name_start = common_prefix.replace("\\", "/").rfind("/") + 1
    return [
        Misclassification(
            row_index=row,
            path=Path(paths[row]),
            name=paths[row][name_start:] or f"row {row + 1}",
            live=live,
            attack=attacks[row],
            score=run.scores.values[row],
            caption=captions[row],
        )
        for row in find_error_rows(run, live)[:count].tolist()
    ]
