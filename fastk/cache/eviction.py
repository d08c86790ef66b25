"""Measures the cache, and evicts whole directories of entries that are not in use."""

import math
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from uuid import uuid4

from fastk.errors import UserError

if sys.platform != "win32":
    import fcntl

SIZE_LIMIT_VARIABLE = "FASTK_CACHE_GB"
DEFAULT_LIMIT_GB = 20
EVICTION_ORDER = ("features", "crops")  # other kinds are small, or slow to recompute
LOCK_FILE = ".used"  # in each directory; its mtime is the time of the last use


def get_size_limit() -> float:
    """Returns the cache's size limit in bytes."""
    with suppress(ValueError):
        if (gigabytes := float(os.environ.get(SIZE_LIMIT_VARIABLE) or DEFAULT_LIMIT_GB)) > 0:
            return 1e9 * gigabytes
    raise UserError(
        f"{SIZE_LIMIT_VARIABLE} is a number of gigabytes above 0, or inf; "
        f"not '{os.environ[SIZE_LIMIT_VARIABLE]}'."
    )


def lock_directory(directory: Path, exclusive: bool = False) -> FileIO | None:
    """Locks `directory` until the returned file is closed.

    A shared lock blocks until it is acquired; an exclusive lock does not block. filelock's
    `ReadWriteLock` is unsuitable: it is a SQLite transaction, which a forked process cannot use.

    Returns:
        None if the lock is unavailable, `directory` is absent or read-only, or its file system
        does not support `flock`.
    """
    if sys.platform == "win32":
        return None
    path = directory / LOCK_FILE
    file = None
    with suppress(OSError):
        file = FileIO(path, "a+")
        with suppress(PermissionError):  # another member of the group owns the file
            path.chmod(directory.stat().st_mode & 0o660)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        # The files differ if the directory was evicted while `flock` was blocked.
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            os.utime(path)
            return file
    if file:
        file.close()
    return None


@dataclass(frozen=True)
class Usage:
    """The size and the time of last use of one directory of entries."""

    directory: Path
    bytes: int
    used_at: float

    @property
    def kind(self) -> str:
        return self.directory.parent.name

    def evict(self) -> bool:
        """Deletes the directory unless it is in use. Returns whether it was deleted."""
        if not (lock_file := lock_directory(self.directory, exclusive=True)):
            return False
        with lock_file:  # rename first, so that no reader sees a partly deleted directory
            renamed_directory = self.directory.rename(
                self.directory.with_name(f"evicted-{uuid4().hex}")
            )
        shutil.rmtree(renamed_directory, ignore_errors=True)
        return True


def _measure_usage(directory: Path) -> Usage:
    size = 0
    used_at = -math.inf
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):  # a temporary file may have been renamed
                info = os.stat(f"{parent}/{name}")  # noqa: PTH116 (a Path is slow to make)
                size += info.st_size
                used_at = max(used_at, info.st_mtime)
    return Usage(directory, size, used_at)


def list_usage(root: Path) -> list[Usage]:
    """Returns the usage of each directory of entries under the cache's `root`."""
    return [
        _measure_usage(directory) for directory in root.glob("*/*/") if not directory.is_symlink()
    ]


def evict_to_limit(root: Path) -> None:
    """Evicts unlocked directories, least recently used first, until `root` is within the limit."""
    usages = list_usage(root)
    excess_bytes = sum(usage.bytes for usage in usages) - get_size_limit()
    candidates = [usage for usage in usages if usage.kind in EVICTION_ORDER]
    candidates.sort(key=lambda usage: (EVICTION_ORDER.index(usage.kind), usage.used_at))
    for usage in candidates:
        if excess_bytes > 0 and usage.evict():
            excess_bytes -= usage.bytes
