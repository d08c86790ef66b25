"""Reads and validates export.json, so that a damaged one never changes a decision silently."""

from collections.abc import Iterator, Mapping
from math import isfinite
from pathlib import Path
from typing import Any, NoReturn

from fastk.errors import UserError
from fastk.runtime.common.json_files import read_json, require_format
from fastk.runtime.faces.inputs import MEASUREMENT_RULES
from fastk.runtime.faces.quality import check_limits
from fastk.runtime.modalities import parse_modalities

# By dotted key, the type of its value. `*` matches every item of a dict or a list.
SCHEMA: dict[str, Any] = {
    "threshold": int | float,
    "selection": str,
    "size": int,
    "boxes": dict,
    "boxes.*": list,
    "boxes.*.0": int | float,
    "boxes.*.1": int,
    "boxes.*.2": bool,
    "measurements": dict,
    "measurements.*": list,
    "measurements.*.0": str,
    "measurements.*.1": int,
    "supply": dict,
    "supply.*": str,
    "sha256": dict,
    "sha256.*": str,
    "trained_on": list,
    "trained_on.*": str,
    "results": dict,
    "results.data": dict,
    "results.data.*.files": int,
    "results.data.*.fingerprint": str,
    "config": dict,
    "config.device": str | None,
    "config.data_root": str,
    "config.evaluators": dict,
    "config.captioner": dict | None,
    "config.caption_view": int | float | str | None,
    "config.limits": dict | None,
    "config.protocol": dict,
    "config.protocol.datasets": dict,
    "config.protocol.datasets.*.type": str,
    "config.protocol.test_frames": dict,
    "config.protocol.crop": dict,
    "config.protocol.crop.margin": int | float,
    "config.protocol.crop.no_face": str,
    "config.protocol.crop.detector": dict,
    "config.protocol.crop.detector.type": str,
    "required_keys.*": str,
}
OPTIONAL_SCHEMA: dict[str, Any] = {
    "required_keys": list,
    "config.tokenizer": dict,
    "config.tokenizer.name": str,
    "results.data.*.copies": list,
    "results.data.*.copies.*": str,
    "config.protocol.target": str | list | None,
    "config.protocol.target_splits.*": str,
    "config.protocol.target_attacks.*": str,
    "config.protocol.unseen_attack": str | list | None,
    "config.protocol.validation": int | float | None,
    "config.protocol.fold_over": str | None,
    "config.protocol.crop.scale": int | float | None,
    "config.protocol.crop.square": str | None,
    "config.protocol.crop.antialias": bool,
    "config.protocol.crop.remove_overlays": bool,
}
MISSING = object()


def list_required_keys(config: Mapping[str, Any]) -> list[str]:
    """Returns the dotted keys whose absence would change the crop, the tokenizer or a limit."""
    crop = config["protocol"]["crop"]
    sections = {
        "limits": config["limits"] or {},
        "protocol.crop": crop,
        "protocol.crop.detector": crop["detector"],
        "tokenizer": config.get("tokenizer", {}),
    }
    return [f"config.{prefix}.{name}" for prefix, section in sections.items() for name in section]


def raise_damaged(file: Path, cause: object) -> NoReturn:
    raise UserError(
        f"{file} is damaged: {str(cause).rstrip('.')}. Restore it, or export the run again."
    ) from None


def _find_values(node: Any, pattern: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each dotted key that matches `pattern`, with its value or MISSING."""
    if isinstance(node, list):
        node = {str(index): item for index, item in enumerate(node)}
    children = node if isinstance(node, dict) else {}
    head, _, tail = pattern.partition(".")
    for name in children if head == "*" else [head]:
        if tail:
            yield from _find_values(children.get(name), tail, f"{prefix}{name}.")
        else:
            yield prefix + name, children.get(name, MISSING)


def _check_types(
    settings: dict[str, Any], schema: Mapping[str, Any], file: Path, is_optional: bool = False
) -> None:
    for pattern, expected_type in schema.items():
        for key, value in _find_values(settings, pattern):
            if value is MISSING and is_optional:
                continue
            if value is MISSING:
                raise_damaged(file, f"its '{key}' is missing")
            is_unexpected_bool = isinstance(value, bool) and expected_type not in (bool, object)
            is_not_finite = isinstance(value, float) and not isfinite(value)
            if is_unexpected_bool or is_not_finite or not isinstance(value, expected_type):
                raise_damaged(file, f"its '{key}' has the invalid value {value!r:.60}")


def read_settings(file: Path) -> dict[str, Any]:
    """Returns the content of an export.json, migrated to the current format."""
    settings = require_format(read_json(file), file)
    if settings["format"] == 1:
        settings = {"boxes": {}, "supply": {}, "sha256": {}} | settings
        if isinstance(settings.get("config"), dict):
            settings["config"] = {"limits": None, "caption_view": None} | settings["config"]
    if settings["format"] <= 2:
        settings["measurements"] = {}
    _check_types(settings, SCHEMA, file)
    _check_types(settings, OPTIONAL_SCHEMA, file, is_optional=True)
    _check_types(settings, dict.fromkeys(settings.get("required_keys", ()), object), file)
    for name, box in settings["boxes"].items():
        if len(box) != 3 or box[0] <= 0:
            raise_damaged(file, f"its 'boxes.{name}' is {box}; expected [scale > 0, size, bool]")
    for name, entry in settings["measurements"].items():
        if len(entry) != 2 or entry[0] not in MEASUREMENT_RULES:
            expected = f"[one of {', '.join(MEASUREMENT_RULES)}, size]"
            raise_damaged(file, f"its 'measurements.{name}' is {entry}; expected {expected}")
    try:
        check_limits(settings["config"]["limits"])
        if "modalities" in settings:
            settings["modalities"] = parse_modalities(settings["modalities"], "its 'modalities'")
    except UserError as error:
        raise_damaged(file, error)
    return settings
