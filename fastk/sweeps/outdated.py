"""Finds a sweep's runs whose code or data has changed, and archives them so that they run again."""

import json
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from mmengine.config import Config

from fastk.common.locks import Lock
from fastk.config.resolving import resolve_config
from fastk.errors import UserError
from fastk.runs.directory import RunDirectory
from fastk.runs.inputs import hash_file_if_readable
from fastk.sweeps.job import LOCK_FILE, Job

PARTITION_KEYS = ("protocol", "data_root", "cross_validation", "min_threshold")


class DataComparer:
    """Compares runs with the data on disk. Each protocol and each file is read once."""

    def __init__(self) -> None:
        self._get_file_digest = cache(hash_file_if_readable)
        self._digests: dict[str, dict[str, str] | None] = {}

    def _digest_data(self, config: Config) -> dict[str, str] | None:
        """Returns None if a dataset is absent, as on a login node that does not mount it."""
        from fastk.data.splits.sources import find_absent_datasets
        from fastk.engine.protocol_folds import hash_config_splits

        datasets = config.to_dict()["protocol"]["datasets"]
        roots = [
            Path(dataset["root"]).expanduser()
            for dataset in datasets.values()
            if dataset.get("root")
        ]
        missing = [str(root) for root in roots if not root.exists()]
        missing = missing or find_absent_datasets(datasets, config.data_root)
        if missing:
            print(f"{missing[0]} is absent, so runs are not compared with it.", file=sys.stderr)
            return None
        return hash_config_splits(config, self._get_file_digest)

    def list_changes(self, run: RunDirectory, config: Config) -> list[str]:
        """Returns a line for each split that differs from the one that `run` recorded."""
        content = config.to_dict()
        key = json.dumps([content[name] for name in PARTITION_KEYS], default=str)
        if key not in self._digests:
            self._digests[key] = self._digest_data(config)
        digests = self._digests[key]
        return run.list_split_changes(digests) if digests else []


def find_outdated_runs(jobs: Sequence[Job]) -> dict[Path, list[str]]:
    """Returns the changes to each started job's code or data, by its directory.

    Raises if a job's code is unchanged but its config differs.
    """
    outdated = {}
    comparer = DataComparer()
    for job in jobs:
        run = RunDirectory(job.directory)
        if not run.config.exists():
            continue
        config = job.load()
        resolved_config = resolve_config(config)
        # Code comes first: a changed default of a component also changes the resolved config.
        changes = run.list_provenance_changes(resolved_config, in_new_process=True)
        if not changes:
            try:
                run.require_same_config(resolved_config)
            except UserError as error:
                raise UserError(f"{error}\nGive the changed sweep another --work-dir.") from None
            changes = comparer.list_changes(run, config)
        if changes:
            outdated[job.directory] = changes
    return outdated


def supersede_runs(outdated: Mapping[Path, Sequence[str]]) -> None:
    """Archives the run in each directory of `outdated`, which resets its job's state to "new"."""
    for directory, changes in outdated.items():
        lock = Lock(directory / LOCK_FILE)
        lock.acquire(wait=True)  # the job may still be running on a cluster
        try:
            destination = RunDirectory(directory).move_to_superseded(
                keep={LOCK_FILE, f"{LOCK_FILE}.lease"}
            )
        finally:
            lock.release()
        print(
            f"{directory} runs again: {'; '.join(changes)}. The old run is in {destination}.",
            file=sys.stderr,
        )
