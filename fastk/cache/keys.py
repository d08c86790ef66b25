"""Identifies a component in cache keys, by its code, library versions and settings."""

import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from fastk.cache.storage import hash_file_cached
from fastk.runtime.common.files import hash_file
from fastk.runtime.common.hashing import hash_values

LIBRARY_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def _get_top_package(module: ModuleType) -> ModuleType:
    return sys.modules.get(module.__name__.partition(".")[0], module)


def is_plugin(module: ModuleType) -> bool:
    """Returns whether `module` is user code, which may change without a change of version."""
    package = _get_top_package(module)
    package_file = Path(str(vars(package).get("__file__")))
    is_installed = LIBRARY_DIRECTORY_NAMES.intersection(package_file.parts)
    is_built_in = package.__name__ == "fastk" or package.__name__ in sys.stdlib_module_names
    return not (is_built_in or (is_installed and hasattr(package, "__version__")))


def _serialize_bytecode(code: CodeType) -> list[Any]:
    serializable = (
        constant
        for constant in code.co_consts
        if isinstance(constant, CodeType | int | float | str | tuple)
    )
    constants = [
        _serialize_bytecode(constant) if isinstance(constant, CodeType) else repr(constant)
        for constant in serializable
    ]
    return [code.co_code.hex(), code.co_names, constants]


def _get_defining_module(value: Any) -> ModuleType | None:
    if isinstance(value, ModuleType):
        return value
    is_code = isinstance(value, type) or inspect.isfunction(value)
    return sys.modules.get(value.__module__) if is_code else None


def _iterate_source_digests(module: ModuleType, visited: set[str]) -> Iterator[str]:
    """Yields digests of `module` and the plugins that it imports, and its libraries' versions."""
    if module.__name__ in visited or _get_top_package(module).__name__ in sys.stdlib_module_names:
        return
    visited.add(module.__name__)
    if os.path.isfile(file := vars(module).get("__file__") or ""):
        yield hash_file(Path(file))
    imported_modules = filter(None, map(_get_defining_module, list(vars(module).values())))
    for dependency in {module, *imported_modules}:
        if is_plugin(dependency):
            yield from _iterate_source_digests(dependency, visited)
        else:
            package = _get_top_package(dependency)
            if package.__name__ != "fastk" and package.__name__ not in sys.stdlib_module_names:
                yield f"{package.__name__} {package.__version__}"


def hash_code(*definitions: Any) -> str:
    """Returns a digest of the source of `definitions`: classes, with their bases, and functions."""
    digests: set[str] = set()
    visited: set[str] = set()
    with_bases = {base for item in definitions for base in getattr(item, "__mro__", [item])}
    for definition in with_bases:
        if module := _get_defining_module(definition):
            digests |= {definition.__qualname__, *_iterate_source_digests(module, visited)}
            if is_plugin(module):  # a notebook has no file, and a file may be newer than its code
                members = (
                    vars(definition).values() if isinstance(definition, type) else [definition]
                )
                digests |= {
                    hash_values(_serialize_bytecode(member.__code__))
                    for member in members
                    if inspect.isfunction(member)
                }
    return hash_values(sorted(digests))


def serialize_settings(value: Any) -> Any:
    """Converts a value to plain data. Files and functions are replaced by their digests."""
    if isinstance(value, str | Path):
        return hash_file_cached(Path(value)) if os.path.isfile(value) else str(value)
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): serialize_settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(serialize_settings, value)]
    if hasattr(value, "detach"):  # a tensor
        value = value.detach().cpu().float().numpy()
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return hash_values(np.asarray(value))
    if (module := _get_defining_module(value)) and is_plugin(module):
        return hash_code(value)
    return getattr(value, "__qualname__", type(value).__qualname__)
