"""Parses and applies `--cfg-options`. MMEngine's version drops spaces and accepts any key."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, Union, get_args, get_origin

from fastk.errors import UserError, suggest_name
from fastk.runtime.common.construction import get_defaults, get_parameters
from fastk.runtime.faces.detector_types import DETECTOR_TYPES

LIST_ITEM = re.compile(r"(?:\[[^][]*]|[^,])+")  # an inner list keeps its commas
KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None}
CROP_OPTIONS = ("scale", "square", "antialias", "remove_overlays")  # a protocol may omit them


class _DictCallTransformer(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if getattr(node.func, "id", None) != "dict" or node.args:
            return node
        names: list[ast.expr | None] = [ast.Constant(keyword.arg) for keyword in node.keywords]
        return ast.Dict(names, [keyword.value for keyword in node.keywords])


def parse_value(text: str) -> Any:
    """Parses a literal, `dict(...)`, or a list of bare words such as `[a,b]`. The rest is text."""
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(_DictCallTransformer().visit(ast.parse(text.strip(), mode="eval")))
        if isinstance(value, int | float) and "_" in text:  # a name such as 2024_01
            return text
        return list(value) if isinstance(value, tuple) else value
    bracketed = text[:1] + text[-1:] in ("[]", "()")
    if bracketed or ("," in text and " " not in text):
        items = LIST_ITEM.findall(text[1:-1]) if bracketed else text.split(",")
        return [parse_value(item.strip()) for item in items if item.strip()]
    return KEYWORD_VALUES.get(text.lower(), text)


def parse_overrides(options: Sequence[str]) -> dict[str, Any]:
    """Converts KEY=VALUE strings into a dict."""
    if malformed := [option for option in options if "=" not in option]:
        raise UserError(f"--cfg-options takes KEY=VALUE, not '{malformed[0]}'.")
    return {key: parse_value(text) for key, _, text in (o.partition("=") for o in options)}


def _coerce_value(previous_value: Any, value: Any, key: str) -> Any:
    """Returns `value` as the type of `previous_value`, or raises if it cannot be converted."""
    if isinstance(previous_value, list | tuple) and not isinstance(value, list | None):
        return [value]
    if isinstance(previous_value, dict) and isinstance(value, str | list):
        raise UserError(f"Cannot set {key} to {value!r}: it takes a dict, or None.")
    if (
        isinstance(previous_value, int | float)
        and isinstance(value, dict)
        and key.endswith("batch_size")
    ):
        return value
    if (
        isinstance(previous_value, int | float)
        and not isinstance(value, int | float | None)
        and value != "all"
    ):
        expected_type = "True or False" if isinstance(previous_value, bool) else "a number"
        raise UserError(f"Cannot set {key} to {value!r}: it takes {expected_type}.")
    return (
        str(value) if isinstance(previous_value, str) and isinstance(value, int | float) else value
    )


class ConfigEditor:
    """Sets dotted keys of an export's config. A subclass knows a training config's components."""

    def find_component(
        self, type_name: object, keys: Sequence[str]
    ) -> tuple[Callable[..., Any] | None, Sequence[str]]:
        """Returns the class named `type_name` at `keys`, and the arguments fastk supplies."""
        is_detector = [*keys] == ["protocol", "crop", "detector"]
        return DETECTOR_TYPES.get(str(type_name)) if is_detector else None, ()

    def find_class(self, type_name: object, keys: Sequence[str]) -> Callable[..., Any] | None:
        """Like `find_component`, but may also return a class that is in no registry."""
        return self.find_component(type_name, keys)[0]

    def accepts_new_keys(self, keys: Sequence[str]) -> bool:
        """Whether the dict at `keys` is validated later, and so accepts any key."""
        return False

    def _resolve_slot(
        self, node: Any, keys: Sequence[str], name: str, dotted_key: str, may_add: bool
    ) -> Any:
        """Returns the index or key under which `node` holds, or could hold, `name`."""
        if isinstance(node, list):
            if name.isdecimal() and int(name) < len(node):
                return int(name)
            raise UserError(
                f"Cannot set {dotted_key}: '{name}' is no index of a list of {len(node)}."
            )
        if not isinstance(node, dict):
            raise UserError(
                f"Cannot set {dotted_key}: '{name}' is inside {node!r}. Set that value whole."
            )
        factory, given_names = self.find_component(node.get("type"), keys)
        known_names = node.keys() | (get_parameters(factory) if factory else ())
        if [*keys] == ["protocol", "crop"]:
            known_names |= {*CROP_OPTIONS}
        # An optimizer, a scheduler or a hook checks its own options when it is built.
        is_unchecked = ("type" in node and not factory) or self.accepts_new_keys(keys)
        is_first_type = name == "type" and not node
        if name not in known_names and not (may_add or is_unchecked or is_first_type):
            hint = suggest_name(name, known_names)
            raise UserError(f"Cannot set {dotted_key}: there is no '{name}'. {hint}")
        if factory and name not in node and name in get_defaults(factory).keys() - given_names:
            node[name] = get_defaults(factory)[name]
        return name

    def _is_annotated_type(self, node: Any, keys: Sequence[str], name: str, value: Any) -> bool:
        """Whether a component's union annotation, such as `bool | str`, has the value's type."""
        factory = self.find_component(node.get("type"), keys)[0] if isinstance(node, dict) else None
        parameter = get_parameters(factory).get(name) if factory else None
        annotation = parameter and parameter.annotation
        return get_origin(annotation) is Union and type(value) in get_args(annotation)

    def _set_key(self, config: dict[str, Any], dotted_key: str, value: Any) -> None:
        *parents, name = dotted_key.split(".")
        node = config
        for depth, parent in enumerate(parents):
            slot = self._resolve_slot(node, parents[:depth], parent, dotted_key, may_add=False)
            if isinstance(node, dict):
                if not node.get(slot) and self.accepts_new_keys(parents[: depth + 1]):
                    node[slot] = {}
                if node.get(slot) is None:
                    raise UserError(
                        f"Cannot set {dotted_key}: '{parent}' is not set. Give it a whole dict."
                    )
            node = node[slot]
        is_new_entry = isinstance(value, dict) and ("type" in value or "trainable" in value)
        slot = self._resolve_slot(node, parents, name, dotted_key, bool(parents) and is_new_entry)
        if not self._is_annotated_type(node, parents, name, value):
            previous_value = node.get(slot) if isinstance(node, dict) else node[slot]
            value = _coerce_value(previous_value, value, dotted_key)
        node[slot] = value
        if name == "type" and (factory := self.find_class(value, parents)):
            for stale_name in node.keys() - get_parameters(factory).keys() - {"type"}:
                del node[stale_name]

    def apply_overrides(self, config: dict[str, Any], overrides: Mapping[str, Any]) -> None:
        """Sets dotted keys in place.

        Each key must exist, be an option of the enclosing `type`, or add a component or a stage.
        """
        # Outer keys and types go first, since they decide which other keys there are.
        for key in sorted(overrides, key=lambda key: (key.count("."), not key.endswith(".type"))):
            self._set_key(config, key, deepcopy(overrides[key]))  # later keys may modify it
        drop_removed_datasets(config)


def drop_removed_datasets(config: dict[str, Any]) -> None:
    """Deletes each entry of `protocol.datasets` that is None."""
    protocol = config.get("protocol")
    if isinstance(protocol, dict) and isinstance(datasets := protocol.get("datasets"), dict):
        protocol["datasets"] = {name: d for name, d in datasets.items() if d is not None}
