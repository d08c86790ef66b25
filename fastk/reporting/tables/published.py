"""Results quoted from the papers, and the runs that they can be compared with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from fastk.reporting.runs import RunRecord
from fastk.reporting.tables.table import ResultTable
from fastk.runtime.datasets.tables import read_table

CSV_PATH = Path(__file__).with_suffix(".csv")
METRICS = ("hter", "auc", "tpr_at_fpr1", "apcer", "bpcer", "acer")
# Protocol keys that may differ from a paper's. The papers publish neither their crop nor their
# shots, and validation matters only if it takes data out of training.
IGNORED_PROTOCOL_KEYS = {
    "crop",
    "shot_seed",
    "validation",
    "fold_over",
    "fold_values",
    "shared_subjects",
    "column_synonyms",
}
MODIFIED_DATASET_NOTE_KINDS = {"incomplete", "unofficial", "unreadable"}


@dataclass
class PublishedRow:
    """One row of a paper's table."""

    method: str
    training: str
    source: str
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)  # by target, as fractions


@cache
def read_published_entries() -> list[dict[str, str]]:
    """Returns the rows of published.csv, each for one method, protocol and target."""
    columns = read_table(CSV_PATH, ("protocol", "method")).columns
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _normalize_protocol(protocol: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the datasets' defaults, and removes their locations and the ignored keys."""
    from fastk.registry import DATASETS

    datasets = {
        name: DATASETS.get_settings(dataset) | {"root": None, "data_root": None}
        for name, dataset in protocol["datasets"].items()
    }
    compared = {
        key: value
        for key, value in protocol.items()
        if key not in IGNORED_PROTOCOL_KEYS and value not in (None, {})  # an older run lacks some
    }
    return compared | {"datasets": datasets, "shots": protocol.get("shots") or 0}


@cache
def _load_shipped_protocol(name: str) -> dict[str, Any]:
    from fastk.config.loading import load_protocol

    return load_protocol(name)


def _get_dataset_types(protocol: Mapping[str, Any]) -> set[str]:
    return {dataset["type"] for dataset in protocol["datasets"].values()}


def _find_published_protocol(run: RunRecord) -> str | None:
    """Returns the name of the published protocol that `run` follows with all its training data."""
    is_modified = MODIFIED_DATASET_NOTE_KINDS & {*run.results["note_kinds"]}
    if run.is_external or is_modified or run.results["validation_method"] == "held_out":
        return None
    entries = read_published_entries()
    for name in {entry["protocol"] for entry in entries if entry["target"] == run.target}:
        protocol = _load_shipped_protocol(name)
        # Types are compared first: normalising fails for a plugin's dataset that is not imported.
        has_same_types = _get_dataset_types(protocol) == _get_dataset_types(run.protocol)
        if has_same_types and _normalize_protocol(protocol) == _normalize_protocol(run.protocol):
            return name
    return None


def find_published_rows(table: ResultTable) -> list[PublishedRow]:
    """Returns the published rows for the protocols of `table`.

    An ablation, or a result that was tested on other videos, needs a row with the same name.
    """
    trainings = {
        (_find_published_protocol(cell.runs[0]), target): row.training
        for row in table.rows
        for target, cell in row.cells.items()
    }
    methods = {row.method for row in table.rows}
    rows: dict[tuple[str, ...], PublishedRow] = {}
    for entry in read_published_entries():
        training = trainings.get((entry["protocol"], entry["target"]))
        if training is not None and (entry["kind"] == "method" or entry["method"] in methods):
            key = entry["method"], training, entry["source"]
            metrics = {name: float(entry[name]) / 100 for name in METRICS if entry[name]}
            rows.setdefault(key, PublishedRow(*key)).metrics[entry["target"]] = metrics
    return sorted(rows.values(), key=lambda row: row.training)
