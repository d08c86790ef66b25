"""Reuses parsed shipped configs: MMEngine copies each file of a chain to a temporary directory."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

ParsedFile = tuple[dict[str, Any], str, dict[str, str]]  # content, text, environment variables
# Without these, a config depends only on the source of its files.
DYNAMIC_MARKERS = (b"import", b"open(", b"{{$", b"{{ $")


class ParsedFileCache:
    """Stores each parsed file with the sources of its inheritance chain. It is not thread-safe."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[dict[Path, bytes], ParsedFile]] = {}
        self._active_sources: list[dict[Path, bytes]] = []  # of each file that is being parsed

    def _record_sources(self, sources: dict[Path, bytes]) -> None:
        for parent_sources in self._active_sources:
            parent_sources |= sources

    def parse_file(
        self, file: str, parse: Callable[[], ParsedFile], is_reusable: Callable[[ParsedFile], bool]
    ) -> ParsedFile:
        """Returns `parse()`, or a copy of an earlier result whose sources are unchanged.

        `parse` must call this method for each base. Only a result that `is_reusable` accepts is
        stored or reused.
        """
        sources, parsed = self._entries.get(file, ({}, None))
        is_current = all(path.is_file() and path.read_bytes() == sources[path] for path in sources)
        if parsed and is_current and is_reusable(parsed):
            self._record_sources(sources)
            return deepcopy(parsed)
        path = Path(file)
        sources = {path: path.read_bytes()} if path.is_file() else {}
        self._active_sources.append(sources)
        try:
            parsed = parse()
        finally:
            self._active_sources.pop()
        self._record_sources(sources)
        is_dynamic = any(marker in text for text in sources.values() for marker in DYNAMIC_MARKERS)
        if is_reusable(parsed) and not is_dynamic:
            self._entries[file] = sources, deepcopy(parsed)
        return parsed
