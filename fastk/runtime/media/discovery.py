"""Finding image and video files by name, without opening them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastk.errors import UserError

VIDEO_SUFFIXES = {
    *(".3g2", ".3gp", ".asf", ".avi", ".f4v", ".flv", ".m2ts", ".m4v", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".qt", ".ts", ".webm", ".wmv"),
}
IMAGE_SUFFIXES = {
    *(".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", ".ds_store"}


def is_clutter(name: str) -> bool:
    """Whether an operating system, or a network drive, created this file or directory."""
    return name.startswith("._") or name.lower() in SYSTEM_NAMES


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_media(path: Path) -> bool:
    return is_video(path) or path.suffix.lower() in IMAGE_SUFFIXES


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _iter_media(path: Path) -> Iterator[Path]:
    """Yields `path` if it is an image or a video, or else those under it. Follows no link."""
    # pathlib gives the name ".jpg" no suffix.
    if is_media(Path(f"_{path.name}")) and not path.is_dir():
        yield path
    for directory, subdirectories, names in path.walk():
        subdirectories[:] = sorted(name for name in subdirectories if not is_clutter(name))
        files = (directory / name for name in sorted(names) if not is_clutter(name))
        yield from filter(is_media, files)


def walk_names(
    root: Path, strict: bool = True, hidden: list[Path] | None = None
) -> Iterator[tuple[Path, str]]:
    """Like `walk_files`, but yields (directory, name), which is faster than building paths."""
    if not root.is_dir():
        raise UserError(f"{root} is not a directory.")

    def visit_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[tuple[Path, str]]:
        if (real_path := directory.resolve()) in ancestors:
            return
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if is_clutter(entry.name):
                continue
            if entry.name.startswith("."):
                if hidden is not None:
                    hidden.extend(_iter_media(directory / entry.name))
            elif _is_directory(entry) and (strict or os.access(entry, os.R_OK | os.X_OK)):
                yield from visit_directory(directory / entry.name, ancestors | {real_path})
            else:
                yield directory, entry.name

    return visit_directory(root, frozenset())


def walk_files(root: Path, strict: bool = True) -> Iterator[Path]:
    """Every file under `root` that is not hidden, in name order, through links but not loops.

    An unreadable directory is an error. Without `strict`, it is yielded like a file.
    """
    return (directory / name for directory, name in walk_names(root, strict))


def list_files(root: Path, strict: bool = True) -> tuple[list[Path], list[Path]]:
    """Returns the files that `walk_files` yields, and the hidden images and videos that it skips.

    A file is hidden if its name, or that of a directory between it and `root`, starts with a dot.
    """
    hidden: list[Path] = []
    return [directory / name for directory, name in walk_names(root, strict, hidden)], hidden


def describe_hidden_files(hidden: Sequence[Path]) -> list[str]:
    """Returns a note that counts the hidden files from `list_files`, or no note."""
    if not hidden:
        return []
    return [f"{len(hidden)} hidden images or videos, such as {hidden[0]}, were skipped."]
