"""Builds the tables and notes of `fastk report` from runs and score files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from fastk.errors import UserError, suggest_name
from fastk.evaluation.evaluators import STANDARD_METRICS, list_scalar_metrics
from fastk.evaluation.reliability import MESSAGES
from fastk.evaluation.run_results import is_cross_validated
from fastk.evaluation.summary import LAST_TEN_NOTE, METRIC_DIRECTIONS, METRIC_HEADINGS, ORACLE_NOTE
from fastk.reporting.external_scores import add_external_rows, parse_sources
from fastk.reporting.runs import RunRecord, find_runs
from fastk.reporting.tables import secondary_grids
from fastk.reporting.tables.comparison import Comparison, compare_rows
from fastk.reporting.tables.grid import Grid
from fastk.reporting.tables.hyperparameters import Candidates, find_candidates
from fastk.reporting.tables.notes import describe_failures
from fastk.reporting.tables.published import PublishedRow, find_published_rows
from fastk.reporting.tables.results import build_results_grid
from fastk.reporting.tables.table import ResultTable, build_tables

DEFAULT_METRICS = ("hter", "auc", "tpr_at_fpr1")
SELECTION_NOTES = {
    "source_selected": "source_selected is the saved model: its checkpoint and threshold were "
    "chosen without the target.",
    "oracle": ORACLE_NOTE,
    "last_ten": LAST_TEN_NOTE,
    "validation": "validation is a run with no test data, on the data that chose its checkpoint "
    "and threshold, so it is optimistic.",
    "adapted": "adapted is a model fitted to a new camera, on captures held out of the fit: a "
    "test split, or else each fold, as scored by a temporary fit without it. A calibrated model's "
    "test has this selection too.",
}
MAX_RUN_NOTE_COUNT = 20
MAX_TITLE_NAME_COUNT = 8


@dataclass
class Section:
    """One table of a report, with its quoted results, its comparison and its formatted grids."""

    table: ResultTable
    published_rows: list[PublishedRow]
    comparison: Comparison | None
    candidates: Candidates
    grids: list[Grid]


def _collect_metric_directions(runs: Sequence[RunRecord]) -> dict[str, str | None]:
    """Returns, for built-in and plugin metrics, whether "higher" or "lower" is better."""
    directions: dict[str, str | None] = {
        name: direction for name, direction in METRIC_DIRECTIONS.items() if name in STANDARD_METRICS
    }
    for run in runs:
        for metrics in run.reported.values():
            for name in list_scalar_metrics(metrics):
                known_direction = directions.get(name) or METRIC_DIRECTIONS.get(name)
                directions[name] = known_direction or metrics.get("better", {}).get(name)
    return directions


def _describe_paths(prefix: str, paths: Sequence[Path]) -> list[str]:
    """Returns a note that names the first of `paths` and counts the rest; none for no paths."""
    if len(paths) > 1:
        return [f"{prefix}: {paths[0]} and {len(paths) - 1} more."]
    return [f"{prefix}: {path}." for path in paths]


def _merge_run_notes(runs: Sequence[RunRecord]) -> list[str]:
    """Returns each distinct note once. A note of only some runs is prefixed with their targets."""
    runs_by_note: dict[str, list[RunRecord]] = {}
    kinds: dict[str, str] = {}
    for run in runs:
        for note in run.results["notes"]:
            runs_by_note.setdefault(note, []).append(run)
        kinds.update(zip(run.results["notes"], run.results["note_kinds"], strict=False))
    trained_runs = {run for run in runs if not run.is_external}
    notes = []
    for note in sorted(runs_by_note, key=lambda note: kinds.get(note) != "incomplete"):
        targets = ", ".join(dict.fromkeys(run.target for run in runs_by_note[note]))
        notes.append(note if trained_runs <= {*runs_by_note[note]} else f"{targets}: {note}")
    if (omitted_count := len(notes) - MAX_RUN_NOTE_COUNT) > 0:
        notes[MAX_RUN_NOTE_COUNT:] = [f"{omitted_count} more notes are in the runs' own reports."]
    return notes


def _describe_different_samples(table: ResultTable) -> list[str]:
    targets = [
        target
        for target in table.targets
        if len({cell.test_fingerprints for cell in table.get_column(target)}) > 1
    ]
    if not targets:
        return []
    return [f"The rows were not all tested on the same samples of {', '.join(targets)}."]


class Report:
    """The tables and notes for a set of runs. `fastk.reporting.files` formats and writes it.

    Args:
        paths: Run directories, directories that hold runs, those of tests, and score files as
            NAME=SCORES.csv.
        title: By default, the names of the methods.
        metrics: The metrics that the tables show; by default DEFAULT_METRICS, and any plugin's.
        compared_labels: The labels of two rows for the paired comparison.
        notes: Text to put before the report's own notes.
        selection: The only selection to show.
        live_label: The number that means live in the score files, if their labels are numbers.
    """

    def __init__(
        self,
        paths: Sequence[str | Path],
        title: str = "",
        metrics: Sequence[str] = (),
        compared_labels: Sequence[str] = (),
        notes: Sequence[str] = (),
        selection: str | None = None,
        live_label: str | None = None,
    ) -> None:
        directories, score_files = parse_sources(paths, live_label)
        self.runs, unfinished_paths = find_runs(directories)
        tables = build_tables(self.runs)
        self.runs += add_external_rows(tables, score_files)
        self.metric_directions = _collect_metric_directions(self.runs)
        plugin_metrics = [name for name in self.metric_directions if name not in METRIC_HEADINGS]
        metrics = metrics or [*DEFAULT_METRICS, *plugin_metrics]
        self.metrics = validate_metrics(metrics, self.metric_directions)
        if selection and not any(selection in run.reported for run in self.runs):
            raise UserError(
                f"No run has the selection '{selection}'. source_selected needs validation data, "
                "and last_ten needs ten evaluations."
            )
        self.selection = selection
        for table in tables:
            table.selection = selection
        names = [*dict.fromkeys(run.name for run in self.runs)]
        self.title = title or ", ".join(names[:MAX_TITLE_NAME_COUNT])
        comparisons = compare_rows(tables, compared_labels, self.metrics)
        self.sections = [*map(self._build_section, tables, comparisons, strict=True)]
        self.notes = [*notes, *self._collect_notes(tables, unfinished_paths)]
        self.failures = [text for table in tables for text in describe_failures(table)]

    def _build_section(self, table: ResultTable, comparison: Comparison | None) -> Section:
        published_rows = find_published_rows(table) if table.is_shown("oracle") else []
        candidates = find_candidates(table)
        directions = {name: self.metric_directions[name] for name in self.metrics}
        grids = [
            build_results_grid(table, published_rows, directions, candidates),
            secondary_grids.build_interval_grid(table),
        ]
        if comparison:
            grids += [
                secondary_grids.build_comparison_grid(table, comparison, metric)
                for metric in self.metrics
            ]
        if self.selection:
            grids = [grid.filter_selection(self.selection) for grid in grids]
        grids.insert(0, secondary_grids.build_validation_grid(table, candidates))
        nonempty_grids = [grid for grid in grids if grid.rows]
        return Section(table, published_rows, comparison, candidates, nonempty_grids)

    def _collect_notes(self, tables: list[ResultTable], unfinished_paths: list[Path]) -> list[str]:
        duplicate_paths = [run.path for table in tables for run in table.duplicates]
        notes = _describe_paths("Unfinished, and left out", unfinished_paths)
        duplicate_prefix = "Left out, as another run has its config, data and seed"
        notes += _describe_paths(duplicate_prefix, duplicate_paths)
        for table in tables:
            notes += _describe_different_samples(table)
        selections = {selection for run in self.runs for selection in run.reported}
        if self.selection:
            selections = {self.selection}
            rows = [row for table in tables for row in table.rows]
            if labels := [row.label for row in rows if self.selection not in row.selections]:
                notes.append(f"Left out, as they have no {self.selection}: {'; '.join(labels)}.")
        notes += [note for selection, note in SELECTION_NOTES.items() if selection in selections]
        if any(is_cross_validated(run.results) for run in self.runs):
            notes.append(MESSAGES["out_of_fold"])
        return notes + _merge_run_notes(self.runs)

    @property
    def grids(self) -> list[Grid]:
        return [grid for section in self.sections for grid in section.grids]


def validate_metrics(metrics: Sequence[str], known_metrics: Collection[str]) -> list[str]:
    """Returns `metrics` without duplicates. Raises if one is not in `known_metrics`."""
    for metric in metrics:
        if metric not in known_metrics:
            raise UserError(
                f"A table has no metric '{metric}'. {suggest_name(metric, known_metrics)}"
            )
    return [*dict.fromkeys(metrics)]
