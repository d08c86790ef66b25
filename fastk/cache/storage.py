"""The disk cache. A result is stored under the digest of all its inputs and settings.

An entry is one safetensors file with a checksum. It is written atomically, so an interrupted run
keeps what it finished and several runs can share a cache. A damaged entry counts as missing.
"""

import os
import stat
import time
import weakref
import zlib
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fastk.cache import eviction
from fastk.errors import UserError
from fastk.runtime.common.files import hash_file, write_atomically
from fastk.runtime.common.hashing import hash_values

FORMAT = 2
MIN_BYTES_TO_CACHE_DIGEST = 1 << 20  # hashing a smaller file is as fast as a cache lookup
MIN_FILE_AGE_SECONDS = 2  # the coarsest resolution of file timestamps, FAT's
RELATIVE_TOLERANCE = 1e-4  # CPU type and thread count change a ViT's output by about 1e-6
SIZE_CHECKS_PER_LIMIT = 20  # the expected number while the size limit's worth of bytes is written

Entry = dict[str, np.ndarray]


def get_cache_root() -> Path:
    """Returns the directory of the current cache format, under FASTK_CACHE if that is set."""
    root = Path(os.environ.get("FASTK_CACHE") or user_cache_path("fastk"))
    return root.expanduser().absolute() / f"v{FORMAT}"


def to_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def _compute_checksum(key: str, arrays: Entry) -> np.ndarray:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{key}{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return np.array([checksum], np.uint32)


def _create_directory(directory: Path, root: Path) -> int:
    """Creates `directory` under `root`, and returns its mode.

    Entries contain faces, so only the owner has access. If a group shares `root`, it gets the
    permissions that it has on `root`.
    """
    root.mkdir(0o700, parents=True, exist_ok=True)
    root_mode = root.stat().st_mode
    is_group_writable = root_mode & stat.S_IWGRP and not root_mode & stat.S_IWOTH
    mode = 0o700
    if root_mode & stat.S_ISGID or is_group_writable:
        mode |= root_mode & (stat.S_ISGID | stat.S_IRWXG)
    path = root
    for name in directory.relative_to(root).parts:
        path /= name
        try:
            path.mkdir(mode)
        except FileExistsError:
            continue
        path.chmod(mode)  # the umask may have removed the group's write permission
    return mode


class Cache:
    """The entries of one kind that were computed with one set of settings.

    After its first read or write, it holds a shared lock that prevents eviction until this object
    is garbage-collected.

    Args:
        kind: The name of the parent directory, such as "crops" or "features".
        settings: Every value that affects all the entries. Their digest names the directory.
    """

    def __init__(self, kind: str, *settings: object) -> None:
        self.root = get_cache_root()
        self.directory = self.root / kind / hash_values(*settings)[:24]
        self._is_locked = False

    def _acquire_lock(self) -> None:
        if not self._is_locked and self.directory.is_dir():
            if lock_file := eviction.lock_directory(self.directory):
                weakref.finalize(self, lock_file.close)
            self._is_locked = self.directory.is_dir()

    @classmethod
    def from_behavior(cls, kind: str, output: np.ndarray, *settings: object) -> Cache:
        """Returns a cache keyed also by `output`, a component's result for a fixed input.

        Outputs that are equal within rounding share a cache. Settings alone are not enough,
        because code also depends on files, variables and other libraries.
        """
        output_cache = cls(kind, *settings)
        output = np.asarray(output, np.float32)
        for file in sorted(output_cache.directory.glob("*/*.safetensors")):
            stored_output = (output_cache.get(file.stem) or {}).get("output")
            if stored_output is not None and stored_output.shape == output.shape:
                tolerance = RELATIVE_TOLERANCE * np.abs(output).sum() / max(output.size, 1)
                if np.allclose(stored_output, output, RELATIVE_TOLERANCE, tolerance):
                    return cls(kind, output_cache.directory.name, file.stem)
        key = hash_values(output)
        output_cache.put(key, output=output)
        return cls(kind, output_cache.directory.name, key)

    def _get_entry_path(self, key: str) -> Path:
        return self.directory / f"{key[:2]}/{key}.safetensors"

    def create_directory(self, directory: Path) -> int:
        """Creates this cache's directory and `directory`, which is in it. Returns their mode."""
        while not self._is_locked:  # it may be evicted between these two lines
            _create_directory(self.directory, self.root.parent)
            self._acquire_lock()
        return _create_directory(directory, self.root.parent)

    def write(self, file: Path, content: bytes) -> None:
        """Atomically writes `content` to `file`, which is in this cache's directory."""
        try:
            mode = self.create_directory(file.parent)
            with write_atomically(file) as temporary_file:
                temporary_file.touch(0o600)
                temporary_file.write_bytes(content)
                temporary_file.chmod(mode & 0o660)
        except OSError as error:
            raise UserError(
                f"The cache in {self.root.parent} cannot be written: {error.strerror}. Free "
                "disk space, or set FASTK_CACHE to another directory. Finished entries are kept."
            ) from None
        # Measuring the cache is slow, so it is sampled in proportion to the bytes written.
        probability = SIZE_CHECKS_PER_LIMIT * len(content) / eviction.get_size_limit()
        if zlib.crc32(file.name.encode()) / 2**32 < probability:
            eviction.evict_to_limit(self.root)

    def get(self, key: str) -> Entry | None:
        """Returns the entry's arrays, or None if it is missing or damaged."""
        self._acquire_lock()
        try:
            arrays = load(self._get_entry_path(key).read_bytes())
            return arrays if arrays.pop("crc32") == _compute_checksum(key, arrays) else None
        except OSError, KeyError, ValueError, SafetensorError:
            return None

    def require_entry(self, key: str) -> Entry:
        """Returns the arrays of an entry that existed earlier in this run."""
        if (entry := self.get(key)) is None:
            raise UserError(f"{self.directory} changed during the run. Run again, with --resume.")
        return entry

    def require(self, key: str, name: str) -> np.ndarray:
        """Returns one array of `require_entry(key)`."""
        return self.require_entry(key)[name]

    def put(self, key: str, /, **arrays: np.ndarray) -> None:
        """Stores `arrays` by name as the entry `key`, a hexadecimal digest."""
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        self.write(
            self._get_entry_path(key), save(arrays | {"crc32": _compute_checksum(key, arrays)})
        )

    def get_text(self, key: str) -> str | None:
        """Returns the text that `put_text` stored as `key`, or None if it is missing or damaged."""
        entry = self.get(key)
        return None if entry is None else entry["text"].tobytes().decode()

    def put_text(self, key: str, text: str) -> None:
        self.put(key, text=to_bytes(text))


def hash_file_cached(path: Path) -> str:
    """Returns the SHA-256 of `path`. A large file is rehashed only if its metadata changed."""
    info = path.stat()
    # ctime also moves when a tool rewrites the file and restores its mtime.
    key = hash_values(
        path.absolute(), info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino
    )
    # A more recent file could be modified again without a change of its timestamps.
    is_cacheable = (
        info.st_size >= MIN_BYTES_TO_CACHE_DIGEST
        and time.time() - info.st_ctime > MIN_FILE_AGE_SECONDS
    )
    if is_cacheable and (cached_digest := Cache("digests").get_text(key)):
        return cached_digest
    result = hash_file(path)
    if is_cacheable:
        Cache("digests").put_text(key, result)
    return result
