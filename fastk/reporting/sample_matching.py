"""Matches the rows of an external score file to the test samples of runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from more_itertools import ilen, longest_common_prefix

from fastk.errors import UserError, format_list
from fastk.reporting.runs import RunRecord
from fastk.runtime.datasets.tables import CsvTable as CsvTable

PathParts = tuple[str, ...]
UNMATCHED = -1


@dataclass(frozen=True)
class _Match:
    run: RunRecord
    row_indices: np.ndarray  # for each of the run's samples, its row in the file or UNMATCHED
    mean_shared_parts: float  # the mean number of trailing path parts that the two have in common


def split_path(path: str) -> PathParts:
    """Returns a path's parts without the suffix, since a copy is often in another format."""
    if not path.strip("./\\"):
        return ()
    return Path(path.replace("\\", "/")).with_suffix("").parts


def _count_shared_parts(first: PathParts, second: PathParts) -> int:
    return ilen(longest_common_prefix([first[::-1], second[::-1]]))


def _match_run(run: RunRecord, file_paths: Sequence[PathParts]) -> _Match:
    """Paths must agree in as many trailing parts as are needed to distinguish the run's samples."""
    sample_paths = [*map(split_path, run.samples.csv_table.get_column("path"))]
    depth = 1
    while len({parts[-depth:] for parts in sample_paths}) < len({*sample_paths}):
        depth += 1
    unused_rows = defaultdict[PathParts, list[int]](list)
    for row, parts in enumerate(file_paths):
        unused_rows[parts[-depth:]].append(row)
    row_indices, shared_count = np.full(len(sample_paths), UNMATCHED), 0
    for index, parts in enumerate(sample_paths):
        if candidates := unused_rows[parts[-depth:]]:
            counts = [_count_shared_parts(parts, file_paths[row]) for row in candidates]
            row_indices[index] = candidates.pop(counts.index(max(counts)))
            shared_count += max(counts)
    return _Match(run, row_indices, shared_count / len(sample_paths))


def _make_leftover_error(
    table: CsvTable, matches: Sequence[_Match], leftover_rows: list[int]
) -> UserError:
    """Explains rows of no complete test set: as an incomplete test set, or else as extra rows."""
    for match in matches:
        missing_indices = np.flatnonzero(match.row_indices == UNMATCHED)
        if len(missing_indices) and np.isin(match.row_indices, leftover_rows).any():
            paths = match.run.samples.csv_table.get_column("path")
            return UserError(
                f"{table.path} lacks {len(missing_indices)} of the {len(paths)} test samples of "
                f"{match.run.target}. Give nan where there was no response."
                + format_list([paths[index] for index in missing_indices], 5)
            )
    first_row, *other_rows = leftover_rows
    path = table.get_column("path")[first_row]
    message = f"{path} is a repeat, or no test sample; so are {len(other_rows)} more"
    return table.create_error(first_row, message)


def match_by_path(table: CsvTable, runs: Sequence[RunRecord]) -> dict[RunRecord, np.ndarray]:
    """Returns, for each run whose test set is in `table`, the row index of each of its samples.

    Raises if a row of `table` belongs to no complete test set.
    """
    file_paths = [*map(split_path, table.get_column("path"))]
    matches = [_match_run(run, file_paths) for run in runs]
    matches.sort(key=lambda match: -match.mean_shared_parts)
    rows_by_run, used_rows = {}, set[int]()
    for match in matches:
        rows = {*match.row_indices.tolist()}
        if UNMATCHED in rows or rows & used_rows:
            continue
        targets = {
            other.run.target
            for other in matches
            if other.mean_shared_parts == match.mean_shared_parts and {*other.row_indices} == rows
        }
        if len(targets) > 1:
            raise UserError(
                f"The paths in {table.path} fit several targets: {', '.join(sorted(targets))}. "
                "Add their parent directories."
            )
        rows_by_run[match.run] = match.row_indices
        used_rows |= rows
    if leftover_rows := sorted({*range(len(file_paths))} - used_rows):
        raise _make_leftover_error(table, matches, leftover_rows)
    return rows_by_run


def match_by_domain(table: CsvTable, runs: Sequence[RunRecord]) -> dict[RunRecord, np.ndarray]:
    """Returns the row indices of each target's first run, for a `table` that names no samples."""
    runs_by_target = {run.target: run for run in reversed(runs)}
    domains = np.array(table.get_column("domain"))
    if len(runs_by_target) == 1:
        return {runs[0]: np.arange(len(domains))}
    if not {*domains} <= runs_by_target.keys():
        raise UserError(
            f"{table.path} needs a column `path`, or a column `domain` with the targets' names: "
            f"{', '.join(runs_by_target)}."
        )
    return {
        runs_by_target[domain]: np.flatnonzero(domains == domain)
        for domain in dict.fromkeys(domains)
    }
