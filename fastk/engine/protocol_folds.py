"""Trains a protocol that has several folds: one run for each, and their mean and deviation."""

import gc
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import RUNNERS
from more_itertools import always_iterable

from fastk.config.overrides import apply_overrides
from fastk.config.resolving import resolve_config
from fastk.data.splits.protocol import Protocol, build_partition
from fastk.data.splits.sources import read_datasets
from fastk.engine.distributed import ranks
from fastk.engine.runner import AlreadyFinishedError, FASRunner, resolve_run_directory
from fastk.errors import UserError
from fastk.evaluation.evaluators import average_selections
from fastk.evaluation.run_results import (
    ResultFields,
    RunResults,
    build_results,
    get_overall_metrics,
    restore_notes,
)
from fastk.evaluation.summary import list_validation_failures
from fastk.runs.directory import RunDirectory
from fastk.runs.inputs import hash_file_if_readable, hash_splits
from fastk.runtime.common.construction import construct_from_options
from fastk.structures import MEAN_TARGET, Note, Sample

# By protocol option, the Sample field whose distinct values are the default `fold_values`.
FOLD_SAMPLE_FIELDS = {"target": "domain", "unseen_attack": "attack"}


def _copy_with_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    content = config.to_dict()
    apply_overrides(content, overrides)
    return Config(content, config.text)


def build_fold_configs(config: Config) -> dict[str, Config]:
    """Returns each fold's config by its directory name. Empty if the protocol has no folds."""
    protocol: Protocol = construct_from_options(Protocol, config.to_dict()["protocol"])
    if not (key := protocol.fold_over):
        return {}
    values = protocol.fold_values
    if not values and key in FOLD_SAMPLE_FIELDS:
        samples, _ = read_datasets(protocol.datasets, config.data_root)
        values = sorted({getattr(sample, FOLD_SAMPLE_FIELDS[key]) for sample in samples} - {""})
        values = [value for value in values if key != "target" or value not in protocol.sources]
    if len(values) < 2:
        raise UserError(
            f"Folds over protocol.{key} need at least two values, and there are {len(values)}. "
            "Give the data more domains or attack species, or list protocol.fold_values."
        )
    labels = ("_".join(map(str, always_iterable(value))) for value in values)
    names = [re.sub(r"[^\w.-]", "_", f"{key.rpartition('.')[2]}_{label}") for label in labels]
    if len({name.casefold() for name in names}) < len(names):
        raise UserError(
            f"Two folds would share a directory, because these values of protocol.{key} differ "
            f"only in case or punctuation: {list(values)}"
        )
    pairs = zip(names, values, strict=True)
    return {name: _copy_with_overrides(config, {f"protocol.{key}": value}) for name, value in pairs}


def hash_config_splits(
    config: Config, get_digest: Callable[[Path], str | None] | None = None
) -> dict[str, str]:
    """Returns the digest of each split, by "SPLIT" or, with protocol folds, by "FOLD SPLIT".

    Args:
        config: A loaded config.
        get_digest: Returns a file's SHA-256, or None if it is unreadable.
    """
    get_digest = get_digest or cache(hash_file_if_readable)
    modalities = config.model.get("modalities") or ()
    if not (folds := build_fold_configs(config)):
        return hash_splits(build_partition(config.to_dict()).splits, get_digest, modalities)
    splits: dict[str, list[Sample]] = {}
    for name, fold_config in folds.items():
        try:
            fold_splits = build_partition(fold_config.to_dict()).splits
        except UserError as error:
            raise UserError(f"Fold {name}: {error}") from None
        if "target" not in fold_splits:
            raise UserError(f"Fold {name} has no test data. Give the data a test split.")
        splits |= {f"{name} {split}": samples for split, samples in fold_splits.items()}
    return hash_splits(splits, get_digest, modalities)


