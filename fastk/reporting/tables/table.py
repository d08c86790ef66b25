"""Runs arranged as in the papers: a table for each set of datasets, of methods by targets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, NamedTuple

from more_itertools import flatten, unique_everseen

from fastk.evaluation.intervals import ErrorTerm, compute_interval
from fastk.evaluation.reliability import Caveat
from fastk.reporting.grouping import group_by, make_config_key
from fastk.reporting.names import (
    describe_differences,
    disambiguate_names,
    format_target_heading,
    get_source_types,
    join_nonempty,
    list_names,
)
from fastk.reporting.runs import PROTOCOL_MARKS, SCORE_FILES, SELECTIONS, TARGET_KEYS, RunRecord
from fastk.reporting.tables.variants import Variants, label_variants

TARGET_ORDER = ["msu", "casia", "replay", "oulu", "wmca", "cefa", "surf"]  # as in the papers
CELEBA_PREFIX = "datasets.celeba."  # the papers put rows with and without it in one table
MARKED_KEYS = ("unlabeled", *PROTOCOL_MARKS)


class MetricSummary(NamedTuple):
    """A metric's mean and sample standard deviation over runs. None where it is undefined."""

    mean: float | None = None
    deviation: float | None = None


@dataclass
class ResultCell:
    """Runs that differ only in their seed or their fold."""

    runs: list[RunRecord]

    @property
    def target(self) -> str:
        return self.runs[0].target

    @property
    def selections(self) -> list[str]:
        """The selections that every run has."""
        names = self.runs[0].reported
        return [name for name in names if all(name in run.reported for run in self.runs)]

    @property
    def test_fingerprints(self) -> frozenset[str | None]:
        return frozenset(run.fingerprints.get(run.split) for run in self.runs)

    @cached_property
    def unscored_rates(self) -> dict[str, float]:
        """By class, the runs' highest fraction of samples with no score. Empty if untested."""
        rates: dict[str, float] = {}
        for run in self.runs if self.selections else ():
            for name, total in run.reported[run.selection]["samples"].items():
                rates[name] = max(rates.get(name, 0), run.unscored_counts[name] / total)
        return rates

    def get_values(self, selection: str, metric: str) -> list[Any]:
        """Returns each run's value of `metric`, or None."""
        return [run.metrics[selection].get(metric) for run in self.runs]

    def summarize_metric(self, selection: str, metric: str) -> MetricSummary:
        """Returns the mean and deviation of `metric`; neither if a run has no value."""
        values = self.get_values(selection, metric)
        if None in values:
            return MetricSummary()
        return MetricSummary(fmean(values), stdev(values) if len(values) > 1 else None)

    def make_error_terms(self, selection: str, weight: float = 1) -> list[ErrorTerm]:
        """Returns the runs' errors as `compute_interval` terms, with a total weight of `weight`."""
        run_weight = weight / len(self.runs)
        return [
            (run.samples.origins, run.compute_error_mask(selection) * run_weight)
            for run in self.runs
        ]

    def collect_caveats(self, selection: str) -> list[Caveat]:
        """Returns the runs' caveats, keeping the first of each kind, metric and domain."""
        caveats = flatten(self.get_values(selection, "caveats"))
        keys = "kind", "metric", "domain"
        return [*unique_everseen(caveats, lambda caveat: tuple(map(caveat.get, keys)))]

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float] | None]:
        """The 95% interval of the mean HTER, for each selection that has a score file."""
        selections = [selection for selection in self.selections if selection in SCORE_FILES]
        return {
            selection: compute_interval(self.make_error_terms(selection))
            for selection in selections
        }


