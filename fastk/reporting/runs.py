"""Finds finished runs on disk, and reads the fields by which a report groups them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from fastk.data.splits.unlabeled import UnlabeledData
from fastk.errors import UserError
from fastk.evaluation.evaluators import CrossDomain, Metrics
from fastk.evaluation.metrics import Scores
from fastk.evaluation.reliability import add_caveats
from fastk.evaluation.run_results import RunResults, is_adapted, is_cross_validated
from fastk.evaluation.score_files import parse_score_table, read_score_table, read_score_values
from fastk.reporting.names import flatten_config, get_method_name, join_nonempty, list_names
from fastk.reporting.sample_table import SampleTable
from fastk.runs.directory import (
    DERIVED_KEYS,
    RESUME_EXEMPT_KEYS,
    SUPERSEDED_DIRECTORY,
    RunDirectory,
)
from fastk.runtime.common.json_files import read_json, require_keys

SCORE_FILES = {  # by selection
    "source_selected": "target",
    "oracle": "target_oracle",
    "validation": "validation",
    "adapted": "validation",
}
SELECTIONS = ("source_selected", "oracle", "last_ten", "validation", "adapted")
NON_METHOD_KEYS = {*RESUME_EXEMPT_KEYS, "name", "seed", "protocol", "visualizer"}
EXECUTION_KEYS = {
    f"train_cfg.{key}" for key in ("log_interval", "checkpoint_seconds", "capture", "compile")
}
SOURCE_SPLITS = ("train", "validation")
TARGET_KEYS = ("target", "unseen_attack")
# Protocol keys that select samples. They can differ between the targets of one row.
SAMPLE_KEYS = ("target_splits", "target_attacks", "column_synonyms")
NON_SETTING_KEYS = {*TARGET_KEYS, *SAMPLE_KEYS, "fold_over", "test_modalities"}
RESULT_TYPES = {"seed": int, "step": int, "versions": dict, "device": str, "precision": str}
METRIC_TYPES = dict.fromkeys(("hter", "auc", "eer"), float) | {"samples": dict}
# By kind of note, the warning that a row's label shows.
DATA_WARNINGS = {"incomplete": "incomplete data", "target_leak": "trained on test files"}
PROTOCOL_MARKS = {"test_time_adaptation": "test-time adaptation", "one_class": "live only"}
SampleCache = dict[tuple[Any, ...], SampleTable]


@dataclass(eq=False)
class RunRecord:
    """The config, results and scores of one trained model.

    Attributes:
        sample_cache: Shared between runs, so that each test set's samples are parsed once.
        protocol: The config's protocol. Folds with the same target all have their parent's.
        fold: The directory name of such a fold; otherwise empty.
        siblings: All those folds, this one included.
        domain: If the run has several targets, the one that this record reports; otherwise empty.
        modalities: The one of `protocol.test_modalities` that it reports, such as "rgb+depth".
        split: The data that the run reports on: "target", "validation", "train" or "adapted".
        reported: Its stored metrics on that data, by selection. Empty if nothing was scored.
        records: By split, the counts and fingerprints of its data.
    """

    directory: RunDirectory
    config: dict[str, Any]
    results: RunResults
    sample_cache: SampleCache
    protocol: dict[str, Any]
    fold: str = ""
    domain: str = ""
    modalities: str = ""
    siblings: list[RunRecord] = field(default_factory=list, repr=False)
    _loaded: dict[str, tuple[SampleTable, Scores]] = field(default_factory=dict, repr=False)
    is_external = False
    has_known_samples = True

    def __post_init__(self) -> None:
        results = self.results
        require_keys(dict(results), self.directory.results, RESULT_TYPES)
        self.name = get_method_name(self.config["name"])
        self.seed = results["seed"]
        self.split = "target" if results["targets"] else "validation"
        self.reported: dict[str, Metrics] = next(iter(results["targets"].values()), {})
        if not self.reported and results["validation"]:
            self.reported = {"validation": results["validation"]}
        left_out = self.domain or self.protocol.get("target"), self.protocol.get("unseen_attack")
        self.target = join_nonempty(*("+".join(list_names(value)) for value in left_out))
        self.target = self.target or next(iter(results["targets"]), "validation")
        self.target = join_nonempty(self.target, self.modalities)
        self.records = results["data"]
        if self.reported and self.split not in self.records:
            self.split = "train"  # scored by cross-validation
        if is_adapted(results):  # it keeps the original run's config and history
            self.split = "adapted"
            self.target = results["adapted"]["name"]
            self.records = self.records | {"adapted": results["adapted"]["data"]}
            validation = results["validation"] or {}
            self.reported = {"adapted": validation | {"step": results["step"]}}
        self._check_types()
        self.fingerprints = {split: record["fingerprint"] for split, record in self.records.items()}

    def _check_types(self) -> None:
        path = self.directory.results
        if "code" in self.results:
            require_keys(self.results["code"], path, {"digest": str})
        for metrics in filter(None, [*self.reported.values(), self.results["validation"]]):
            require_keys(metrics, path, METRIC_TYPES)
            if "steps" not in metrics:  # a mean over steps has no threshold
                require_keys(metrics, path, {"threshold": float | int})

    @cached_property
    def method(self) -> dict[str, Any]:
        """The config keys that define the method, flattened."""
        config = {key: value for key, value in self.config.items() if key not in NON_METHOD_KEYS}
        if self.split == "adapted":
            config["adapted_to"] = self.target
        ignored_keys = EXECUTION_KEYS | DERIVED_KEYS
        items = flatten_config(config).items()
        return {key: value for key, value in items if key not in ignored_keys}

    @cached_property
    def setting(self) -> dict[str, Any]:
        """The protocol's keys, flattened, except for the target and the location of the data."""
        ignored_keys = NON_SETTING_KEYS if self.fold else NON_SETTING_KEYS | {"fold_values"}
        protocol = {key: value for key, value in self.protocol.items() if key not in ignored_keys}
        return {
            key: Path(value).name if key.endswith(".root") else value
            for key, value in flatten_config(protocol).items()
            if (key, value) != ("shots", 0)
        }

    @property
    def protocol_marks(self) -> tuple[str, ...]:
        """The labels of the options under which a row is ranked only with rows that share them."""
        marks = []
        if unlabeled := UnlabeledData.from_option(self.protocol.get("unlabeled")):
            marks.append(unlabeled.label)
        return (*marks, *(mark for key, mark in PROTOCOL_MARKS.items() if self.protocol.get(key)))

    @property
    def data_key(self) -> str:
        """Equal for runs with the same files and labels in every split."""
        return repr([run.fingerprints for run in self.siblings or [self]])

    @property
    def captions_key(self) -> str:
        """Equal for runs with the same captions. Shuffled captions are ignored."""
        if self.config.get("shuffle_captions"):
            return ""
        runs = self.siblings or [self]
        return repr([[record["captions"] for record in run.records.values()] for run in runs])

    @property
    def code_digest(self) -> str | None:
        """Equal for runs of the same code. None if the run did not record its code."""
        return self.results.get("code", {}).get("digest")

    @cached_property
    def code_parts(self) -> dict[str, str]:
        """The digests that `code_digest` combines: that of "fastk", and one for each plugin."""
        parts = flatten_config(self.results.get("code", {}))
        return {name: digest for name, digest in parts.items() if name != "digest"}

    @cached_property
    def source_files(self) -> tuple[int, set[str]]:
        """The number of training and validation files, and their digests if they are stored."""
        count = sum(self.records.get(split, {}).get("files", 0) for split in SOURCE_SPLITS)
        has_digests = self.directory.trained_on.is_file()
        return count, self.directory.read_trained_on() if has_digests else set()

    @property
    def unscored_counts(self) -> dict[str, int]:
        """By class, the number of samples with no score."""
        metrics = self.reported[self.selection]
        return {
            name: round(metrics.get("no_face", {}).get(name, 0) * total)
            for name, total in metrics["samples"].items()
        }

    @property
    def data_warnings(self) -> tuple[str, ...]:
        """The DATA_WARNINGS that apply to this run."""
        kinds = self.results["note_kinds"]
        return tuple(warning for kind, warning in DATA_WARNINGS.items() if kind in kinds)

    @property
    def path(self) -> Path:
        """The run directory, or the score file of an external run."""
        return self.directory.path

    @property
    def selection(self) -> str:
        """The selection that curves and errors show: the saved model, if it was validated."""
        return next(iter(self.reported))

    @property
    def threshold(self) -> float:
        """The threshold of `selection`."""
        return self.reported[self.selection]["threshold"]

    @property
    def score_source(self) -> str:
        """Names what produced the scores of `selection`. Empty for the saved model."""
        if self.selection == "validation" and is_cross_validated(self.results):
            return "fold models"
        return {"oracle": "oracle", "adapted": "held-out captures"}.get(self.selection, "")

    def _read_samples(self, path: Path, record: dict[str, Any]) -> SampleTable:
        """Returns the samples in the score file `path`, whose split has `record`."""
        with path.open("rb") as file:
            header, first_sample = file.readline(), file.readline().rpartition(b",")[0]
        key = record["fingerprint"], record["captions"], header, first_sample
        if key not in self.sample_cache:
            csv_table, scores = parse_score_table(read_score_table(path))
            self.sample_cache[key] = SampleTable(csv_table, scores.origins)
        return self.sample_cache[key]

    def _read_scores(self, path: Path, record: dict[str, Any]) -> tuple[SampleTable, np.ndarray]:
        """Returns the samples of `record` in the score file `path`, and their scores, [N]."""
        samples = self._read_samples(path, record.get("all_targets", record))
        values = read_score_values(path, len(samples.live))
        if "all_targets" not in record:
            return samples, values
        if (rows := samples.origins.domains.get(self.domain)) is None:
            raise UserError(f"it has no sample of the domain '{self.domain}'.")
        return samples.select_domain(self.domain), values[rows]

    def _read_score_file(self, selection: str) -> tuple[SampleTable, Scores]:
        stem = SCORE_FILES[selection] + (f"_{self.modalities}" if self.modalities else "")
        path = self.directory.verify_file(self.directory.scores / f"{stem}.csv")
        if selection in self.reported:
            record, metrics = self.records[self.split], self.reported[selection]
        else:  # the validation scores of a run with a target
            record = self.records.get("validation") or self.records["train"]
            metrics = self.results["validation"] or {}
        try:
            samples, values = self._read_scores(path, record)
            counts = {"live": int(samples.live.sum()), "spoof": int((~samples.live).sum())}
            if counts != metrics["samples"]:
                raise UserError(f"it lists {counts}, and results.json counts {metrics['samples']}.")
            return samples, Scores(values, samples.origins)
        except UserError as error:
            raise UserError(f"{path} is not as its run wrote it: {error}") from None

    def _load_score_file(self, selection: str) -> tuple[SampleTable, Scores]:
        if selection not in self._loaded:
            self._loaded[selection] = self._read_score_file(selection)
        return self._loaded[selection]

    @property
    def samples(self) -> SampleTable:
        """The samples of `selection`."""
        return self._load_score_file(self.selection)[0]

    @property
    def scores(self) -> Scores:
        """The scores of `selection`."""
        return self.load_scores(self.selection)

    def load_scores(self, selection: str) -> Scores:
        """Returns the scores of `selection`, which is a key of SCORE_FILES."""
        return self._load_score_file(selection)[1]

    def compute_error_mask(self, selection: str) -> np.ndarray:
        """Returns a mask, [N], of the samples misclassified at the threshold of `selection`."""
        return self.load_scores(selection).compute_error_mask(self.reported[selection]["threshold"])

    @cached_property
    def metrics(self) -> dict[str, Metrics]:
        """`reported` and the validation metrics, with those that format 1 did not store."""
        by_selection = {**self.reported}
        if self.split == "target" and self.results["validation"]:
            by_selection["validation"] = self.results["validation"]
        for selection, stored in by_selection.items():
            if not stored.keys() >= {"caveats", "ece"}:
                scores = self.load_scores(selection)
                completed = CrossDomain().evaluate(scores, 0) | stored
                by_selection[selection] = add_caveats(completed, scores)
        return by_selection


