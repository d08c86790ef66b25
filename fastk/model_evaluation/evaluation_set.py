"""Selects the samples on which a saved model is evaluated."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastk.cache.storage import hash_file_cached
from fastk.data.media_files import try_files
from fastk.data.splits.sources import read_dataset
from fastk.errors import UserError
from fastk.evaluation.reliability import build_caveat
from fastk.runs.saved_model import SavedModel
from fastk.structures import Sample

DATA_CHANGED_MESSAGE = (
    "The run's own data has changed since it was trained. Specify the test data with --data."
)


@dataclass
class EvaluationSet:
    """The samples to evaluate on."""

    name: str
    samples: list[Sample]
    duplicates: dict[Path, str]  # the digest of each file excluded as training or calibration data
    notes: list[str]
    fingerprint: str | None = None  # as recorded by the run, if these are one of its splits


def exclude_duplicates(
    samples: Sequence[Sample], digests: Set[str]
) -> tuple[list[Sample], dict[Path, str]]:
    """Returns the samples whose SHA-256 is not in `digests`, and the digest of each other file.

    A public dataset's files are never excluded. Nothing is, if a class would become empty.
    """
    paths = [sample.path for sample in samples if digests and not sample.shipped]
    file_digests = zip(paths, try_files(hash_file_cached, paths, "Reading"), strict=True)
    duplicates = {path: str(digest) for path, digest in file_digests if digest in digests}
    remaining = [sample for sample in samples if sample.path not in duplicates]
    if len({sample.live for sample in remaining}) < 2:
        return list(samples), {}
    return remaining, duplicates


def select_evaluation_set(
    model: SavedModel, dataset: Mapping[str, Any] | None, split: str | None = None
) -> EvaluationSet | None:
    """Returns the samples that `evaluate_model` describes, or None if the model records none."""
    recorded_splits = model.results["data"]
    if split and (dataset or split not in recorded_splits):
        raise UserError(
            f"split={split!r} cannot be used. Specify either data, or one of the run's splits: "
            f"{', '.join(recorded_splits)}."
        )
    if dataset:
        name, samples, notes = read_dataset(dataset)
        if test_samples := [sample for sample in samples if sample.split == "test"]:
            samples = test_samples
            name = f"{name} (test split)"
        samples, duplicates = exclude_duplicates(samples, model.trained_on)
        return EvaluationSet(name, samples, duplicates, notes)

    split = split or ("target" if "target" in recorded_splits else "validation")
    if split not in recorded_splits or not model.config["protocol"]["datasets"]:
        return None
    partition = model.partition
    record = recorded_splits[split]
    samples, duplicates = exclude_duplicates(
        partition.splits.get(split, []), set(record.get("copies", ()))
    )
    if len(samples) != record["files"]:
        raise UserError(DATA_CHANGED_MESSAGE)
    name = partition.target_name if split == "target" else split
    notes = [*partition.caveats]
    if split == "validation":
        notes.append(build_caveat("tuned")["text"])
    return EvaluationSet(name, samples, duplicates, notes, record["fingerprint"])
