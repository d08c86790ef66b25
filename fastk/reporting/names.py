"""The names of methods, targets and settings, in tables and on disk."""

import re
from collections.abc import Mapping, Sequence, Set
from pathlib import PurePosixPath
from typing import Any

from more_itertools import always_iterable

TARGET_SUFFIX = re.compile(r"/(ocim|wcs|wcps)_leave_\w$")
MAX_LABEL_KEY_COUNT = 4
DATASET_LETTERS = dict(oulu="O", casia="C", replay="I", msu="M", wmca="W", cefa="C", surf="S")
DATASET_LETTERS |= dict(padisi="P")
DATASET_TITLES = dict(oulu="OULU-NPU", casia="CASIA-FASD", replay="Replay-Attack", msu="MSU-MFSD")
DATASET_TITLES |= dict(wmca="WMCA", cefa="CeFA", surf="CASIA-SURF", synthetic="synthetic data")
DATASET_TITLES |= dict(padisi="PADISI-Face")
OCIM = ("oulu", "casia", "replay", "msu")
# By target, the source datasets of its published protocols, in the papers' order.
PUBLISHED_SOURCES: dict[str, list[tuple[str, ...]]] = {
    "msu": [("oulu", "casia", "replay")],
    "casia": [("oulu", "msu", "replay"), ("msu", "replay")],
    "replay": [("oulu", "casia", "msu")],
    "oulu": [("replay", "casia", "msu"), ("msu", "replay")],
    "wmca": [("cefa", "surf"), ("cefa", "padisi", "surf")],
    "cefa": [("surf", "wmca"), ("padisi", "surf", "wmca")],
    "surf": [("cefa", "wmca"), ("cefa", "padisi", "wmca")],
    "padisi": [("cefa", "surf", "wmca")],
    "padisi+surf": [("cefa", "wmca")],
    "cefa+wmca": [("padisi", "surf")],
}


def get_method_name(config: str) -> str:
    """Removes the target from `config`, a name or path: `ccpe/ocim_leave_o` gives `ccpe`."""
    if config.endswith(".py"):
        config = "/".join(PurePosixPath(config).with_suffix("").parts[-2:])
    return TARGET_SUFFIX.sub("", config)


def list_names(value: Any) -> list[str]:
    """Returns the names in a protocol option that is a name, a list of names or None."""
    return [*map(str, always_iterable(value))]


def get_source_types(protocol: Mapping[str, Any]) -> set[str]:
    """Returns the types of the datasets of `protocol` that train, where a dataset is a domain."""
    datasets = protocol.get("datasets", {})
    names = {*list_names(protocol.get("sources"))} & datasets.keys() or datasets.keys()
    return {datasets[name]["type"] for name in names} - {*list_names(protocol.get("target"))}


def format_target_heading(target: str, source_types: Set[str]) -> str:
    """Returns a published protocol's usual heading, such as I&C&M→O, or else the target's name."""
    single_sources = [(name,) for name in OCIM if target in OCIM]
    for sources in (*PUBLISHED_SOURCES.get(target, ()), *single_sources):
        if {*sources} == source_types - {"celeba"}:
            source_letters = "&".join(DATASET_LETTERS[source] for source in sources)
            target_letters = "&".join(DATASET_LETTERS[name] for name in target.split("+"))
            return f"{source_letters}→{target_letters}"
    return "test split" if target == "test" else target


def join_names(names: Sequence[str]) -> str:
    """Joins `names` as in "A, B and C"."""
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def join_nonempty(*parts: str) -> str:
    """Joins the non-empty `parts` with commas."""
    return ", ".join(filter(None, parts))


def to_file_name(name: str) -> str:
    """Converts `name` to a file name that is valid on every system."""
    file_name = re.sub(r"[^\w.+-]+", "_", name.replace("*", "_star"))
    return file_name.strip("._")[:80] or "_"


def flatten_config(node: Any, key: str = "") -> dict[str, Any]:
    """Flattens a nested config into dotted keys, and drops those whose value is None."""
    if not isinstance(node, Mapping):
        return {} if node is None else {key: node}
    flat_config: dict[str, Any] = {}
    for name, value in node.items():
        flat_config |= flatten_config(value, f"{key}.{name}".lstrip("."))
    return flat_config


def _shorten_key(key: str, all_keys: Sequence[str]) -> str:
    """Returns the last part of a dotted key, or its last two if one would be ambiguous."""
    parts = key.split(".")
    use_count = sum(other.rpartition(".")[2] == parts[-1] for other in all_keys)
    return ".".join(parts[-2:]) if parts[-1] == "type" or use_count > 1 else parts[-1]


def describe_differences(configs: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Returns, for each flat config, `key=value` for the first keys in which `configs` differ."""
    keys = sorted({key for config in configs for key in config})
    keys = [key for key in keys if len({repr(config.get(key)) for config in configs}) > 1]
    # If a component's type differs, its other keys are redundant.
    component_prefixes = tuple(key.removesuffix("type") for key in keys if key.endswith(".type"))
    keys = [key for key in keys if key.endswith(".type") or not key.startswith(component_prefixes)]
    keys = keys[:MAX_LABEL_KEY_COUNT]
    return [
        [f"{_shorten_key(key, keys)}={config.get(key)!s:.40}" for key in keys] for config in configs
    ]


def disambiguate_names(names: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Appends to each repeated name how its flat config differs from the others of that name."""
    labels = [*names]
    for name in set(names):
        indices = [index for index, other in enumerate(names) if other == name]
        all_differences = describe_differences([configs[index] for index in indices])
        for index, differences in zip(indices, all_differences, strict=True):
            labels[index] = ", ".join([name, *differences])
    return labels
