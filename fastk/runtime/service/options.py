"""Reads `roi`, `face_policy` and `boxes` from a request."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from fastk.errors import UserError
from fastk.runtime.prediction.predictor import Predictor
from fastk.runtime.prediction.selection import FACE_POLICIES, FaceSelection

MAX_OPTION_LENGTH = 16_384  # characters
FOUR_NUMBERS = {"type": "array", "items": {"type": "number"}, "minItems": 4, "maxItems": 4}
OPTION_SCHEMAS: dict[str, dict[str, Any]] = {
    "roi": FOUR_NUMBERS | {"description": "Left, top, width and height, as fractions"},
    "face_policy": {"type": "string", "enum": FACE_POLICIES},
    "boxes": {
        "type": "array",
        "items": FOUR_NUMBERS,
        "description": "The faces to judge: left, top, width and height, in pixels",
    },
}


def _parse_option(name: str, value: Any) -> Any:
    """An array in a query or a form is JSON text, with or without its outer brackets."""
    if name != "face_policy" and isinstance(value, str) and 0 < len(value) <= MAX_OPTION_LENGTH:
        with suppress(ValueError, RecursionError):  # `create_selection` reports invalid text
            return json.loads(value if value.lstrip().startswith("[") else f"[{value}]")
    return value


def read_selection(
    request: Request, fields: Mapping[str, Any], predictor: Predictor
) -> FaceSelection:
    """Returns the predictor's selection, with the options in the query or the body's `fields`."""
    options = {}
    for name in OPTION_SCHEMAS:
        values = [*request.query_params.getlist(name), *([fields[name]] if name in fields else [])]
        if len(values) > 1:
            raise HTTPException(422, f"{name} is given {len(values)} times; expected once.")
        if values:
            options[name] = _parse_option(name, values[0])
    try:
        return predictor.create_selection(**options)
    except UserError as error:
        raise HTTPException(422, str(error)) from None
