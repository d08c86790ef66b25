"""The main grid, as in the papers: methods by targets, with means and the best values marked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from more_itertools import map_reduce

from fastk.evaluation.summary import METRIC_HEADINGS
from fastk.reporting.grouping import group_by
from fastk.reporting.names import join_nonempty
from fastk.reporting.tables import notes, ranking
from fastk.reporting.tables.grid import MEAN_HEADING, Column, Grid, GridCell, GridRow, Mark
from fastk.reporting.tables.hyperparameters import Candidates
from fastk.reporting.tables.published import PublishedRow
from fastk.reporting.tables.table import MetricSummary, ResultCell, ResultRow, ResultTable

MARKS: tuple[Mark, ...] = ("best", "second")
ColumnKey = tuple[Sequence[str], str]  # the targets that a column averages, and its metric


def _summarize_targets(
    row: ResultRow, targets: Sequence[str], selection: str, metric: str
) -> MetricSummary:
    """Averages over `targets`. The mean has a deviation only if they all have the same seeds."""
    cells = [cell for target in targets if (cell := row.get_cell(target, selection))]
    values = [cell.get_values(selection, metric) for cell in cells]
    if len(cells) < len(targets) or any(None in cell_values for cell_values in values):
        return MetricSummary()
    mean = fmean(map(fmean, values))
    runs = [run for cell in cells for run in cell.runs]
    seed_groups = group_by(runs, lambda run: (run.seed, run.fold))
    if len(seed_groups) < 2 or any(len(group) < len(cells) for group in seed_groups):
        return MetricSummary(mean)
    seed_means = [fmean(ResultCell(group).get_values(selection, metric)) for group in seed_groups]
    return MetricSummary(mean, stdev(seed_means))


def _assign_marks[Key](values: Mapping[Key, float], direction: str) -> dict[Key, Mark]:
    """Marks the best two distinct values, but never the worst. Equal values share a mark."""
    order = sorted({*values.values()}, reverse=direction == "higher")
    marks = dict(zip(order[:-1], MARKS, strict=False))
    return {key: marks[value] for key, value in values.items() if value in marks}


def _build_column(
    table: ResultTable, column: ColumnKey, direction: str | None, candidates: Candidates
) -> list[GridCell]:
    """Returns a cell for each of `table.lines`. With `direction` None, none is marked."""
    targets, metric = column
    cells, values = {}, {}
    for row, selection in table.lines:
        summary = _summarize_targets(row, targets, selection, metric)
        cells[row.label, selection] = GridCell.from_metric(metric, *summary)
        if summary.mean is not None:
            values[row.label, selection] = ranking.round_as_printed(metric, summary.mean)
    if not direction:
        return [*cells.values()]
    for selection in table.shown_selections:
        for rows in ranking.group_ranked_rows(table, targets, selection, candidates):
            keys = values.keys() & {(row.label, selection) for row in rows}
            for key, mark in _assign_marks({key: values[key] for key in keys}, direction).items():
                cells[key] = replace(cells[key], mark=mark)
    return [*cells.values()]


def _build_rows(
    table: ResultTable,
    columns: Sequence[ColumnKey],
    directions: Mapping[str, str | None],
    candidates: Candidates,
) -> list[GridRow]:
    cells_by_column = [
        _build_column(table, (targets, metric), directions[metric], candidates)
        for targets, metric in columns
    ]
    rows = []
    for (row, selection), *cells in zip(table.lines, *cells_by_column, strict=True):
        for target_index, target in enumerate(table.targets):
            candidate = candidates.get((row.label, target))
            if selection == "source_selected" and candidate and candidate.is_chosen:
                first_index = target_index * len(directions)
                cells[first_index] = replace(cells[first_index], is_chosen=True)
        rows.append(GridRow([row.label, selection], cells))
    return rows


def _format_quoted_cell(row: PublishedRow, targets: Sequence[str], metric: str) -> GridCell:
    if not all(metric in row.metrics.get(target, {}) for target in targets):
        return GridCell()
    return GridCell.from_metric(metric, fmean(row.metrics[target][metric] for target in targets))


def _build_published_rows(
    published_rows: Sequence[PublishedRow], columns: Sequence[ColumnKey]
) -> tuple[list[GridRow], list[str]]:
    """Returns the rows that have a value in `columns`, and a note that cites their sources."""
    citations: dict[str, str] = {}
    rows = []
    for row in published_rows:
        cells = [_format_quoted_cell(row, targets, metric) for targets, metric in columns]
        if not all(cell.is_empty for cell in cells):
            citation = citations.setdefault(row.source, f"[{len(citations) + 1}]")
            label = f"{row.method} ({row.training})" if row.training else row.method
            rows.append(GridRow([label, f"quoted {citation}"], cells, citation))
    if not rows:
        return [], []
    sources = "; ".join(f"{citation} {source}" for source, citation in citations.items())
    return rows, [f"Quoted results were not run here, and compare with oracle: {sources}."]


def _describe_selections(selections: Sequence[str]) -> list[str]:
    clauses = notes.SELECTION_CLAUSES
    if len(selections) == 1:
        return [f"{clauses[selections[0]].capitalize()}."]
    return [f"With {selection}, {clauses[selection]}." for selection in selections]


def build_results_grid(
    table: ResultTable,
    published_rows: Sequence[PublishedRow],
    directions: Mapping[str, str | None],
    candidates: Candidates,
) -> Grid:
    """Returns the main grid of `table`.

    Args:
        table: The runs to show.
        published_rows: Published results to show under them.
        directions: For each metric to show, whether "higher" or "lower" is better, if known.
        candidates: The hyper-parameter settings among which validation chose.
    """
    groups = [(table.get_heading(target), [target]) for target in table.targets]
    targets_by_subset = map_reduce(
        table.targets, lambda target: table.get_column(target)[0].runs[0].modalities
    )
    for subset, targets in targets_by_subset.items():
        if len(targets) > 1:
            groups.append((join_nonempty(MEAN_HEADING, subset), targets))
    column_keys = [(targets, metric) for _, targets in groups for metric in directions]
    headings = [METRIC_HEADINGS.get(metric, metric) for metric in directions]
    published_grid_rows, citation_notes = _build_published_rows(published_rows, column_keys)
    grid_notes = [
        *notes.describe_failures(table),
        *notes.describe_unscored_cells(table),
        *notes.describe_run_counts(table),
        *notes.describe_marks(table),
        *notes.describe_choices(candidates),
        *ranking.describe_mismatches(table, candidates),
        *notes.describe_caveats(table, lambda caveat: caveat.get("metric") in directions),
        *citation_notes,
    ]
    caption = [
        f"on {notes.describe_datasets(table)}; rates are in %.",
        *_describe_selections(table.shown_selections),
        *grid_notes,
    ]
    return Grid(
        f"Results on {table.title}, in %",
        ["Method", "Selection"],
        [Column(group, heading) for group, _ in groups for heading in headings],
        _build_rows(table, column_keys, directions, candidates),
        grid_notes,
        published_grid_rows,
        " ".join(caption),
    )
