"""Finds the other processes of a launch by torchrun or Slurm's srun, if there are any.

Shells and later jobs inherit a launcher's variables, so the variables may be stale.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from fastk.errors import UserError

DEFAULT_JOIN_TIMEOUT_SECONDS = 120
NOTICE_DELAY_SECONDS = 3


@dataclass(frozen=True)
class Launch:
    rank: int
    world_size: int
    local_rank: int
    host: str
    port: int
    is_server: bool  # whether this process hosts the store at host:port
    is_certain: bool  # False if the variables may be inherited from another launch


@cache
def _print_once(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def wait_until(condition: Callable[[], bool], timeout_seconds: float, notice: str) -> bool:
    """Polls `condition`, since torch's blocking waits ignore signals. Returns False on timeout."""
    start_time = time.monotonic()
    while not condition():
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > timeout_seconds:
            return False
        if elapsed_seconds > min(NOTICE_DELAY_SECONDS, timeout_seconds / 2):
            _print_once(notice)
        time.sleep(min(elapsed_seconds / 10, 0.1))
    return True


def _get_integer_variable(name: str, default: int = 0) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default


def get_join_timeout() -> int:
    """Returns the seconds to wait for all ranks to connect."""
    return _get_integer_variable("FASTK_JOIN_SECONDS", DEFAULT_JOIN_TIMEOUT_SECONDS)


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=5):
        return True
    return False


def _parse_torch_variables() -> Launch | None:
    rank = _get_integer_variable("RANK", -1)
    world_size = _get_integer_variable("WORLD_SIZE")
    host = os.environ.get("MASTER_ADDR")
    port = _get_integer_variable("MASTER_PORT")
    if not (0 <= rank < world_size and host and port):
        return None
    # torchrun opens the store before it starts a worker, so a closed port means stale variables.
    uses_agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if uses_agent_store and not _is_listening(host, port):
        return None
    is_server = rank == 0 and not uses_agent_store
    local_rank = _get_integer_variable("LOCAL_RANK")
    return Launch(rank, world_size, local_rank, host, port, is_server, is_certain=not is_server)


def _is_in_process_group(pid: int) -> bool:
    """Returns whether `pid` shares our process group: true in a script, false in a shell."""
    with suppress(OSError):
        return pid > 0 and os.getpgid(pid) == os.getpgrp()
    return False


def _parse_slurm_variables(master: Mapping[str, str]) -> Launch | None:
    """Returns srun's launch. MASTER_ADDR and MASTER_PORT in `master` override its address."""
    rank = _get_integer_variable("SLURM_PROCID")
    world_size = _get_integer_variable("SLURM_STEP_NUM_TASKS")
    task_pid = _get_integer_variable("SLURM_TASK_PID")
    # `srun --pty` gives a terminal to task 0 alone, and the other tasks' shells exit at once. An
    # srun or sbatch that is typed there inherits the variable.
    may_be_shell = rank == 0 and "SLURM_PTY_PORT" in os.environ and task_pid != os.getpid()
    if world_size < 2 or (may_be_shell and not _is_in_process_group(task_pid)):
        return None
    if not (host := master.get("MASTER_ADDR")):
        command = ["scontrol", "show", "hostnames", os.environ.get("SLURM_STEP_NODELIST", "")]
        try:
            host = subprocess.check_output(command, text=True).split()[0]
        except (OSError, IndexError, subprocess.CalledProcessError) as error:
            raise UserError(f"{' '.join(command)} failed: {error}\nSet MASTER_ADDR.") from None
    step_hash = _get_integer_variable("SLURM_JOB_ID") * 17 + _get_integer_variable("SLURM_STEP_ID")
    port = int(master.get("MASTER_PORT") or 20000 + step_hash % 10000)
    local_rank = _get_integer_variable("SLURM_LOCALID")
    return Launch(
        rank, world_size, local_rank, host, port, is_server=rank == 0, is_certain=not may_be_shell
    )


def find_launch() -> Launch | None:
    """Returns the launch that the environment describes, or None for a single process."""
    if _get_integer_variable("WORLD_SIZE") == 1:
        return None
    if "TORCHELASTIC_RUN_ID" in os.environ:  # srun may start one torchrun on each node
        return _parse_torch_variables() or _parse_slurm_variables({})
    if _get_integer_variable("SLURM_STEP_NUM_TASKS") > 1:
        return _parse_slurm_variables(os.environ)
    return _parse_torch_variables()


def connect_to_store(launch: Launch) -> dist.Store | None:
    """Returns the store once every rank has connected; None if an uncertain launch has no peers."""
    timeout_seconds = get_join_timeout() / (1 if launch.is_certain else 4)
    label = f"Rank {launch.rank} of {launch.world_size}"
    address = f"{launch.host}:{launch.port}"
    notice = f"{label} is waiting up to {timeout_seconds:g} s for the other ranks at {address}."
    rank_keys = [f"fastk/arrived/{rank}" for rank in range(launch.world_size)]
    cause = f"timed out after {timeout_seconds:g} s"
    has_peers = False
    try:
        if launch.is_server or wait_until(
            lambda: _is_listening(launch.host, launch.port), timeout_seconds, notice
        ):
            # The server connects to itself by loopback, so that a wrong host cannot block it.
            store = dist.TCPStore(
                "127.0.0.1" if launch.is_server else launch.host,
                launch.port,
                is_master=launch.is_server,
                timeout=timedelta(seconds=timeout_seconds),
                wait_for_workers=False,
            )
            store.set(rank_keys[launch.rank], "")
            if wait_until(lambda: store.check(rank_keys), timeout_seconds, notice):
                return store
            has_peers = any(store.check([key]) for key in rank_keys[1:])
    except dist.DistError as error:
        cause = str(error).splitlines()[0]
    if launch.is_certain or has_peers:
        raise UserError(
            f"{label} could not connect to the other ranks at {address}: {cause}.\n"
            "If they start slowly, increase FASTK_JOIN_SECONDS. For one process, set WORLD_SIZE=1."
        )
    print("No other rank connected; continuing as a single process.", file=sys.stderr)
    return None
