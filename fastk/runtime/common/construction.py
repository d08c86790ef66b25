"""Calls a class or function with the options of a config, and checks them first."""

import inspect
import json
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping, Sequence
from os import PathLike
from typing import Any, get_origin

from fastk.errors import UserError, suggest_name

TYPE_CHECKS: dict[object, tuple[str, Any]] = {
    bool: ("True or False", int),
    int: ("a whole number", int),
    float: ("a number", int | float),
    str: ("text", str | PathLike),
    Mapping: ("a dict", Mapping),
    Sequence: ("a list", list | tuple),
}


def _list_parameters(factory: Callable[..., Any]) -> Collection[inspect.Parameter]:
    try:
        return inspect.signature(factory, eval_str=True).parameters.values()
    except NameError:  # an annotation that only a type checker can resolve
        return inspect.signature(factory, annotation_format=Format.FORWARDREF).parameters.values()


def get_parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters that a config can name."""
    all_parameters = _list_parameters(factory)
    return {p.name: p for p in all_parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def get_defaults(factory: Callable[..., Any]) -> dict[str, Any]:
    return {n: p.default for n, p in get_parameters(factory).items() if p.default is not p.empty}


def normalize_json(value: Any) -> Any:
    """A value as it comes back from a run's JSON files."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))


def _check_type(owner: str, parameter: inspect.Parameter, value: object) -> None:
    """Checks a value against a simple annotation. Components check other types themselves."""
    annotation = get_origin(parameter.annotation) or parameter.annotation
    if annotation not in TYPE_CHECKS or value is parameter.default:
        return
    description, accepted_types = TYPE_CHECKS[annotation]
    if not isinstance(value, accepted_types):
        raise UserError(f"{owner} takes {description} as '{parameter.name}', not {value!r}.")


def construct_from_options(
    factory: Callable[..., Any], options: Mapping[str, Any], **context: Any
) -> Any:
    """Calls `factory` with a config's options, and the items of `context` that it names."""
    if not isinstance(options, Mapping):
        raise UserError(f"{factory.__name__} is configured by a dict, not by {options!r}.")
    parameters, all_parameters = get_parameters(factory), _list_parameters(factory)
    # nn.Module's own constructor claims to take anything, and takes nothing.
    accepts_any_option = parameters and any(
        parameter.kind == parameter.VAR_KEYWORD for parameter in all_parameters
    )
    if unknown := [name for name in options if name not in parameters and not accepts_any_option]:
        hint = suggest_name(unknown[0], parameters.keys() - context.keys())
        raise UserError(f"{factory.__name__} has no option '{unknown[0]}'. {hint}")
    # JSON stores a default tuple as a list, and a default class as text. Restore the original.
    options = {**options}
    for name, default in get_defaults(factory).items():
        if isinstance(options.get(name), list | str) and options[name] == normalize_json(default):
            options[name] = default
    for name in options.keys() & parameters.keys():
        _check_type(factory.__name__, parameters[name], options[name])
    arguments = {name: context[name] for name in parameters.keys() & context.keys()} | {**options}
    if missing := [n for n, p in parameters.items() if p.default is p.empty and n not in arguments]:
        raise UserError(f"{factory.__name__} needs the option '{missing[0]}'.")
    return factory(**arguments)
