"""The process's resource limits, and the settings of a command or a sweep's job that suit them."""

import ctypes
import gc
import math
import os
import platform
from contextlib import suppress
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
MMAP_THRESHOLD_BYTES, TRIM_THRESHOLD_BYTES = 2**28, 2**30  # bytes
OPENMP_SPIN_COUNT = (
    500  # in place of 300,000; with 0, a small network on an idle machine loses a tenth
)
CGROUP, PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller: the limit's file, the usage's file, and the prefix of the keys in memory.stat.
MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),  # cgroup v2
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
}


def _configure_allocator() -> None:
    """glibc returns each large tensor's pages to the system, and getting new ones is slow."""
    is_set = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set:
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES):  # which an old glibc refuses
            mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)


def get_cpu_quota() -> int | None:
    """A container's share in cores, if it is less than the cores that it sees. Torch ignores it."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUP / n).read_text() for n in names).split())
            if 0 < quota < period * len(os.sched_getaffinity(0)):
                return math.ceil(quota / period)
    return None


def _list_cgroup_directories(controller: str) -> list[Path]:
    """Returns this process's cgroup and its ancestors, whose limits all apply.

    In a container the cgroup itself can be mounted as the root, so some may not exist.
    """
    cgroup = Path()
    with suppress(OSError):
        for line in PROCESS_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                cgroup = Path(path.lstrip("/"))
    return [CGROUP / controller / path for path in (cgroup, *cgroup.parents)]


def get_cgroup_free_memory() -> float:
    """Returns the bytes left under the tightest cgroup memory limit; infinity if there is none."""
    free_bytes = math.inf
    for controller, (limit_file, usage_file, prefix) in MEMORY_FILES.items():
        for directory in _list_cgroup_directories(controller):
            with suppress(OSError, ValueError):  # no such cgroup, or the limit is "max"
                limit, usage = int((directory / limit_file).read_text()), 0
                with suppress(OSError):
                    usage = int((directory / usage_file).read_text())
                    lines = (directory / "memory.stat").read_text().splitlines()
                    stats = dict(line.split() for line in lines)
                    # The kernel reclaims the page cache before it kills a process.
                    for key in ("active_file", "inactive_file"):
                        usage -= int(stats.get(prefix + key, 0))
                free_bytes = min(free_bytes, max(limit - usage, 0))
    return free_bytes


def tune_process() -> None:
    """Call it before torch is imported. Variables that the user has set are not overridden."""
    _configure_allocator()
    gc.set_threshold(20_000)  # or importing torch spends half a second in garbage collection
    # OpenMP's idle threads spin for milliseconds, on the cores that another job needs.
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        os.environ["GOMP_SPINCOUNT"] = str(OPENMP_SPIN_COUNT)
    has_thread_count = os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}
    if not has_thread_count and (cores := get_cpu_quota()):
        os.environ["OMP_NUM_THREADS"] = str(cores)
