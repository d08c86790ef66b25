"""Replaces the protocol that a config inherits, and keeps the keys that the user's files set."""

import sys
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cache
from typing import Any

Protocol = dict[str, Any]
# These name domains, attacks or options of particular datasets.
DATASET_KEYS = (
    "datasets",
    "sources",
    "target",
    "unseen_attack",
    "target_attacks",
    "fold_over",
    "fold_values",
)
# These distinguish named protocols, so a named protocol's value overrides the config's.
IDENTITY_KEYS = (*DATASET_KEYS[1:], "source_splits", "target_splits", "pool_targets", "shots")


@cache
def _print_once(message: str) -> None:
    print(message, file=sys.stderr)


def _merge_recursively(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**base}
    for key, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        is_nested = is_nested and value.get("type") in (None, base[key].get("type"))
        merged[key] = _merge_recursively(base[key], value) if is_nested else value
    return merged


def _subtract_settings(values: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the leaves of `values` that differ from `base`."""
    differences = {}
    for key, value in values.items():
        if key in base and value == base[key]:
            continue
        is_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        differences[key] = _subtract_settings(value, base[key]) if is_nested else value
    return differences


def _get_required_settings(new: Protocol, defaults: Protocol, new_base: Protocol) -> Protocol:
    """Returns the settings of `new` that override the config's."""
    changed = _subtract_settings(new, defaults)
    required = {key: new[key] for key in IDENTITY_KEYS if key in changed}
    if (fold_key := new.get("fold_over")) in defaults:
        required[fold_key] = new.get(fold_key)  # a value from the config would leave one fold
    return required | _subtract_settings(new, new_base)


def replace_protocol(
    read_protocol: Callable[[Callable[[Protocol], Protocol]], Protocol],
    old: Protocol,
    old_base: Protocol,
    new: Protocol,
    new_base: Protocol,
    defaults: Protocol,
) -> Protocol:
    """Returns `new`, with the keys that the user's config files set.

    Args:
        read_protocol: Reads the config's protocol again. Its argument maps each protocol that
            the config inherits from fastk to the one that it inherits instead.
        old: The config's protocol.
        old_base: The shipped protocol that `old` is, or inherits.
        new: The protocol that the command line selects.
        new_base: The shipped protocol that `new` is, or inherits.
        defaults: The default of every protocol option.
    """
    old_datasets = old.get("datasets") or {}
    new_datasets = new.get("datasets") or {}

    def substitute_protocol(inherited: Protocol) -> Protocol:
        # The inherited datasets stay while the files run, since a file may assign to their keys.
        datasets = inherited.get("datasets") or {}
        # A ConfigDict's `|` is recursive, and would keep an inherited dataset's options.
        return deepcopy(new | {"datasets": {**datasets, **new_datasets}})

    configured = _merge_recursively(deepcopy(new), read_protocol(substitute_protocol))
    # An inherited dataset stays only if `new` has it and the config did not remove it.
    for name in old_base["datasets"].keys() - (old_datasets.keys() & new_datasets.keys()):
        configured["datasets"].pop(name, None)
    protocol = configured
    if new_datasets and new_datasets.keys().isdisjoint(old_datasets):
        keys = DATASET_KEYS if old_datasets else ("datasets",)
        protocol = configured | {key: new[key] for key in keys if key in new}
    protocol = _merge_recursively(protocol, _get_required_settings(new, defaults, new_base))
    for key in sorted(key for key in configured if configured[key] != protocol[key]):
        _print_once(
            f"--protocol sets protocol.{key}={protocol[key]!r}, which overrides the config's "
            f"{configured[key]!r}."
        )
    return protocol
