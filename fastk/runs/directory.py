"""The files of a run directory. They hold only data, so loading a run executes no code from it."""

import glob
import json
from collections.abc import Iterator, Mapping, Set
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from fastk.common.locks import Lock
from fastk.errors import UserError, format_list
from fastk.evaluation.run_results import RunResults
from fastk.runs.code import describe_code, list_code_changes
from fastk.runs.inputs import hash_config_files
from fastk.runs.migrations import derive_result_kind, migrate_config, migrate_results
from fastk.runtime.common.files import (
    compute_checksums,
    generate_numbered_names,
    verify_file,
    write_atomically,
)
from fastk.runtime.common.json_files import read_json, require_format, require_keys

WORK_DIRS = Path("work_dirs")
WEIGHT_REFERENCES_FILE = "weight_references.json"
SUPERSEDED_DIRECTORY = "superseded"  # holds a sweep job's runs of earlier code or data
# Options of one invocation. config.json stores these defaults, so that it can be trained again.
LAUNCH_DEFAULTS = {"work_dir": None, "resume": False, "share_weights": None}
RESUME_EXEMPT_KEYS = {*LAUNCH_DEFAULTS, "device", "data_root"}
# Keys that are derived from the data or from `load_from`, or that affect only the data.
DERIVED_KEYS = {
    "model.num_domains",
    "model.attack_names",
    "model.correction",
    "model.known_faces",
    "protocol.column_synonyms",
}
TEMPORARY_FILE_PATTERNS = [  # of fastk and of safetensors; a killed process leaves them behind
    prefix + name for prefix in ("", "scores/", "frozen/") for name in (".*.partial", ".tmp??????")
]
MODEL_RESULT_TYPES = {
    "targets": dict,
    "data": dict,
    "notes": list,
    "history": list,
    "threshold": int | float,
    "validation": dict | None,
    "validation_kind": str,
}
CONFIG_TYPES = {"seed": int, "model": dict, "protocol": dict, "train_cfg": dict, "augment": dict}


def _iter_differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Yields a line for each dotted key whose value differs. None equals an empty dict."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            child_key = f"{key}.{name}".lstrip(".")
            if child_key not in RESUME_EXEMPT_KEYS | DERIVED_KEYS:
                yield from _iter_differences(old.get(name), new.get(name), child_key)
    elif old != new and [old, new] not in ([None, {}], [{}, None]):
        yield f"{key}: was {old!r}, now {new!r}"


def _to_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2, default=str) + "\n"


def _list_json_changes(file: Path, content: Mapping[str, Any]) -> list[str]:
    return list(_iter_differences(read_json(file), json.loads(_to_json(content))))