def _get_natural_sort_key(path: Path) -> list[Any]:
    parts = re.split(r"(\d+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _iter_run_directories(path: Path) -> Iterator[RunDirectory]:
    """Yields every run directory at or under `path`, without entering a finished run's folds."""
    directory = RunDirectory(path)
    if directory.results.is_file() or (directory.config.is_file() and directory.data.is_file()):
        yield directory
        return
    for child in sorted(directory.path.iterdir(), key=_get_natural_sort_key):
        if child.is_dir() and not child.is_symlink() and child.name != SUPERSEDED_DIRECTORY:
            yield from _iter_run_directories(child)
    if directory.config.is_file() and any(directory.path.glob(f"*/{directory.results.name}")):
        yield directory  # stopped before its last fold


def _select_target_results(results: RunResults, domain: str) -> RunResults:
    """Returns the results of a run with several targets, as if `domain` were the only one."""
    all_targets = results["data"]["target"]
    record = all_targets["domains"][domain] | {"all_targets": all_targets}
    selected = results.copy()
    selected["targets"] = {domain: results["targets"][domain]}
    selected["data"] = results["data"] | {"target": record}
    selected["history"] = [
        entry | {"target": entry["targets"][domain]} for entry in results["history"]
    ]
    return selected


def _read_runs(directory: RunDirectory, sample_cache: SampleCache) -> list[RunRecord]:
    """Returns a record for each protocol fold and each target of the run in `directory`."""
    results = directory.load_results()
    config = read_json(directory.config)
    require_keys(config, directory.config, {"name": str, "protocol": dict})
    protocol = config["protocol"]
    try:
        if results["kind"] != "folds":
            make_record = partial(
                RunRecord, directory, config, sample_cache=sample_cache, protocol=protocol
            )
            by_subset = {
                name: cast(RunResults, {**results, **fields})
                for name, fields in results.get("modalities", {}).items()
            }
            has_one_target = len(results["targets"]) < 2 or is_adapted(results)
            return [
                make_record(
                    results=_select_target_results(fields, domain) if domain else fields,
                    domain=domain,
                    modalities=subset,
                )
                for domain in ([""] if has_one_target else results["data"]["target"]["domains"])
                for subset, fields in (by_subset or {"": results}).items()
            ]
        fold_directories = [RunDirectory(directory.path / name) for name in results["folds"]]
        runs = [run for fold in fold_directories for run in _read_runs(fold, sample_cache)]
        if protocol["fold_over"] not in TARGET_KEYS:
            for run in runs:
                run.protocol = protocol
                run.fold = run.path.name
                run.siblings = [
                    other
                    for other in runs
                    if (other.domain, other.modalities) == (run.domain, run.modalities)
                ]
        return runs
    except (AttributeError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{directory.results} is damaged: {cause}.") from None


def find_runs(paths: Sequence[str | Path]) -> tuple[list[RunRecord], list[Path]]:
    """Returns the finished runs at or under the directories `paths`, and the unfinished ones."""
    directories: dict[Path, RunDirectory] = {}
    for path in map(Path, paths):
        if not path.expanduser().is_dir():
            raise UserError(
                f"{path} is not a directory. Name run directories, or directories that hold them."
            )
        directories |= {found.path.resolve(): found for found in _iter_run_directories(path)}
    sample_cache: SampleCache = {}
    runs, unfinished_paths = [], []
    for directory in directories.values():
        if directory.results.is_file():
            runs += _read_runs(directory, sample_cache)
        else:
            unfinished_paths.append(directory.path)
    if paths and not runs:
        raise UserError(f"There is no finished run in {', '.join(map(str, paths))}.")
    return runs, unfinished_paths
