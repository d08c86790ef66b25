"""Adds score files, of other systems or of `fastk test --out`, to a report as rows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import unique_everseen

from fastk.errors import UserError
from fastk.evaluation.evaluators import Evaluation, Metrics
from fastk.evaluation.metrics import Scores
from fastk.evaluation.reliability import add_caveats
from fastk.evaluation.run_results import build_results
from fastk.evaluation.saved_evaluation import (
    LEAK_NOTE_KINDS,
    SCORE_FILE,
    is_saved_evaluation,
    read_evaluation,
)
from fastk.evaluation.score_files import parse_score_table, read_score_table, read_scores
from fastk.reporting.runs import RunRecord
from fastk.reporting.sample_matching import match_by_domain, match_by_path, split_path
from fastk.reporting.sample_table import SampleTable
from fastk.reporting.tables.table import ResultCell, ResultRow, ResultTable
from fastk.runtime.calibration.record import SELECTION_PREFIX
from fastk.runtime.common.files import generate_numbered_names
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.datasets.tables import CsvTable as CsvTable

UNCHECKED_NOTE = "{} names no files, so its samples cannot be checked and it is not ranked."


@dataclass(frozen=True)
class ScoreFile:
    """The argument NAME=SCORES.csv[,DEV.csv]. The scores in `dev_path` set the threshold.

    For the directory of a test, `evaluation` is its test.json, which has the threshold.
    """

    name: str
    path: Path
    dev_path: Path | None = None
    live_label: str | None = None
    evaluation: dict[str, Any] | None = None


def parse_evaluation(directory: Path, name: str = "") -> ScoreFile:
    """Reads the directory of a test. By default it has the name of the model."""
    directory = directory.expanduser()
    evaluation = read_evaluation(directory)
    return ScoreFile(name or evaluation["model"], directory / SCORE_FILE, evaluation=evaluation)


def parse_sources(
    arguments: Sequence[str | Path], live_label: str | None = None
) -> tuple[list[Path], list[ScoreFile]]:
    """Separates `arguments` into directories and score files, whose labels use `live_label`."""
    directories, score_files = [], []
    for argument in map(str, arguments):
        name, _, paths = argument.partition("=")
        if is_saved_evaluation(Path(argument)):
            score_files.append(parse_evaluation(Path(argument)))
        elif not (name and paths) or Path(argument).expanduser().exists():
            directories.append(Path(argument))
        elif is_saved_evaluation(Path(paths)):
            score_files.append(parse_evaluation(Path(paths), name))
        elif "," not in paths or Path(paths).expanduser().is_file():
            score_files.append(ScoreFile(name, Path(paths).expanduser(), None, live_label))
        else:
            path, dev_path = (Path(part).expanduser() for part in paths.split(",", 1))
            score_files.append(ScoreFile(name, path, dev_path, live_label))
    return directories, score_files


def _list_sample_names(table: CsvTable) -> list[str]:
    return table.get_column("video_key" if "video_key" in table.columns else "path")


def _hash_samples(samples: SampleTable) -> str:
    """Returns a digest of the samples and their labels. The order of named samples is ignored."""
    names, labels = _list_sample_names(samples.csv_table), samples.live.tolist()
    if not any(names):
        return hash_values(labels)
    return hash_values(sorted(zip(map(split_path, names), labels, strict=True)))


def _check_labels(samples: SampleTable, sample_order: np.ndarray, reference: RunRecord) -> None:
    differing_rows = sample_order[samples.live[sample_order] != reference.samples.live]
    if len(differing_rows):
        raise samples.csv_table.create_error(
            differing_rows[0],
            f"its label is not that of the runs' data, and {len(differing_rows)} in all differ",
        )


class ExternalRun(RunRecord):
    """One target's rows of a score file. Its metrics are those of `fastk score`.

    Args:
        file: The file's name in the report, and its paths.
        table: The file's rows for this target.
        reference: A run on the same target, if the report has one.
        sample_order: For each sample of `reference`, its row index in `table`; None if the file
            names no samples. The subjects and clips of `reference` then give the intervals.
    """

    is_external = True

    def __init__(
        self,
        file: ScoreFile,
        table: CsvTable,
        reference: RunRecord | None = None,
        sample_order: np.ndarray | None = None,
    ) -> None:
        self.name, self.seed, self.split, self._path = file.name, 0, "target", file.path
        self.target = reference.target if reference else "test"
        self.protocol = reference.protocol if reference else {}
        self.config, self.setting, self.method, self.records, self.siblings = {}, {}, {}, {}, []

        table, scores = parse_score_table(table, file.live_label)
        self.reported, notes = self._compute_metrics(file, scores)

        samples = SampleTable(table, scores.origins)
        if reference and sample_order is not None:
            _check_labels(samples, sample_order, reference)
            samples = reference.samples
            scores = Scores(scores.values[sample_order], samples.origins)
            self.fingerprints = {"target": reference.fingerprints[reference.split]}
            self.reported = {
                name: add_caveats(value, scores) for name, value in self.reported.items()
            }
        else:
            self.fingerprints = {"target": _hash_samples(samples)}
            self.has_known_samples = not reference and any(_list_sample_names(table))
            if not self.has_known_samples:
                notes.append(UNCHECKED_NOTE.format(file.path))
        self._loaded = dict.fromkeys(self.reported, (samples, scores))
        self.results = build_results(
            "external",
            notes=notes,
            history=[],
            validation=None,
            validation_method="external",
            data={},
        )

    def _compute_metrics(
        self, file: ScoreFile, scores: Scores
    ) -> tuple[dict[str, Metrics], list[str]]:
        """Returns the metrics by selection, and notes on them."""
        dev_scores = read_scores(file.dev_path, file.live_label) if file.dev_path else None
        evaluation = Evaluation()
        metrics, dev_failures = evaluation.evaluate_at_dev_threshold(scores, dev_scores)
        reported = {metrics["selection"]: metrics, "oracle": evaluation(scores, None)}
        notes = [f"{file.dev_path}, which set a threshold: {text}" for text in dev_failures]
        return reported, notes

    @property
    def path(self) -> Path:
        return self._path


class EvaluatedRun(ExternalRun):
    """The directory of a test, with the metrics that it stored at the model's own threshold."""

    def _compute_metrics(
        self, file: ScoreFile, scores: Scores
    ) -> tuple[dict[str, Metrics], list[str]]:
        assert file.evaluation
        metrics, stored_notes = file.evaluation["metrics"], file.evaluation["notes"]
        origin = metrics["selection"]
        if any(note.kind in LEAK_NOTE_KINDS for note in stored_notes):
            selection = "validation"
        elif origin == "adapted" or origin.startswith(SELECTION_PREFIX):
            selection = "adapted"
        else:
            selection = "source_selected"
        notes = [
            f"It is at its own threshold, {metrics['threshold']:.4g} ({origin}).",
            *stored_notes,
        ]
        reported = {selection: metrics}
        if selection == "source_selected":  # as for a run's target
            reported["oracle"] = Evaluation()(scores, None)
        return reported, [f"{file.path.parent}: {note}" for note in notes]