@dataclass
class ResultRow:
    """One method and setting, on every target."""

    cells: dict[str, ResultCell]  # by target
    method: str = ""
    shots: str = ""  # such as "5-shot"
    variant: str = ""  # how else its protocol, data or code differs from the other rows'
    uses_celeba: bool = False  # as supplementary training data
    marks: tuple[str, ...] = ()  # such as "test-time adaptation"

    @property
    def training(self) -> str:
        return join_nonempty(self.shots, *self.marks, self.variant)

    @property
    def extra_data(self) -> tuple[str, bool, tuple[str, ...]]:
        """Equal for rows that had the same shots, supplementary data and access to the target."""
        return self.shots, self.uses_celeba, self.marks

    @property
    def label(self) -> str:
        return f"{self.method} ({self.training})" if self.training else self.method

    @property
    def runs(self) -> list[RunRecord]:
        return [run for cell in self.cells.values() for run in cell.runs]

    @property
    def selections(self) -> list[str]:
        """The selections that any cell has."""
        present = {name for cell in self.cells.values() for name in cell.selections}
        return [name for name in SELECTIONS if name in present]

    def get_cell(self, target: str, selection: str) -> ResultCell | None:
        """Returns the cell of `target` if it has `selection`."""
        cell = self.cells.get(target)
        return cell if cell and selection in cell.selections else None


@dataclass
class ResultTable:
    """The rows that use the same datasets."""

    title: str
    rows: list[ResultRow]
    duplicates: list[RunRecord] = field(default_factory=list)  # of another run; not in `rows`
    selection: str | None = None  # the only one to show

    def is_shown(self, selection: str) -> bool:
        return self.selection in (None, selection)

    @property
    def runs(self) -> list[RunRecord]:
        return [run for row in self.rows for run in row.runs]

    @property
    def lines(self) -> list[tuple[ResultRow, str]]:
        """Each row with each of its shown selections."""
        return [(row, name) for row in self.rows for name in row.selections if self.is_shown(name)]

    @property
    def shown_selections(self) -> list[str]:
        return [*dict.fromkeys(selection for _, selection in self.lines)]

    @cached_property
    def targets(self) -> list[str]:
        names = dict.fromkeys(target for row in self.rows for target in row.cells)
        published_names = [name for name in TARGET_ORDER if name in names]
        return published_names + [name for name in names if name not in TARGET_ORDER]

    @cached_property
    def has_several_domains(self) -> bool:
        """Whether the columns cover more than one left-out domain."""
        return len({*flatten(list_names(run.protocol.get("target")) for run in self.runs)}) > 1

    def get_column(self, target: str) -> list[ResultCell]:
        """Returns the cells of the rows that have `target`."""
        return [row.cells[target] for row in self.rows if target in row.cells]

    def get_heading(self, target: str) -> str:
        """Returns the heading of a target's column, such as I&C&M→O."""
        run = self.get_column(target)[0].runs[0]
        if run.split in ("validation", "train") and target == "validation":
            return "source data"
        name = target.removesuffix(f", {run.modalities}")
        heading = format_target_heading(name, get_source_types(run.protocol))
        return join_nonempty(heading, run.modalities)


def _drop_keys(config: dict[str, Any], *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.startswith(prefixes)}


def _get_main_datasets(run: RunRecord) -> dict[str, Any]:
    """Returns the setting's dataset keys, without CelebA-Spoof if it supplements other sources."""
    datasets = {key: value for key, value in run.setting.items() if key.startswith("datasets.")}
    other_datasets = _drop_keys(datasets, CELEBA_PREFIX)
    targets = list_names(run.protocol.get("target"))
    sources = {*list_names(run.protocol.get("sources"))} or {key.split(".")[1] for key in datasets}
    has_other_source = bool(sources - {"celeba", *targets})
    return other_datasets if has_other_source and "celeba" not in targets else datasets


def _get_table_config(run: RunRecord) -> dict[str, Any]:
    """Returns the keys that select a run's table. Left-out domains and attacks do not share one."""
    left_out_keys = [key for key in TARGET_KEYS if run.protocol.get(key) is not None]
    config = _get_main_datasets(run) | {"leaves_out": " and ".join(left_out_keys) or "nothing"}
    if sources := list_names(run.protocol.get("sources")):
        config["sources"] = "+".join(sorted(sources))
    elif run.domain:  # no target trains, so the list determines the sources
        config["targets"] = "+".join(sorted(list_names(run.protocol["target"])))
    return config


def _format_title(run: RunRecord) -> str:
    datasets = _get_main_datasets(run)
    names = [key.split(".")[1] for key in datasets if key.endswith(".type")]
    user_data_name = datasets.get("datasets.data.root", "data")
    return ", ".join(user_data_name if name == "data" else name for name in names)