def _record_splits(runner: FASRunner) -> None:
    """Writes a new run's splits.json. A resumed run is checked against data.json instead."""
    if runner.folder.config.exists():
        return
    known_digests = {
        sample.path: content
        for prepared in runner.data.values()
        for sample, content in zip(prepared.samples, prepared.contents, strict=True)
    }
    splits = runner.experiment.partition.splits
    digests = hash_splits(
        splits,
        lambda path: known_digests.get(path) or hash_file_if_readable(path),
        runner.model.modalities,
    )
    runner.folder.record_splits(digests)


def _train_run(config: Config) -> RunDirectory:
    """Trains a config without folds. For a finished run, only checks that its data is unchanged."""
    runner_class = RUNNERS.get(config.get("runner_type") or FASRunner.__name__)
    try:
        runner = runner_class.from_cfg(config)
    except AlreadyFinishedError as error:
        directory = error.directory
        ranks.run_on_rank_zero(lambda: directory.record_splits(hash_config_splits(config)))
        return directory
    ranks.run_on_rank_zero(lambda: _record_splits(runner))
    runner.train()
    return runner.folder


def _merge_notes(fold_results: Mapping[str, RunResults]) -> list[str]:
    """Returns the notes that all folds share, then the others with their fold's name."""
    notes_by_fold = {
        name: [
            f"Validation: {results['validation_kind']}.",
            *list_validation_failures(results),
            *restore_notes(results),
        ]
        for name, results in fold_results.items()
    }
    first_notes, *other_notes = notes_by_fold.values()
    shared_notes = [note for note in first_notes if all(note in notes for notes in other_notes)]
    fold_notes = [
        Note.from_text(getattr(note, "kind", ""), f"{name}: {note}")
        for name, notes in notes_by_fold.items()
        for note in notes
        if note not in shared_notes
    ]
    return [*shared_notes, *fold_notes]


def _average_folds(fold_results: Mapping[str, ResultFields]) -> ResultFields:
    """A fold with several targets contributes their mean."""
    folds = {name: get_overall_metrics(results) for name, results in fold_results.items()}
    return {"targets": {MEAN_TARGET: average_selections([*folds.values()])}, "folds": folds}


def _combine_results(fold_results: Mapping[str, RunResults]) -> RunResults:
    first_results = next(iter(fold_results.values()))
    fields = _average_folds(fold_results)
    for subset in first_results.get("modalities", ()):
        fields.setdefault("modalities", {})[subset] = _average_folds(
            {name: results["modalities"][subset] for name, results in fold_results.items()}
        )
    fields |= {
        "notes": _merge_notes(fold_results),
        "seed": first_results["seed"],
        "versions": first_results["versions"],
        "code": first_results["code"],
    }
    return build_results("folds", **fields)


def train_folds(config: Config) -> RunDirectory:
    """Trains `config` and returns its run directory. Each protocol fold gets a subdirectory."""
    if not (folds := build_fold_configs(config)):
        return _train_run(config)
    resolved_config = resolve_config(config)
    requested_directory = resolve_run_directory(resolved_config)
    # This also detects a fold that cannot be built, before any fold trains.
    digests = ranks.run_on_rank_zero(lambda: hash_config_splits(config))
    directory = requested_directory or ranks.run_on_rank_zero(
        lambda: RunDirectory.create_numbered(config.name)
    )
    ranks.run_on_rank_zero(lambda: directory.record_splits(digests))
    ranks.run_on_rank_zero(lambda: directory.record_config(resolved_config))
    runs = {}
    try:
        for name, fold_config in folds.items():
            overrides = {"work_dir": str(directory.path / name)}
            runs[name] = _train_run(_copy_with_overrides(fold_config, overrides))
            gc.collect()  # a runner has reference cycles, which would keep its model in memory
    except Exception:
        if not any(RunDirectory(directory.path / name).config.exists() for name in folds):
            directory.discard_start()
        raise
    results = _combine_results({name: run.load_results() for name, run in runs.items()})
    ranks.run_on_rank_zero(lambda: directory.write_json(directory.results, results))
    return directory
