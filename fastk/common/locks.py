"""An exclusive lock between processes, for a directory."""

import errno
import sys
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

FLOCK_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}
LEASE_SECONDS = 20.0


class Lock:
    """An exclusive lock on `file`, held until `release` or until this process ends.

    Some clusters' file systems have no `flock`. There the holder keeps renewing a lease file, and
    another process takes it over once it has seen no renewal for `LEASE_SECONDS`.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        # filelock's own fallback is a marker file, which no other host ever removes.
        self._lock: BaseFileLock = FileLock(file, fallback_to_soft=False)

    def _try_acquire(self, timeout: float) -> bool:
        try:
            self._lock.acquire(timeout=timeout)
        except Timeout:
            return False
        return True

    def acquire(self, wait: bool = False) -> bool:
        """Returns whether the lock was acquired. With `wait`, blocks until it is."""
        try:
            is_acquired = self._try_acquire(0)
            timeout = 0.0
        except OSError as error:
            if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
                raise
            self._lock = SoftFileLease(f"{self._file}.lease", lease_duration=LEASE_SECONDS)
            is_acquired = self._try_acquire(0)
            timeout = 1.5 * LEASE_SECONDS  # long enough for a terminated holder's lease to expire
        if is_acquired or not (wait or timeout):
            return is_acquired
        print(f"Waiting for the process that locked {self._file.parent}.", file=sys.stderr)
        return self._try_acquire(-1 if wait else timeout)

    def release(self) -> None:
        self._lock.release()
