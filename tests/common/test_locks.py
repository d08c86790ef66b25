"""Directory locks on a file system that has no flock."""

import errno
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from fastk.errors import UserError
from fastk.runs.directory import RunDirectory
from fastk.sweeps.job import Job
from support.training import get_tiny_overrides

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
VIT = "vit/ocim_leave_o"
CONFIG = {"work_dir": None, "resume": False}
HOLDER_SCRIPT = """
import errno, fcntl, os, socket, sys
def raise_unsupported(*_):
    raise OSError(errno.ENOSYS, "no flock")
fcntl.flock = raise_unsupported
socket.gethostname = lambda: sys.argv[1]
from pathlib import Path
from fastk.common import locks
locks.LEASE_SECONDS = 1.0
file_locks = [locks.Lock(Path(file)) for file in sys.argv[2:]]
assert all(lock.acquire() for lock in file_locks)
os._exit(0)
"""


def disable_flock(monkeypatch, code=errno.ENOSYS, lease_seconds=1.0):
    def raise_unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    monkeypatch.setattr("fastk.common.locks.LEASE_SECONDS", lease_seconds)


def lock_and_exit(host, *files):
    subprocess.run([sys.executable, "-c", HOLDER_SCRIPT, host, *files], check=True)


@pytest.mark.parametrize("host", ["another-node", socket.gethostname()], ids=["other", "same"])
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_run_lock_is_acquired_after_holder_exits(monkeypatch, host, code):
    lock_and_exit(host, "run/.lock")
    disable_flock(monkeypatch, code)
    (run := RunDirectory("run")).acquire_lock(CONFIG)
    run.release_lock()


def test_renewed_lease_excludes_other_holders(monkeypatch):
    disable_flock(monkeypatch, lease_seconds=3.0)
    (run := RunDirectory("run")).acquire_lock(CONFIG)
    with pytest.raises(UserError, match="Another process is training"):
        RunDirectory("run").acquire_lock(CONFIG)
    run.release_lock()
    (run := RunDirectory("run")).acquire_lock(CONFIG)
    run.release_lock()


def test_job_lock_is_acquired_after_remote_holder_exits(monkeypatch, captures):
    options = {k: v for k, v in get_tiny_overrides(VIT).items() if k != "captioner"} | {
        "protocol.target": "c"
    }
    job = Job(Path("run"), VIT, None, options, dict(type="folder", root=str(captures)))
    lock_and_exit("another-node", "run/.lock", "run/.job.lock")
    disable_flock(monkeypatch)
    monkeypatch.setenv("WORLD_SIZE", "1")  # which a job sets
    job.run()
    assert job.state == "finished"
