"""Atomic writes, free file names, and checksums."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from uuid import uuid4

from fastk.errors import UserError


def generate_numbered_names(name: str) -> Iterator[str]:
    """Yields NAME, NAME-2, NAME-3 and so on, for finding a free name."""
    return (name if number == 1 else f"{name}-{number}" for number in count(1))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def hash_file(path: Path) -> str:
    """Returns a file's SHA-256 in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_checksums(directory: Path, files: Iterable[Path]) -> dict[str, str]:
    """The SHA-256 of each file, by its path relative to `directory`."""
    return {file.relative_to(directory).as_posix(): hash_file(file) for file in sorted(files)}


def verify_file(file: Path, directory: Path, checksums: Mapping[str, str]) -> Path:
    """Returns `file` if it exists and matches the checksum that `checksums` has for it, if any."""
    if not file.is_file():
        raise UserError(f"{file} is missing. Restore it from a copy of {directory}.")
    expected = checksums.get(file.relative_to(directory).as_posix())
    if expected and hash_file(file) != expected:
        raise UserError(
            f"{file} is damaged: its checksum differs from the one recorded when it was written. "
            f"Restore it from a copy of {directory}."
        )
    return file


@contextmanager
def create_directory_atomically(path: str | Path, option: str) -> Iterator[Path]:
    """Yields a temporary directory, whose files go to `path` if the block ends without an error.

    `path` must be absent or empty. `option` is the command option that the error tells the user to
    change.
    """
    path = Path(path).expanduser()

    def require_empty() -> None:
        if path.is_file() or any(entry.suffix != ".partial" for entry in path.glob("*")):
            raise UserError(f"{path} exists and is not empty. Choose another {option}.")

    require_empty()
    # An empty directory is filled, not replaced: it may be a mount, or the working directory.
    is_existing = path.is_dir()
    partial = (path if is_existing else path.parent) / f".{uuid4().hex}.partial"
    partial.mkdir(parents=True)
    try:
        yield partial
        require_empty()
        if is_existing:
            for entry in partial.iterdir():
                entry.rename(path / entry.name)
        else:
            partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
