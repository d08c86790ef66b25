"""Digests of Python source that ignore comments, docstrings, formatting and file paths."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path

_imported_sources: dict[str, tuple[ModuleSpec, bytes]] = {}  # by module name


@dataclass(frozen=True)
class ParsedSource:
    """The digest of a module's syntax tree, and every name that the module may import."""

    digest: str
    imports: frozenset[str]


def _iter_imported_names(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Import(names=aliases):
            yield from (alias.name for alias in aliases)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            prefix = "." * level + (f"{module}." if module else "")
            yield from (prefix + alias.name for alias in aliases)  # each may be a submodule
        case ast.Call(
            func=ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(str(name)), *_],
        ):
            yield name


def _is_string_statement(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Constant(str())):
            return True
    return False


@cache
def parse_source(source: bytes) -> ParsedSource:
    """Parses a module. A module with a syntax error is digested as bytes."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return ParsedSource(hashlib.sha256(source).hexdigest(), frozenset())
    imports: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Call):
            imports.update(_iter_imported_names(node))
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [child for child in node.body if not _is_string_statement(child)]
    return ParsedSource(hashlib.sha256(ast.dump(tree).encode()).hexdigest(), frozenset(imports))


def _find_spec(name: str, search_path: list[str] | None) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, but imports no parent package."""
    if spec := getattr(sys.modules.get(name), "__spec__", None):
        return spec
    with suppress(KeyError):  # raised for a namespace package whose parent is not imported
        specs = (finder.find_spec(name, search_path) for finder in sys.meta_path)
        return next(filter(None, specs), None)
    return None


def _iter_specs(name: str) -> Iterator[ModuleSpec]:
    """Yields the specs of "a", "a.b" and "a.b.c" for "a.b.c", up to the first non-module."""
    search_path = None
    parts = name.split(".")
    for length in range(1, len(parts) + 1):
        if not (spec := _find_spec(".".join(parts[:length]), search_path)):
            return
        yield spec
        if not (search_path := [*(spec.submodule_search_locations or ())]):
            return


def _is_installed(origin: str) -> bool:
    return "site-packages" in origin or "dist-packages" in origin


def snapshot_imported_modules() -> None:
    """Stores the source of newly imported local modules, which a later edit does not affect."""
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in sys.stdlib_module_names:
            continue
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if not (spec and spec.has_location) or _is_installed(spec.origin):
            continue
        if _imported_sources.get(name, (None,))[0] is not spec:
            with suppress(OSError):
                _imported_sources[name] = spec, Path(spec.origin).read_bytes()


def _read_source(spec: ModuleSpec, from_disk: bool) -> bytes:
    imported_spec, source = _imported_sources.get(spec.name, (None, b""))
    is_current = imported_spec is spec and not from_disk
    return source if is_current else Path(str(spec.origin)).read_bytes()


_get_distribution_names = cache(metadata.packages_distributions)


@cache
def _get_release_version(package: str, origin: str) -> str | None:
    """Returns the version of a package from an index; None for local or editable source."""
    if not _is_installed(origin):
        return None
    distributions = [*map(metadata.distribution, _get_distribution_names().get(package, ()))]
    if not distributions or any(dist.read_text("direct_url.json") for dist in distributions):
        return None
    return " ".join(sorted({distribution.version for distribution in distributions}))


def digest_modules(
    names: Iterable[str], excluded_packages: Iterable[str] = (), from_disk: bool = False
) -> dict[str, str]:
    """Returns the digest of each module in `names` and of its transitive imports.

    A package installed from an index is represented by its version. The standard library and
    `excluded_packages` are omitted. Nothing is imported. A module that is already imported is
    digested as it was then, unless `from_disk` is set.
    """
    snapshot_imported_modules()
    excluded = {"", "__main__", *sys.stdlib_module_names, *excluded_packages}
    pending = list(names)
    digests: dict[str, str] = {}
    while pending:
        name = pending.pop()
        if name.partition(".")[0] in excluded:
            continue
        for spec in _iter_specs(name):
            if not (spec.origin and Path(spec.origin).is_file()):
                continue
            package = spec.name.partition(".")[0]
            if version := _get_release_version(package, spec.origin):
                digests[package] = version
                break
            if spec.name not in digests:
                parsed = parse_source(_read_source(spec, from_disk))
                digests[spec.name] = parsed.digest
                for imported in parsed.imports:
                    with suppress(ImportError):  # a relative import outside a package
                        pending.append(resolve_name(imported, spec.parent))
    return dict(sorted(digests.items()))
