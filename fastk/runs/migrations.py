"""Migrates a run's files from an earlier format to the current one, in memory."""

import re
from collections.abc import Mapping
from typing import Any

from fastk.evaluation.run_results import ResultKind, RunResults, is_adapted

# Format 1 stored its notes and its validation method only as text.
FORMAT_1_NOTES = {
    "incomplete": r" is incomplete\b",
    "unofficial": r" is larger than| lacks metas/",
    "unreadable": r" files cannot be read",
    "target_leak": r" target files, such as .* were trained on ",
}
FORMAT_1_VALIDATION = {"held_out": "^held-", "cross_validation": "cross-val", "none": "^none$"}
# By a component's `type`, the options that restore its behaviour in formats 1 and 2.
FORMAT_2_OPTIONS: dict[str, dict[str, Any]] = {
    "TimmModel": {"legacy_blocks": True},
    "OpenClipViT": {"legacy_blocks": True},
    "SlotHead": {"prefix_token_count": 1},
    # These say where timm finds weights, and are now refused. The run has those weights.
    "mmpretrain.TIMMBackbone": {
        "checkpoint_path": "",
        **dict.fromkeys(["cache_dir", "pretrained_cfg", "pretrained_cfg_overlay"]),
    },
}


def _classify_text(text: str, patterns: dict[str, str], default: str) -> str:
    """Returns the key of the first of `patterns` that matches `text`, or `default`."""
    for kind, pattern in patterns.items():
        if re.search(pattern, str(text)):
            return kind
    return default


def derive_result_kind(results: Mapping[str, Any]) -> ResultKind:
    """Returns the `kind` of a results.json that was written before that key existed."""
    if "folds" in results:
        return "folds"
    if "live_only" in results:  # before "adapted", which such a run can inherit
        return "live_only"
    if "adapted" in results:
        return "adapted"
    return "trained"


def migrate_results(results: dict[str, Any]) -> None:
    """Adds the keys that format 1 lacks to the `results` of a single model, in place."""
    if results["format"] == 1:
        results["note_kinds"] = [
            _classify_text(note, FORMAT_1_NOTES, "") for note in results["notes"]
        ]
        results["validation_method"] = _classify_text(
            results["validation_kind"], FORMAT_1_VALIDATION, "dev"
        )


def _add_format_2_options(node: dict[str, Any]) -> None:
    """Adds `FORMAT_2_OPTIONS` to the config `node` and to the components in it, in place."""
    node |= FORMAT_2_OPTIONS.get(str(node.get("type")), {})
    for child in node.values():
        if isinstance(child, dict):
            _add_format_2_options(child)


def migrate_config(config: dict[str, Any], results: RunResults) -> dict[str, Any]:
    """Returns `config` with the options that build the model which its run's format built.

    Format 1 also loses its training-only `teacher` and that loss, and gains `model.correction`.
    """
    if results["format"] <= 2:
        _add_format_2_options(config["model"])
    if results["format"] == 1:
        if config.pop("teacher", None):
            config["model"]["losses"] = {
                name: loss
                for name, loss in config["model"]["losses"].items()
                if loss and loss["type"] != "DistillationLoss"
            }
        if is_adapted(results):
            config["model"]["correction"] = True
    return config
