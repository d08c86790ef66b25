"""Reads the JSON files of runs and exports, and checks their format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastk.errors import UserError

FORMAT = 3


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} is damaged: it holds no JSON object.")
    return content


def require_format(content: dict[str, Any], source: Path) -> dict[str, Any]:
    require_keys(content, source, {"format": int})
    if not 1 <= content["format"] <= FORMAT:
        raise UserError(
            f"{source} has format {content['format']}, and this fastk reads formats 1 to {FORMAT}. "
            "Upgrade fastk."
        )
    return content


def require_keys(content: dict[str, Any], source: Path, types: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the content of the JSON file `source` if each key holds a value of its type."""
    for key, kind in types.items():
        if not isinstance(content.get(key, ...), kind):
            raise UserError(f"{source} is damaged: its '{key}' is missing or of the wrong type.")
    return content