def _split_by_target(
    file: ScoreFile, references: Sequence[RunRecord]
) -> Iterator[tuple[ExternalRun, RunRecord | None]]:
    """Yields each target's part of `file`, with the one of `references` on that target."""
    table = read_score_table(file.path)
    if not references:
        yield ExternalRun(file, table), None
        return
    has_paths = any(table.get_column("path")) and "video_key" not in table.columns
    match_rows = match_by_path if has_paths else match_by_domain
    for reference, row_indices in match_rows(table, references).items():
        target_table = table.drop_rows({*range(len(table.lines))} - {*row_indices.tolist()})
        sample_order = row_indices.argsort().argsort() if has_paths else None
        yield ExternalRun(file, target_table, reference, sample_order), reference


def _get_sample_key(run: RunRecord) -> Any:
    """Returns a key that is equal for the seeds of one name. Unnamed samples are only counted."""
    if run.has_known_samples:
        return run.fingerprints["target"]
    return run.reported["oracle"]["samples"]


def _find_cell(table: ResultTable, rows: list[ResultRow], run: RunRecord) -> ResultCell:
    """Returns the cell among `rows` with the samples of `run`. Adds a row if there is none."""
    for row in rows:
        cell = row.cells.setdefault(run.target, ResultCell([]))
        if not cell.runs or _get_sample_key(cell.runs[0]) == _get_sample_key(run):
            return cell
    variant = f"data version {len(rows) + 1}" if rows else ""
    row = ResultRow({run.target: ResultCell([])}, run.name, variant=variant)
    rows.append(row)
    table.rows.append(row)
    return row.cells[run.target]


def _add_evaluation(
    tables_by_data: dict[str, ResultTable],
    table_by_reference: dict[RunRecord, ResultTable],
    file: ScoreFile,
) -> RunRecord:
    """Adds a test as a row: beside the runs with its samples, or else in its data's own table."""
    assert file.evaluation
    scores = read_score_table(file.path)
    try:
        ((reference, row_indices),) = match_by_path(scores, [*table_by_reference]).items()
        run = EvaluatedRun(file, scores, reference, row_indices)
        table = table_by_reference[reference]
    except UserError, ValueError:  # its samples are not those of exactly one target
        run, data_name = EvaluatedRun(file, scores), file.evaluation["data"]
        run.target = data_name
        table = tables_by_data.setdefault(data_name, ResultTable(data_name, []))
    # Two tests are never seeds of one cell: they differ in their model or their threshold.
    labels = {row.label for row in table.rows}
    variants = chain([""], generate_numbered_names(file.path.absolute().parent.name))
    rows = (ResultRow({run.target: ResultCell([run])}, run.name, variant=name) for name in variants)
    table.rows.append(next(row for row in rows if row.label not in labels))
    return run


def add_external_rows(tables: list[ResultTable], files: Sequence[ScoreFile]) -> list[RunRecord]:
    """Adds each file to the table of its samples, and returns the added runs.

    Files with the same name and samples are seeds of one cell.
    """
    table_by_run = {run: table for table in tables for run in table.runs}
    tested_runs = [run for run in table_by_run if run.reported]
    references = [
        *unique_everseen(tested_runs, lambda run: (run.target, run.fingerprints[run.split]))
    ]
    method_names = {row.method for table in tables for row in table.rows}
    evaluations = [
        *unique_everseen(
            (file for file in files if file.evaluation), lambda file: file.path.resolve()
        )
    ]
    files = [file for file in files if not file.evaluation]
    if files and not references:
        tables.append(ResultTable("the score files", []))
    rows_by_name = defaultdict[tuple[int, str], list[ResultRow]](list)
    added_runs: list[RunRecord] = []
    for file in files:
        if file.name in method_names:
            raise UserError(f"A run is named '{file.name}' too. Give {file.path} another name.")
        for run, reference in _split_by_target(file, references):
            table = table_by_run[reference] if reference else tables[-1]
            cell = _find_cell(table, rows_by_name[id(table), file.name], run)
            run.seed = len(cell.runs)
            cell.runs.append(run)
            added_runs.append(run)
    tables_by_data: dict[str, ResultTable] = {}
    table_by_reference = {run: table_by_run[run] for run in references}
    added_runs += [
        _add_evaluation(tables_by_data, table_by_reference, file) for file in evaluations
    ]
    tables += tables_by_data.values()
    return added_runs
