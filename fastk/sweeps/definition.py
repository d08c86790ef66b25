"""Sweep files, and the jobs that they define."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import filter as filter_by_pattern
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from fastk.config.loading import SHIPPED_CONFIG_DIRECTORY, list_shipped_protocols
from fastk.errors import UserError, suggest_name
from fastk.reporting.names import get_method_name, to_file_name
from fastk.runtime.common.construction import construct_from_options
from fastk.runtime.overrides import parse_value
from fastk.sweeps.job import Job

SWEEP_DIRECTORY = SHIPPED_CONFIG_DIRECTORY / "_sweeps"
SHARED_WEIGHTS_DIRECTORY = ".frozen"  # under a sweep's directory; one link per frozen weights file
# The config keys that a sweep sets for each job, and what the user should use instead.
RESERVED_KEYS = {"seed": "--seeds", "work_dir": "--work-dir", "resume": "the same command"}
PYTHON_LITERAL = re.compile(r"[\d.]+e-?\d+|None")  # values that YAML parses as strings


@dataclass(kw_only=True)
class _SweepOptions:
    """The keys that a sweep, each of its methods and the command line can all set."""

    protocols: Sequence[str] = ()  # names or patterns; by default, each config's protocol
    options: Mapping[str, Any] = field(default_factory=dict)  # dotted config keys
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # a job for each combination


@dataclass
class Method(_SweepOptions):
    """One config of a sweep. `protocols` replaces the sweep's; `options` and `grid` extend it."""

    config: str
    name: str = ""


@dataclass
class SweepOverrides(_SweepOptions):
    """Command-line settings, which override those of the sweep and of every method."""

    seeds: Sequence[int] = ()
    dataset: Mapping[str, Any] | None = None


def _expand_protocols(patterns: Sequence[str]) -> list[str | None]:
    """Expands patterns. One that matches nothing is passed on, for `load_config` to check."""
    shipped_names = list_shipped_protocols()
    names: list[str | None] = []
    for pattern in map(str, patterns):
        names += filter_by_pattern(shipped_names, pattern) or [pattern]
    return names


def _iterate_grid_points(grid: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"The grid over {key} needs a list of values, not {values!r}.")
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


@dataclass
class Sweep(_SweepOptions):
    """The content of a sweep file."""

    methods: Sequence[Any]  # each a config, or the options of a Method
    title: str = ""
    seeds: Sequence[int] = (0,)
    metrics: Sequence[str] = ()  # for the table; by default HTER, AUC and TPR

    def _create_method_jobs(
        self, method: Method, directory: Path, overrides: SweepOverrides
    ) -> Iterator[Job]:
        name = method.name or get_method_name(method.config)
        shared_weights = str(directory / SHARED_WEIGHTS_DIRECTORY)
        options: dict[str, Any] = {"name": name, "share_weights": shared_weights}
        options |= {**self.options, **method.options, **overrides.options}
        file_grid = {**self.grid, **method.grid}
        grid = {key: values for key, values in file_grid.items() if key not in overrides.options}
        grid |= overrides.grid
        for key, alternative in RESERVED_KEYS.items():
            if key in options or key in grid:
                raise UserError(f"A sweep sets `{key}` itself. Use {alternative}.")
        patterns = overrides.protocols or method.protocols or self.protocols
        protocols = _expand_protocols(patterns) or [None]
        seeds = overrides.seeds or self.seeds
        for point, protocol, seed in product(_iterate_grid_points(grid), protocols, seeds):
            point_names = [f"{key.rpartition('.')[2]}_{value}" for key, value in point.items()]
            path_parts = name, Path(protocol or method.config).stem, *point_names, f"seed_{seed}"
            job_directory = directory.joinpath(*map(to_file_name, path_parts))
            job_options = options | point | {"seed": seed}
            yield Job(job_directory, method.config, protocol, job_options, overrides.dataset)

    def create_jobs(self, directory: Path, overrides: SweepOverrides | None = None) -> list[Job]:
        """Returns a job for each method, grid point, protocol and seed, each under `directory`."""
        jobs: dict[str, Job] = {}
        for entry in self.methods:
            method = (
                Method(entry) if isinstance(entry, str) else construct_from_options(Method, entry)
            )
            for job in self._create_method_jobs(method, directory, overrides or SweepOverrides()):
                if jobs.setdefault(str(job.directory).casefold(), job) != job:
                    raise UserError(f"Two jobs would share {job.directory}. Rename one method.")
        if not jobs:
            raise UserError("The sweep has no jobs: `methods` or `seeds` is empty.")
        return [*jobs.values()]


def list_shipped_sweeps() -> list[str]:
    """Returns the names of the sweeps that come with fastk."""
    return sorted(file.stem for file in SWEEP_DIRECTORY.glob("*.yaml"))


def _parse_python_literals(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _parse_python_literals(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_parse_python_literals(item) for item in node]
    return parse_value(node) if isinstance(node, str) and PYTHON_LITERAL.fullmatch(node) else node


def load_sweep(name: str) -> Sweep:
    """Loads a sweep from a YAML file, or by its shipped name."""
    path = Path(name)
    if not path.is_file():
        shipped_names = list_shipped_sweeps()
        if name not in shipped_names:
            raise UserError(
                f"'{name}' is neither a file nor a shipped sweep. "
                f"{suggest_name(name, shipped_names)} To sweep configs, name them with --methods."
            )
        path = SWEEP_DIRECTORY / f"{name}.yaml"
    try:
        content = _parse_python_literals(yaml.safe_load(path.read_bytes()))
        return construct_from_options(Sweep, content)
    except (yaml.YAMLError, UserError) as error:
        raise UserError(f"{path} is not a valid sweep file: {error}") from None
