"""The notes under a table."""

from collections.abc import Callable
from functools import partial

from more_itertools import flatten

from fastk.evaluation.reliability import FAILURE_KINDS, Caveat
from fastk.evaluation.summary import merge_messages
from fastk.reporting.names import DATASET_TITLES, join_names
from fastk.reporting.tables.hyperparameters import Candidates
from fastk.reporting.tables.ranking import describe_unscored
from fastk.reporting.tables.table import ResultCell, ResultRow, ResultTable

MAX_FAILURE_NOTES, MAX_FAILURE_NOTES_PER_ROW = 8, 2
CHOICE_NOTE = (
    "The settings chosen (*) for a target have the lowest validation EER, with ties broken by "
    "the loss. Report those. Choosing by the target's metrics would tune on the test data."
)
NO_CHOICE_NOTE = (
    "Rows that differ only in their settings had no validation data, so nothing may be chosen from "
    "this table: that would tune on the test data. Set protocol.validation to choose."
)
SELECTION_CLAUSES = {
    "source_selected": "the checkpoint and threshold were chosen on source validation data",
    "oracle": "the checkpoint and threshold were chosen on the target's test data",
    "last_ten": "the last ten evaluations are averaged, each at the target's own threshold",
    "validation": "there was no test data, so the data that chose the model is reported",
    "adapted": "the model was fitted to other captures from the same camera",
}


def describe_datasets(table: ResultTable) -> str:
    """Returns a phrase that names the table's datasets, and how they were divided."""
    names = join_names([DATASET_TITLES.get(name, name) for name in table.title.split(", ")])
    runs = [run for run in table.runs if not run.is_external]
    if any(run.domain for run in runs):
        return f"{names}, with one training for all targets"
    is_left_out = all(run.split == "target" and "shots" not in run.setting for run in runs)
    if len(table.targets) > 1 and is_left_out:
        return f"{names}, with each target left out of training in turn"
    return names


def describe_run_counts(table: ResultTable) -> list[str]:
    """Returns a note on how many runs each cell averages; none if every cell has one."""
    counts = sorted({len(cell.runs) for row in table.rows for cell in row.cells.values()})
    if counts == [1]:
        return []
    kinds = "folds and seeds" if any(run.fold for run in table.runs) else "seeds"
    count_range = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    return [f"Mean ± standard deviation over {kinds}: {count_range} runs a cell."]


def describe_marks(table: ResultTable) -> list[str]:
    """Returns a note that names the marks of the table's rows; none if no row has one."""
    marks = [f"'{mark}'" for mark in dict.fromkeys(flatten(row.marks for row in table.rows))]
    if not marks:
        return []
    return [f"A row marked {' or '.join(marks)} is ranked only among rows with the same marks."]


def describe_choices(candidates: Candidates) -> list[str]:
    """Returns the notes that explain how hyper-parameters were chosen, or why they were not."""
    notes = (CHOICE_NOTE if candidate.rank else NO_CHOICE_NOTE for candidate in candidates.values())
    return [*dict.fromkeys(notes)]


def select_caveats(table: ResultTable, cell: ResultCell, selection: str) -> list[Caveat]:
    """Returns the cell's caveats, except `one_domain` in a table that tests several domains."""
    return [
        caveat
        for caveat in cell.collect_caveats(selection)
        if not (caveat["kind"] == "one_domain" and table.has_several_domains)
    ]


def _merge_cell_notes(
    table: ResultTable, get_notes: Callable[[ResultCell], list[str]]
) -> list[str]:
    """Returns each note once. A note of only some cells is prefixed with their rows and targets."""
    scopes: dict[str, list[str]] = {}
    headings = [*map(table.get_heading, table.targets)]
    for target, heading in zip(table.targets, headings, strict=True):
        notes_by_label = {
            row.label: get_notes(row.cells[target])
            for row in table.rows
            if target in row.cells and row.cells[target].selections
        }
        for note in dict.fromkeys(flatten(notes_by_label.values())):
            labels = [label for label, notes in notes_by_label.items() if note in notes]
            is_general = len(labels) == len(notes_by_label)
            scope = heading if is_general else f"{join_names(labels)} on {heading}"
            scopes.setdefault(note, []).append(scope)
    return [
        note if names == headings else f"{'; '.join(names)}: {note}"
        for note, names in scopes.items()
    ]


def describe_caveats(table: ResultTable, is_relevant: Callable[[Caveat], bool]) -> list[str]:
    """Returns the texts of the table's caveats for which `is_relevant` is true."""

    def get_notes(cell: ResultCell) -> list[str]:
        caveats = flatten(select_caveats(table, cell, selection) for selection in cell.selections)
        return [caveat["text"] for caveat in caveats if is_relevant(caveat)]

    return _merge_cell_notes(table, get_notes)


def describe_unscored_cells(table: ResultTable) -> list[str]:
    """Returns notes on the samples that have no score."""
    return _merge_cell_notes(table, partial(describe_unscored, table))


def describe_cell_failures(cell: ResultCell, selection: str) -> list[str]:
    """Returns a message for each way in which the cell's runs are no better than chance."""
    prefix = "In at least one run: " if len(cell.runs) > 1 else ""
    caveats = cell.collect_caveats(selection)
    return [prefix + caveat["text"] for caveat in caveats if caveat["kind"] in FAILURE_KINDS]


def _describe_row_failures(table: ResultTable, row: ResultRow) -> list[str]:
    notes, headings = [], []
    for target, cell in row.cells.items():
        failures = [
            (selection, text)
            for selection in cell.runs[0].metrics
            if all(selection in run.metrics for run in cell.runs)
            for text in describe_cell_failures(cell, selection)
        ]
        for text in merge_messages(failures, 0):
            headings.append(table.get_heading(target))
            notes.append(f"{row.label} on {headings[-1]}, {text}")
    if len(notes) <= MAX_FAILURE_NOTES_PER_ROW:
        return notes
    other_targets = ", ".join(dict.fromkeys(headings[1:]))
    return [f"{notes[0]} It fails {len(notes) - 1} more times, on {other_targets}: see report.csv."]


def describe_failures(table: ResultTable) -> list[str]:
    """Returns notes on the models that are no better than chance, on test or validation data."""
    notes = [note for row in table.rows for note in _describe_row_failures(table, row)]
    if len(notes) > MAX_FAILURE_NOTES:
        notes[MAX_FAILURE_NOTES:] = ["More results are no better than chance: see report.csv."]
    return notes
