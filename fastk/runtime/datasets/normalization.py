"""Compares names as Windows and macOS do, ignoring case and the Unicode form of accents."""

import os
import unicodedata
from functools import cache, cached_property
from pathlib import Path

from more_itertools import map_reduce


def normalize_unicode(name: str) -> str:
    """Normalises to NFC, since macOS stores an accent separately from its letter."""
    return unicodedata.normalize("NFC", name)


def fold_name(name: str) -> str:
    """Normalises accents and case, for comparing names."""
    return normalize_unicode(name).casefold()


class NameCanonicalizer(dict[str, str]):
    """Maps each name to the first spelling seen, so that "Door" and "door" are one camera."""

    def __call__(self, name: str) -> str:
        return self.setdefault(fold_name(name), normalize_unicode(name))


class _DirectoryListing:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.names = set(os.listdir(path))  # noqa: PTH208 (faster than creating Paths)
        except OSError, ValueError:
            self.names = set()

    @cached_property
    def _names_by_folded_name(self) -> dict[str, list[str]]:
        return map_reduce(self.names, fold_name)

    def resolve_child(self, name: str) -> Path:
        if name not in self.names and self.names:
            name, *other_matches = self._names_by_folded_name.get(fold_name(name), [name])
            if other_matches:
                raise ValueError(
                    f"could mean '{name}' or '{other_matches[0]}'; spell it as on the disk"
                )
        return self.path / name


class PathResolver:
    """Resolves a path relative to `base` to its spelling on disk.

    It accepts either slash and any case, so a manifest written on Windows works on Linux.
    """

    def __init__(self, base: Path) -> None:
        @cache
        def list_directory(path: Path) -> _DirectoryListing:
            if path != path.parent:
                path = list_directory(path.parent).resolve_child(path.name)
            return _DirectoryListing(path)

        @cache
        def list_relative_directory(relative_path: str) -> _DirectoryListing:
            return list_directory(Path(os.path.normpath(base / relative_path)))

        self._list_directory = list_relative_directory

    def __call__(self, path_text: str) -> Path:
        if not path_text:
            raise ValueError("is empty")
        path_text = path_text.replace("\\", "/")
        if path_text[1:3] == ":/" and os.name != "nt":
            raise ValueError("names a Windows drive; write paths relative to this file")
        directory, separator, name = path_text.rpartition("/")
        return self._list_directory(directory + separator).resolve_child(name)