def _describe_settings(runs: Sequence[RunRecord]) -> list[list[str]]:
    """Returns how each run's setting differs, except in its shots and use of CelebA-Spoof."""
    celeba_sizes = {run.setting.get(f"{CELEBA_PREFIX}per_class") for run in runs} - {None}
    ignored_prefix = f"{CELEBA_PREFIX}type" if len(celeba_sizes) > 1 else CELEBA_PREFIX
    settings = [_drop_keys(run.setting, ignored_prefix) for run in runs]
    for setting in settings:
        setting.pop("shots", None)
    # A mark stands for its option, whose settings are spelled out only between rows that share it.
    descriptions = describe_differences([_drop_keys(setting, *MARKED_KEYS) for setting in settings])
    for indices in group_by(range(len(runs)), lambda index: runs[index].protocol_marks):
        marked_settings = [
            {key: value for key, value in settings[index].items() if key.startswith(MARKED_KEYS)}
            for index in indices
        ]
        for index, differences in zip(indices, describe_differences(marked_settings), strict=True):
            descriptions[index] += differences
    return descriptions


def _label_rows(rows: Sequence[ResultRow], variants: Variants) -> None:
    """Sets the fields that make each row's label unique."""
    first_runs = [row.runs[0] for row in rows]
    names = [" / ".join(dict.fromkeys(run.name for run in row.runs)) for row in rows]
    methods = disambiguate_names(names, [run.method for run in first_runs])
    label_counts = Counter[str]()
    for row, method, settings in zip(rows, methods, _describe_settings(first_runs), strict=True):
        run = row.runs[0]
        row.method = method
        row.shots = f"{run.setting['shots']}-shot" if "shots" in run.setting else ""
        row.marks = run.protocol_marks
        row.uses_celeba = f"{CELEBA_PREFIX}type" in run.setting.keys() - _get_main_datasets(run)
        prefixes = ["+CelebA-Spoof"] if row.uses_celeba else []
        if any(other.method != run.method for other in row.runs):
            prefixes.append("settings by target")
        row.variant = ", ".join([*prefixes, *settings, *variants[run]])
        label_counts[row.label] += 1
        if label_counts[row.label] > 1:
            row.method += f" #{label_counts[row.label]}"


def _merge_disjoint_rows(rows: Sequence[ResultRow]) -> list[ResultRow]:
    """Merges `rows` if no two share a target: some papers tune a method for each target."""
    cells = {target: cell for row in rows for target, cell in row.cells.items()}
    if len(cells) < sum(len(row.cells) for row in rows):
        return [*rows]
    return [ResultRow(cells)]


def _build_table(title: str, runs: Sequence[RunRecord]) -> ResultTable:
    variants = label_variants(runs)

    def get_conditions(run: RunRecord) -> tuple[Any, ...]:
        return make_config_key(run.setting), variants[run], run.code_digest

    def get_merge_key(row: ResultRow) -> tuple[Any, ...]:
        run = row.runs[0]
        return run.name, run.split, get_conditions(run)

    rows, duplicates = [], []
    for row_runs in group_by(runs, lambda run: (make_config_key(run.method), get_conditions(run))):
        unique_runs = [*unique_everseen(row_runs, lambda run: (run.target, run.seed, run.fold))]
        duplicates += [run for run in row_runs if run not in unique_runs]
        cells = map(ResultCell, group_by(unique_runs, lambda run: run.target))
        rows.append(ResultRow({cell.target: cell for cell in cells}))
    rows = [*flatten(map(_merge_disjoint_rows, group_by(rows, get_merge_key)))]
    rows.sort(key=lambda row: runs.index(row.runs[0]))
    _label_rows(rows, variants)
    return ResultTable(title, rows, duplicates)


def build_tables(runs: Sequence[RunRecord]) -> list[ResultTable]:
    """Groups `runs` into tables. Only runs with the same config, data and code share a cell."""
    groups = group_by(runs, lambda run: make_config_key(_get_table_config(run)))
    first_runs = [group[0] for group in groups]
    titles = disambiguate_names(
        [*map(_format_title, first_runs)], [*map(_get_table_config, first_runs)]
    )
    return [*map(_build_table, titles, groups, strict=True)]
