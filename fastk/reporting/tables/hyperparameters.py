"""Chooses among a method's hyper-parameter settings by their validation metrics."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

from fastk.evaluation.metrics import compute_log_loss
from fastk.reporting.grouping import cluster_by
from fastk.reporting.runs import RunRecord
from fastk.reporting.tables.table import ResultCell, ResultRow, ResultTable
from fastk.reporting.tables.variants import has_same_code

# These protocol keys configure preprocessing. The other keys define the experiment.
TUNABLE_PREFIXES = ("crop.", "train_frames.", "test_frames.")


class ValidationRank(NamedTuple):
    """The sort key of a setting; lower is better. Training chooses checkpoints by the same key."""

    eer: float
    loss: float


@dataclass(frozen=True)
class Candidate:
    """One setting on one target. Without validation data, it has no rank and is not chosen."""

    rank: ValidationRank | None
    is_chosen: bool


Candidates = dict[tuple[str, str], Candidate]  # by row label and target


def _make_experiment_key(run: RunRecord) -> str:
    setting = [item for item in run.setting.items() if not item[0].startswith(TUNABLE_PREFIXES)]
    return repr([run.name, sorted(setting), run.data_warnings, run.split, run.data_key])


def _is_same_experiment(target: str, first_row: ResultRow, second_row: ResultRow) -> bool:
    first, second = first_row.cells[target].runs[0], second_row.cells[target].runs[0]
    if first.name != second.name or not has_same_code(first, second):
        return False
    return _make_experiment_key(first) == _make_experiment_key(second)


def _compute_rank(cell: ResultCell) -> ValidationRank | None:
    if not all("validation" in run.metrics for run in cell.runs):
        return None
    eer = round(fmean(cell.get_values("validation", "eer")), 12)
    return ValidationRank(
        eer, fmean(compute_log_loss(run.load_scores("validation")) for run in cell.runs)
    )


def find_candidates(table: ResultTable) -> Candidates:
    """Ranks the cells that differ from another cell only in hyper-parameters.

    Each target has its own choice, since one target's validation data may contain another target.
    """
    trained_rows = [
        row for row in table.rows if not row.runs[0].is_external and row.runs[0].split != "adapted"
    ]
    candidates: Candidates = {}
    for target in table.targets:
        target_rows = [row for row in trained_rows if target in row.cells]
        for rows in cluster_by(target_rows, partial(_is_same_experiment, target)):
            if len(rows) < 2:
                continue
            ranks = [_compute_rank(row.cells[target]) for row in rows]
            best_rank = min(filter(None, ranks)) if all(ranks) else None
            for row, rank in zip(rows, ranks, strict=True):
                is_chosen = best_rank is not None and rank == best_rank
                candidates[row.label, target] = Candidate(rank, is_chosen)
    return candidates
