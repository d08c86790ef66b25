"""One job of a sweep. Importing this loads no torch, so a process can still choose its GPU."""

import os
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from fastk.common.locks import Lock
from fastk.config.loading import load_config
from fastk.errors import UserError
from fastk.runs.directory import RunDirectory
from fastk.runtime.common.construction import construct_from_options

LOCK_FILE = ".job.lock"


@dataclass(frozen=True)
class Job:
    """One training run, in `directory`. The other fields are the arguments of `load_config`."""

    directory: Path
    config: str
    protocol: str | None
    overrides: Mapping[str, Any]
    dataset: Mapping[str, Any] | None = None

    @property
    def failure_file(self) -> Path:
        """The file that holds the error message of the last attempt."""
        return self.directory / "failure.txt"

    @property
    def state(self) -> str:
        """One of "new", "unfinished", "failed" and "finished"."""
        run = RunDirectory(self.directory)
        marker_files = {
            "finished": run.results,
            "failed": self.failure_file,
            "unfinished": run.config,
        }
        return next((state for state, file in marker_files.items() if file.exists()), "new")

    def load(self) -> Config:
        """Loads the config, set to resume in the job's directory."""
        launch_options = {"work_dir": str(self.directory), "resume": True}
        return load_config(
            self.config, {**self.overrides, **launch_options}, self.protocol, self.dataset
        )

    def find_missing_datasets(self) -> list[str]:
        """Validates the config, and returns the names of missing datasets."""
        from fastk.data.splits.protocol import Protocol
        from fastk.data.splits.sources import find_absent_datasets

        config = self.load()
        protocol = construct_from_options(Protocol, config.to_dict()["protocol"])
        return find_absent_datasets(protocol.datasets, config.data_root)

    def record_failure(self, cause: str) -> None:
        """Marks the job as failed, and records the cause."""
        self.directory.mkdir(parents=True, exist_ok=True)
        self.failure_file.write_text(f"{cause}\n", encoding="utf-8", errors="backslashreplace")

    def run(self) -> None:
        """Trains in this process, which must run no other job. Errors go to `failure_file`."""
        os.environ["WORLD_SIZE"] = "1"  # ignore the variables of the sweep's launcher
        from fastk.engine.protocol_folds import train_folds
        from fastk.reporting.files import write_page

        # A job from an earlier command may still be running, as on a cluster. This lock
        # waits for it, whereas the run's lock would raise an error.
        lock = Lock(self.directory / LOCK_FILE)
        lock.acquire(wait=True)
        try:
            write_page(train_folds(self.load()).path)
        except (UserError, OSError) as error:
            self.record_failure(str(error))
        except Exception as error:  # from a plugin, or out of memory; other jobs continue
            traceback.print_exc()
            self.record_failure(f"{type(error).__name__}: {error}")
        finally:
            lock.release()