class RunDirectory:
    """The paths of a run's files, and the operations that read and write them."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.data = self.path / "data.json"
        self.provenance = self.path / "provenance.json"  # digests of the code and the named files
        self.splits = self.path / "splits.json"  # digests that are computed without decoding
        self.trained_on = self.path / "trained_on.json"
        self.weights = self.path / "model.safetensors"
        self.frozen = self.path / "frozen"  # more weights, if `share_weights` was set
        self.weight_references = self.path / WEIGHT_REFERENCES_FILE  # only from a run file
        self.results = self.path / "results.json"  # written last: it marks a finished run
        self.scores = self.path / "scores"
        self.validation_scores = self.scores / "validation.csv"
        self.calibration_scores = self.scores / "calibration.csv"
        self.log = self.path / "train.log"
        self.checkpoint = self.path / "checkpoint.safetensors"  # until the run is finished

    @cached_property
    def location(self) -> Path:
        """The path that opens this run from any working directory."""
        return self.path.absolute()

    @cached_property
    def name(self) -> str:
        return self.path.resolve().name

    @classmethod
    def create_numbered(cls, name: str) -> RunDirectory:
        """Creates work_dirs/NAME, or NAME-2 and so on. Concurrent calls get distinct paths."""
        names = generate_numbered_names(name)
        while True:
            path = WORK_DIRS / next(names)
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                continue
            return cls(path)

    @classmethod
    def _find_latest(cls, config: Mapping[str, Any]) -> RunDirectory:
        """Returns the newest run of `config` in work_dirs. Unfinished runs take precedence."""
        files = WORK_DIRS.glob(f"{glob.escape(config['name'])}*/config.json")
        runs = [cls(file.parent) for file in files if not _list_json_changes(file, config)]
        if not runs:
            raise UserError(
                f"{WORK_DIRS} holds no run of this config to resume. Name one with --work-dir."
            )
        return max(runs, key=lambda run: (not run.results.exists(), run.config.stat().st_mtime))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> RunDirectory | None:
        """Returns the directory that `work_dir` or `resume` selects, or None if neither is set.

        Raises if the directory holds a run that `config` may not resume.
        """
        if config["work_dir"]:
            run = cls(config["work_dir"])
        elif config["resume"]:
            run = cls._find_latest(config)
        else:
            return None
        run._require_trainable(config)
        return run

    def _require_trainable(self, config: Mapping[str, Any]) -> None:
        if self.path.is_file():
            raise UserError(f"{self.path} is a file; --work-dir must name a directory.")
        run_files = self.config, self.data, self.weights, self.results, self.scores, self.checkpoint
        if config["resume"] and self.config.exists():
            self.require_same_config(config)
            if changes := self.list_provenance_changes(config):
                raise UserError(
                    f"{self.path} cannot resume, because its code or input files differ. Restore "
                    f"them, or start a new run in another --work-dir.{format_list(changes)}"
                )
        elif any(file.exists() for file in run_files):
            raise UserError(
                f"{self.path} already holds a run's files. Choose another --work-dir, or continue "
                "an unfinished run with --resume."
            )

    def _require_unchanged(self, file: Path, content: Mapping[str, Any]) -> None:
        if changes := _list_json_changes(file, content):
            raise UserError(
                f"{self.path} cannot resume, because its {file.stem} differs.{format_list(changes)}"
            )

    def require_same_config(self, config: Mapping[str, Any]) -> None:
        """Raises if `config` differs from config.json in a key that affects the results."""
        self._require_unchanged(self.config, config)

    def list_provenance_changes(
        self, config: Mapping[str, Any], in_new_process: bool = False
    ) -> list[str]:
        """Returns a line for each module, and each file that `config` names, that has changed."""
        files = self.provenance, self.data, self.results, *self.path.glob(f"*/{self.data.name}")
        if not any(file.exists() for file in files):  # no training has started
            return []
        recorded = read_json(self.provenance) if self.provenance.exists() else {}
        changes = list_code_changes(recorded.get("code", {}), describe_code(config, in_new_process))
        return changes + [
            f"the content of {key} changed"
            for key, current in hash_config_files(config).items()
            if recorded.get("files", {}).get(key, current) != current
        ]

    def list_split_changes(self, digests: Mapping[str, str]) -> list[str]:
        """Returns a line for each split whose digest differs from the one in splits.json."""
        recorded = read_json(self.splits) if self.splits.exists() else {**digests}
        names = (
            name for name in {**recorded, **digests} if recorded.get(name) != digests.get(name)
        )
        return [f"the {name} data changed" for name in names]

    def record_splits(self, digests: Mapping[str, str]) -> None:
        """Writes splits.json. If a run has started here, raises unless its digests are equal."""
        if not self.config.exists():
            self.write_json(self.splits, digests)
        elif changes := self.list_split_changes(digests):
            raise UserError(
                f"{self.path} cannot resume, because its data differs.{format_list(changes)}"
            )

    def record_config(self, config: Mapping[str, Any]) -> None:
        """Writes provenance.json and then config.json, which marks a started run."""
        provenance = {"code": describe_code(config), "files": hash_config_files(config)}
        self.write_json(self.provenance, provenance)
        self.write_json(self.config, {**config, **LAUNCH_DEFAULTS})

    def acquire_lock(self, config: Mapping[str, Any]) -> None:
        """Locks the directory for training `config`, until `unlock` or the process exits."""
        self._lock = Lock(self.path / ".lock")
        if not self._lock.acquire():
            raise UserError(f"Another process is training in {self.path}.")
        try:
            # Another run may have started or finished while this one prepared its data.
            self._require_trainable(config)
            if self.results.exists():
                raise UserError(f"{self.path} is finished, so there is nothing to resume.")
        except UserError:
            self.release_lock()
            raise
        if self.config.exists():
            for pattern in TEMPORARY_FILE_PATTERNS:
                for file in filter(Path.is_file, self.path.glob(pattern)):
                    file.unlink()

    def move_to_superseded(self, keep: Set[str] = frozenset()) -> Path:
        """Moves the run to a new directory in superseded/, except for the names in `keep`."""
        parent = self.path / SUPERSEDED_DIRECTORY
        candidates = (parent / name for name in generate_numbered_names("run"))
        destination = next(path for path in candidates if not path.exists())
        destination.mkdir(parents=True)
        excluded_names = {SUPERSEDED_DIRECTORY, *keep}
        entries = [path for path in self.path.iterdir() if path.name not in excluded_names]
        # The files that mark a run move last, so that an interrupted move is detected again.
        markers = self.results, self.config, self.provenance, self.splits
        ordered_entries = [path for path in entries if path not in markers]
        ordered_entries += [path for path in markers if path in entries]
        for path in ordered_entries:
            path.rename(destination / path.name)
        return destination

    def release_lock(self) -> None:
        self._lock.release()

    def record_start(self, config: Mapping[str, Any], data: Mapping[str, Any]) -> None:
        """Writes config.json and data.json. Raises if a resumed run's `data` differs."""
        if self.data.exists():
            self._require_unchanged(self.data, data)
        self.record_config(config)
        self.write_json(self.data, data)

    def discard_start(self) -> None:
        """Makes the directory reusable after a failure with nothing to resume. Keeps the log."""
        if not self.checkpoint.exists() and not self.weights.exists():
            for file in (self.config, self.data, self.provenance, self.splits):
                file.unlink(missing_ok=True)

    @staticmethod
    def write_json(file: Path, content: Mapping[str, Any]) -> None:
        with write_atomically(file) as temporary_path:
            temporary_path.write_text(_to_json(content), encoding="utf-8")

    def read_config(self) -> dict[str, Any]:
        """Returns a finished run's config, migrated to the current format."""
        if not self.config.is_file():
            raise UserError(f"{self.config} is missing. Restore it from a copy of {self.path}.")
        config = require_keys(read_json(self.config), self.config, CONFIG_TYPES)
        return migrate_config(config, self.load_results())

    def read_trained_on(self) -> set[str]:
        """Returns the digests of the files that determined the weights or the threshold."""
        self.load_model_results()
        content = read_json(self.verify_file(self.trained_on))
        return set(require_keys(content, self.trained_on, {"sha256": list})["sha256"])

    def load_results(self) -> RunResults:
        """Returns a finished run's record, validated and migrated to the current format."""
        if not self.results.is_file():
            if self.config.is_file():
                raise UserError(f"{self.path} is unfinished; continue its training with --resume.")
            raise UserError(f"{self.path} is not a run folder.")
        results = require_format(read_json(self.results), self.results)
        results.setdefault("kind", derive_result_kind(results))
        if results["kind"] == "folds":
            require_keys(results, self.results, {"folds": dict})
        else:
            migrate_results(require_keys(results, self.results, MODEL_RESULT_TYPES))
        return cast(RunResults, results)

    def load_model_results(self) -> RunResults:
        """Returns the record of a single model. Raises if the directory holds protocol folds."""
        results = self.load_results()
        if results["kind"] == "folds":
            raise UserError(
                f"{self.path} holds one run for each fold. Name one of them:"
                + format_list([self.path / name for name in results["folds"]])
            )
        return results

    def read_results(self) -> dict[str, Any]:
        """Returns the content of results.json as a plain dict."""
        return dict(self.load_results())

    def write_results(self, results: RunResults, trained_on: Set[str]) -> None:
        """Finishes a model's run: writes trained_on.json, then results.json with the checksums.

        Args:
            results: The record, to which `code` and `sha256` are added.
            trained_on: The digests of the training and validation files.
        """
        if results["kind"] == "trained":
            code = read_json(self.provenance)["code"]
        else:  # `results` inherited `code` from the source run
            source_digest = results.get("code", {}).get("digest", "")
            code = describe_code(read_json(self.config), adapted_from=source_digest)
        self.write_checksummed_results({**results, "code": code}, trained_on)

    def write_checksummed_results(self, results: Mapping[str, Any], trained_on: Set[str]) -> None:
        """As `write_results`, but adds only `sha256` to `results`."""
        self.write_json(self.trained_on, {"sha256": sorted(trained_on)})
        files = (
            *self.frozen.glob("*.safetensors"),
            *self.scores.glob("*.csv"),
            *filter(Path.exists, [self.weight_references]),
        )
        checksums = compute_checksums(self.path, [self.weights, self.trained_on, *files])
        self.write_json(self.results, {**results, "sha256": checksums})

    @cached_property
    def _checksums(self) -> dict[str, str]:
        checksums = {"sha256": {}, **self.load_results()}  # format 1 has none
        return require_keys(checksums, self.results, {"sha256": dict})["sha256"]

    def list_weight_files(self) -> list[Path]:
        """Returns the verified files that together hold a finished run's weights."""
        names = [Path(name).name for name in self._checksums if name.startswith("frozen/")]
        frozen_files = [self.frozen / name for name in names]
        return [self.verify_file(file) for file in (*frozen_files, self.weights)]

    def find_weight_references(self) -> Path | None:
        """Returns the verified file that refers to public weights, if the run has one."""
        has_references = self.weight_references.name in self._checksums
        return self.verify_file(self.weight_references) if has_references else None

    def verify_files(self) -> None:
        """Raises unless this is one model's finished run, and every file matches its checksum."""
        self.load_model_results()
        self.read_config()
        for name in sorted({self.weights.name, self.trained_on.name, *self._checksums}):
            if not (file := self.path / name).resolve().is_relative_to(self.path.resolve()):
                raise UserError(f"{self.results} is damaged: its 'sha256' names {name!r}.")
            self.verify_file(file)

    def verify_file(self, file: Path) -> Path:
        """Returns `file`, of this finished run. Raises if it is missing or fails its checksum."""
        return verify_file(file, self.path, self._checksums)
