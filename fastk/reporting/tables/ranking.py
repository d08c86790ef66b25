"""Decides which rows may be ranked against each other. The marks and the headline both use it."""

from collections.abc import Sequence
from itertools import combinations

from fastk.evaluation.summary import METRIC_HEADINGS, format_percent
from fastk.reporting.grouping import group_by
from fastk.reporting.tables.hyperparameters import Candidates
from fastk.reporting.tables.table import ResultCell, ResultRow, ResultTable
from fastk.reporting.tables.variants import has_same_code, has_same_training_data

# Fractions of a class. A sample with no score counts as rejected, which lowers APCER.
MAX_UNSCORED_RATE = 0.25
MAX_UNSCORED_EXCESS = 0.05  # over the row of the same target with the lowest rate
CLASS_NAMES = {"live": "live samples", "spoof": "attacks"}


def round_as_printed(metric: str, value: float) -> float:
    """Rounds `value` to the digits that a table shows, so that equal texts rank as a tie."""
    return round(100 * value, 2) if metric in METRIC_HEADINGS else float(f"{value:.4g}")


def has_too_many_unscored(table: ResultTable, cell: ResultCell) -> bool:
    """Returns whether so many of the cell's samples have no score that it cannot be ranked."""
    cells = table.get_column(cell.target)
    for name, rate in cell.unscored_rates.items():
        lowest_rate = min(other.unscored_rates.get(name, rate) for other in cells)
        if rate > min(MAX_UNSCORED_RATE, lowest_rate + MAX_UNSCORED_EXCESS):
            return True
    return False


def describe_unscored(table: ResultTable, cell: ResultCell) -> list[str]:
    """Returns a note on the cell's samples that have no score, or no note if there are none."""
    if not any(cell.unscored_rates.values()):
        return []
    rates = ", ".join(
        f"{name} {format_percent(rate)}%" for name, rate in cell.unscored_rates.items()
    )
    run = max(cell.runs, key=lambda run: sum(run.unscored_counts.values()))
    totals = run.reported[run.selection]["samples"]
    counts = " and ".join(
        f"{count} of {totals[name]} {CLASS_NAMES[name]}"
        for name, count in run.unscored_counts.items()
        if count
    )
    bound = "up to " if len(cell.runs) > 1 else ""
    note = f"No score for {bound}{counts} (no face in {rates}), which count as rejected."
    if has_too_many_unscored(table, cell):
        note += " This result is not ranked."
    return [note]


def _is_rankable(
    table: ResultTable, row: ResultRow, target: str, selection: str, candidates: Candidates
) -> bool:
    if not (cell := row.get_cell(target, selection)):
        return False
    # Ranking a setting that validation did not choose would invite tuning on the test data.
    candidate = candidates.get((row.label, target))
    if candidate and not candidate.is_chosen:
        return False
    has_known_samples = all(run.has_known_samples for run in cell.runs)
    return has_known_samples and not has_too_many_unscored(table, cell)


def find_rankable_rows(
    table: ResultTable, targets: Sequence[str], selection: str, candidates: Candidates
) -> list[ResultRow]:
    """Returns the rows whose results of `selection` can be ranked on all of `targets`."""
    return [
        row
        for row in table.rows
        if all(_is_rankable(table, row, target, selection, candidates) for target in targets)
    ]


def _has_same_training(first: ResultCell, second: ResultCell) -> bool:
    return first.runs[0].data_warnings == second.runs[0].data_warnings and all(
        any(has_same_training_data(run, other) for other in other_cell.runs)
        for cell, other_cell in ((first, second), (second, first))
        for run in cell.runs
    )


def find_mismatch(rows: Sequence[ResultRow], targets: Sequence[str]) -> str | None:
    """Names what prevents ranking `rows` on `targets`; None if their data and code agree.

    A score file records neither training data nor code, so only its test samples are compared.
    """
    for target in targets:
        cells = [row.cells[target] for row in rows]
        if len({cell.test_fingerprints for cell in cells}) > 1:
            return "test samples"
        trained_cells = [cell for cell in cells if not cell.runs[0].is_external]
        if not all(_has_same_training(*pair) for pair in combinations(trained_cells, 2)):
            return "training data"
        first_runs = [cell.runs[0] for cell in trained_cells]
        if not all(has_same_code(*pair) for pair in combinations(first_runs, 2)):
            return "code"
    return None


def group_ranked_rows(
    table: ResultTable, targets: Sequence[str], selection: str, candidates: Candidates
) -> list[list[ResultRow]]:
    """Returns the groups of rows that are ranked together: one for each kind of extra data."""
    rows = find_rankable_rows(table, targets, selection, candidates)
    groups = group_by(rows, lambda row: row.extra_data)
    return [group for group in groups if not find_mismatch(group, targets)]


def describe_mismatches(table: ResultTable, candidates: Candidates) -> list[str]:
    """Returns a note for each cause that prevents ranking, with the targets that it affects."""
    headings: dict[str, dict[str, None]] = {}
    for target in table.targets:
        for selection in table.shown_selections:
            rows = find_rankable_rows(table, [target], selection, candidates)
            for group in group_by(rows, lambda row: row.extra_data):
                if mismatch := find_mismatch(group, [target]):
                    headings.setdefault(mismatch, {})[table.get_heading(target)] = None
    return [
        f"Rows are not ranked on {', '.join(names)}, because their {mismatch} "
        f"{'differ' if mismatch.endswith('s') else 'differs'}."
        for mismatch, names in headings.items()
    ]
