"""Divides a cache's missing entries among the processes that need them, such as a sweep's jobs.

A process claims an entry by locking one byte of a file, at an offset that is derived from the key.
The operating system releases the locks of a terminated process.
"""

import os
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from fastk.cache.storage import Cache

if sys.platform != "win32":
    import fcntl

CLAIM_FILE = ".claims"


@contextmanager
def _open_claims(cache: Cache) -> Iterator[Callable[[str, bool], bool]]:
    """Yields `claim(key, blocking)`, which is False only if another process holds `key`."""
    file = cache.directory / CLAIM_FILE
    descriptor = None

    def claim_key(key: str, blocking: bool) -> bool:
        if descriptor is None or sys.platform == "win32":
            return True
        flags = fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB
        try:
            fcntl.lockf(descriptor, flags, 1, zlib.crc32(key.encode()))
        except OSError as error:  # any other error means that the file system has no locks
            return not isinstance(error, BlockingIOError | PermissionError)
        return True

    with suppress(OSError):  # writing an entry reports a cache that is not writable
        mode = cache.create_directory(cache.directory) & 0o660
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, mode)
        file.chmod(mode)
    try:
        yield claim_key
    finally:
        if descriptor is not None:
            os.close(descriptor)  # releases every claim


def fill_missing_entries(
    cache: Cache,
    keys: Iterable[str],
    batch_size: int,
    fill_batch: Callable[[list[str]], None],
    report_progress: Callable[[int], object],
) -> None:
    """Returns once `cache` has each of `keys`, whichever process computed it.

    Args:
        cache: The cache to fill.
        keys: The keys that were missing. A single process computes them in this order.
        batch_size: The maximum number of keys in one call of `fill_batch`.
        fill_batch: Computes and stores the entries of a list of keys.
        report_progress: Receives the number of keys that have been completed since its last call.
    """
    pending_keys = deque(keys)
    contested_keys = deque[str]()
    while pending_keys or contested_keys:
        with _open_claims(cache) as claim_key:
            if not pending_keys:  # only this call blocks, and it holds no claim, so cannot deadlock
                claim_key(contested_keys[0], True)
                pending_keys, contested_keys = contested_keys, pending_keys
            batch: list[str] = []
            while pending_keys and len(batch) < batch_size:
                key = pending_keys.popleft()
                if not claim_key(key, False):
                    contested_keys.append(key)
                elif cache.get(key) is None:
                    batch.append(key)
                else:
                    report_progress(1)
            if batch:
                fill_batch(batch)
                report_progress(len(batch))
