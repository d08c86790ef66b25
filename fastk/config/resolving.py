"""Converts a config to the form that a run stores."""

import os
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from mmengine.config import Config

from fastk.errors import UserError
from fastk.registry import find_component
from fastk.runtime.common.construction import get_defaults, normalize_json
from fastk.runtime.model_files import FILES, YUNET, find_models

RELOADED_KEYS = ("model", "protocol", "captioner", "evaluators")  # built from a saved run's JSON
PATH_OPTIONS = {"root", "path", "model"}


def _is_storable(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_storable, value))
    return isinstance(value, int | float | str | dict | None) and normalize_json(value) == value


def _resolve_node(node: Any, keys: tuple[str, ...]) -> Any:
    """Returns the config value `node`, found at the path `keys`, with defaults filled in."""
    if isinstance(node, list | tuple):
        return [_resolve_node(item, (*keys, str(index))) for index, item in enumerate(node)]
    is_reloaded = bool(keys) and keys[0] in RELOADED_KEYS
    if not isinstance(node, dict):
        if is_reloaded and not isinstance(node, int | float | str | PathLike | None):
            raise UserError(
                f"{'.'.join(keys)} is {node!r}, which a run cannot store as JSON. "
                "Use numbers, strings, lists and dicts, such as a class's name."
            )
        return node
    if is_reloaded and not all(isinstance(key, str) for key in node):
        raise UserError(
            f"The keys of {'.'.join(keys)} must be strings to be stored as JSON, not {[*node]!r}."
        )
    factory, injected_options = find_component(node.get("type"), keys)
    if factory:
        node = node | {
            name: default
            for name, default in get_defaults(factory).items()
            if name not in node and name not in injected_options and _is_storable(default)
        }
        for key in node.keys() & {*PATH_OPTIONS, *getattr(factory, "path_options", ())}:
            if isinstance(node[key], str) and Path(node[key]).exists():
                node[key] = str(Path(node[key]).absolute())
    return {key: _resolve_node(value, (*keys, str(key))) for key, value in node.items()}


def resolve_config(config: Config) -> dict[str, Any]:
    """Returns `config` as a dict, with every component's defaults filled in and absolute paths."""
    content = {key: value for key, value in config.to_dict().items() if key != "runner_type"}
    resolved = _resolve_node(content, ())
    for key in ("data_root", "load_from"):
        if config[key]:
            resolved[key] = str(Path(config[key]).expanduser().absolute())
    unlabeled = resolved["protocol"].get("unlabeled")
    if isinstance(unlabeled, str | PathLike) and unlabeled not in ("test", "train", ""):
        resolved["protocol"]["unlabeled"] = str(Path(unlabeled).expanduser().absolute())
    return resolved


def remove_pretrained_weights(model: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of the config `model` with every `pretrained` None, so nothing downloads."""
    result = {
        key: remove_pretrained_weights(value) if isinstance(value, Mapping) else value
        for key, value in model.items()
    }
    if "pretrained" in result:
        result["pretrained"] = None
    return result


def _iterate_model_file_names(node: Any) -> Iterator[str]:
    if not isinstance(node, Mapping):
        return
    for key, value in node.items():
        if key == "pretrained" and value in FILES:
            yield value
        else:
            yield from _iterate_model_file_names(value)


def require_model_files(config: Mapping[str, Any]) -> None:
    """Fetches all model files that `config` names at once, so one error lists the missing ones."""
    file_names = [*_iterate_model_file_names(config["model"])]
    detector = config["protocol"]["crop"]["detector"]
    has_local_detector = detector.get("file") or os.environ.get("FASTK_YUNET")
    if file_names and detector["type"] == "YuNet" and not has_local_detector:
        file_names.append(YUNET)
    find_models(file_names)
