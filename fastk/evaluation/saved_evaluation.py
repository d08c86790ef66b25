"""The directory of `fastk test --out`: test.json, and each file's score."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastk.errors import UserError
from fastk.evaluation.evaluators import Metrics
from fastk.evaluation.presentation_rates import GroupRates, compute_group_rates
from fastk.evaluation.score_files import write_scores
from fastk.runtime import VERSION
from fastk.runtime.common.files import compute_checksums, verify_file
from fastk.runtime.common.json_files import FORMAT, read_json, require_format, require_keys
from fastk.structures import Note, Sample

RECORD_FILE, SCORE_FILE = "test.json", "scores.csv"
DECISION_COLUMNS = ("decision", "retry_reason")
RESPONSE_LABELS = ("live", "spoof")
LEAK_NOTE_KINDS = ("test_leak", "calibration_leak")  # the test files shaped the model
RECORD_TYPES = {
    **dict.fromkeys(("model", "data"), str),
    **dict.fromkeys(("metrics", "sha256"), dict),
    **dict.fromkeys(("notes", "note_kinds"), list),
}
METRIC_TYPES = {"selection": str, "threshold": int | float, "samples": dict} | dict.fromkeys(
    ("hter", "auc", "eer", "apcer", "bpcer"), float
)


@dataclass(frozen=True)
class FileDecision:
    """The label that a model gave a sample: live, spoof, retry, no_face or error."""

    sample: Sample
    label: str
    reason: str | None = None  # of a retry


@dataclass(frozen=True)
class EvaluationRecord:
    """One test of a model. `scores`, [files], is in the order of `decisions`."""

    model: str
    model_id: str
    data: str
    metrics: Metrics
    notes: Sequence[str]
    decisions: Sequence[FileDecision]
    scores: np.ndarray

    def compute_rates(self) -> tuple[GroupRates, dict[str, GroupRates]]:
        """Returns the bona fide rates, and those of each attack species."""
        labels = np.array([decision.label for decision in self.decisions])
        samples = [decision.sample for decision in self.decisions]
        return compute_group_rates(samples, labels == "live", np.isin(labels, RESPONSE_LABELS))

    def write_files(self, directory: Path) -> None:
        """Writes scores.csv and test.json."""
        samples = []
        for decision in self.decisions:
            extra = [
                (f"manifest_{name}" if name in DECISION_COLUMNS else name, cell)
                for name, cell in decision.sample.extra
            ]
            extra += zip(DECISION_COLUMNS, (decision.label, decision.reason or ""), strict=True)
            samples.append(replace(decision.sample, extra=tuple(extra)))
        write_scores(directory / SCORE_FILE, samples, self.scores)
        bona_fide, rates_by_species = self.compute_rates()
        content = {
            "format": FORMAT,
            "fastk": VERSION,
            "model": self.model,
            "model_id": self.model_id,
            "data": self.data,
            "metrics": self.metrics,
            "bona_fide": asdict(bona_fide),
            "species": {name: asdict(rates) for name, rates in rates_by_species.items()},
            "notes": self.notes,
            "note_kinds": [getattr(note, "kind", "") for note in self.notes],
            "sha256": compute_checksums(directory, [directory / SCORE_FILE]),
        }
        text = json.dumps(content, indent=2)
        (directory / RECORD_FILE).write_text(f"{text}\n", encoding="utf-8")


def is_saved_evaluation(path: Path) -> bool:
    return all((path.expanduser() / name).is_file() for name in (RECORD_FILE, SCORE_FILE))


def read_evaluation(directory: Path) -> dict[str, Any]:
    """Returns the content of test.json, with `notes` as `Note`s. It verifies scores.csv."""
    file = directory / RECORD_FILE
    content = require_keys(require_format(read_json(file), file), file, RECORD_TYPES)
    require_keys(content["metrics"], file, METRIC_TYPES)
    if SCORE_FILE not in content["sha256"]:
        raise UserError(f"{file} is damaged: its 'sha256' has no '{SCORE_FILE}'.")
    verify_file(directory / SCORE_FILE, directory, content["sha256"])
    notes = map(Note.from_text, content["note_kinds"], content["notes"], strict=False)
    return content | {"notes": [*notes]}
