"""Detection of multi-process launches, and timeouts and signals while ranks wait."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from fastk.cli import main
from fastk.engine.distributed import ranks
from fastk.errors import UserError
from fastk.runs.directory import RunDirectory
from fastk.sweeps.local import PRELOADED_MODULES
from support.training import format_cfg_options, get_tiny_overrides

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
VIT = "vit/ocim_leave_o"
TINY_OVERRIDES = {
    key: value for key, value in get_tiny_overrides(VIT).items() if key != "captioner"
} | {"protocol.target": "c"}
SRUN_VARIABLES = dict(
    SLURM_JOB_ID=7, SLURM_STEP_NUM_TASKS=2, SLURM_STEP_NODELIST="n[1-2]", SLURM_LOCALID=0
)
SRUN_PTY_VARIABLES = SRUN_VARIABLES | dict(
    SLURM_PROCID=0, SLURM_PTY_PORT=4000, SLURM_TASK_PID=os.getpid()
)
TORCH_VARIABLES = dict(WORLD_SIZE=2, RANK=0, LOCAL_RANK=0, MASTER_ADDR="127.0.0.1")
TORCHRUN_VARIABLES = TORCH_VARIABLES | dict(
    TORCHELASTIC_RUN_ID="none", TORCHELASTIC_USE_AGENT_STORE=True
)


def run_child(name, environment, function, arguments):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    with Path(f"{name}.err").open("w") as log:
        os.dup2(log.fileno(), 2)
    sys.exit(function(*arguments))


@pytest.fixture
def start_process(monkeypatch):
    """A function that runs `function` in a process with `variables` set and torch preloaded."""
    Path("scontrol").write_text("#!/bin/sh\necho 127.0.0.1\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        common_variables = {"MASTER_PORT": server.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    context = multiprocessing.get_context("forkserver")
    processes = []
    context.set_forkserver_preload(PRELOADED_MODULES)  # sweeps use the same server

    def start_child(variables, function, *arguments):
        environment = os.environ | {
            key: str(value) for key, value in (common_variables | variables).items()
        }
        process = context.Process(
            target=run_child, args=(len(processes), environment, function, arguments)
        )
        process.start()
        process.log = Path(f"{len(processes)}.err")
        processes.append(process)
        return process

    yield start_child
    for process in processes:
        process.kill()
        process.join()


def wait_for_exit_code(process):
    process.join(90)
    return process.exitcode


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_waiting_notice(process):
    wait_until(lambda: process.log.exists() and "is waiting" in process.log.read_text())


def run_train_command(data):
    return main(
        [
            "train",
            VIT,
            "--data",
            str(data),
            "--work-dir",
            "run",
            *format_cfg_options(TINY_OVERRIDES),
        ]
    )


def train_in_new_process_group(data):
    os.setpgrp()  # as an interactive shell does for each command
    return run_train_command(data)


def report_world_size():
    ranks.init_process_group()
    ranks.wait_at_barrier()
    return 10 * ranks.get_world_size()  # scaled, since a crash also has exit code 1


def test_command_in_srun_shell_trains_as_single_process(start_process, captures):
    process = start_process(SRUN_PTY_VARIABLES, train_in_new_process_group, captures)
    assert wait_for_exit_code(process) == 0
    assert RunDirectory("run").read_results()["processes"] == 1
    assert "waiting" not in process.log.read_text()


@pytest.mark.parametrize(
    "variables",
    [
        dict(SLURM_JOB_ID=7, SLURM_NTASKS=4, SLURM_PROCID=0),
        dict(WORLD_SIZE=2),
        TORCHRUN_VARIABLES,
        TORCHRUN_VARIABLES | dict(RANK=1),
        TORCH_VARIABLES | dict(FASTK_JOIN_SECONDS=1),
        SRUN_PTY_VARIABLES | dict(FASTK_JOIN_SECONDS=1),
    ],
    ids=["sbatch", "world_size", "torchrun", "torchrun_1", "exported", "sbatch_from_sruns_shell"],
)
def test_inherited_variables_give_single_process(start_process, variables):
    assert wait_for_exit_code(start_process(variables, report_world_size)) == 10


@pytest.mark.parametrize(
    "variables",
    [
        SRUN_VARIABLES,
        SRUN_PTY_VARIABLES,
        SRUN_VARIABLES | dict(WORLD_SIZE=2),
        SRUN_VARIABLES | TORCHRUN_VARIABLES,
    ],
    ids=["srun", "script_from_sruns_shell", "exported_world_size", "after_torchrun"],
)
def test_srun_tasks_form_process_group(start_process, variables):
    tasks = [
        start_process(variables | dict(SLURM_PROCID=rank), report_world_size) for rank in (1, 0)
    ]
    assert [*map(wait_for_exit_code, tasks)] == [20, 20]


@pytest.mark.parametrize("rank", [0, 1])
def test_missing_peer_times_out(start_process, captures, rank):
    process = start_process(
        SRUN_VARIABLES | dict(SLURM_PROCID=rank, FASTK_JOIN_SECONDS=1), run_train_command, captures
    )
    assert wait_for_exit_code(process) == 2
    notice, error, _ = process.log.read_text().splitlines()
    assert notice.startswith(f"Rank {rank} of 2 is waiting")
    assert error.startswith(f"fastk: Rank {rank} of 2 could not connect to the other ranks")


@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGTERM), (1, signal.SIGINT)])
def test_signal_interrupts_wait_for_peer(start_process, captures, rank, number):
    process = start_process(
        SRUN_VARIABLES | dict(SLURM_PROCID=rank, FASTK_JOIN_SECONDS=600),
        run_train_command,
        captures,
    )
    wait_for_waiting_notice(process)
    os.kill(process.pid, number)
    assert wait_for_exit_code(process) == 128 + number


def prepare_slowly():
    ranks.init_process_group()
    try:
        with ranks.run_rank_zero_first():
            wait_until(Path("prepared").exists)
    except UserError as error:
        return str(error)


@pytest.mark.parametrize("outcome", ["prepared", "killed"])
def test_barrier_ends_when_rank_zero_finishes_or_exits(start_process, outcome):
    first, second = (
        start_process(SRUN_VARIABLES | dict(SLURM_PROCID=rank), prepare_slowly) for rank in (0, 1)
    )
    wait_for_waiting_notice(second)
    if outcome == "prepared":
        Path("prepared").touch()
        assert (wait_for_exit_code(first), wait_for_exit_code(second)) == (0, 0)
    else:
        first.kill()
        assert wait_for_exit_code(second) == 1
        assert "another rank has exited" in second.log.read_text()


class FakeCudaTensor(torch.Tensor):
    is_cuda = True


def sum_on_gpus(gpu_uuid):
    """Prints the name of each requested backend, and substitutes gloo for it."""
    torch.cuda.is_available = dist.is_nccl_available = lambda: True
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid=gpu_uuid)
    for name in ("init_process_group", "new_group"):

        def create_gloo_group(backend, original=getattr(dist, name), **options):  # noqa: B008
            print(backend, file=sys.stderr)
            return original(backend="gloo", **options)

        setattr(dist, name, create_gloo_group)
    ranks.init_process_group()
    total = torch.tensor([ranks.get_rank() + 1.0]).as_subclass(FakeCudaTensor)
    ranks.all_reduce([total])
    return int(total)


@pytest.mark.parametrize(("gpu_uuids", "uses_nccl"), [("aa", False), ("ab", True)])
def test_nccl_requires_one_gpu_per_rank(start_process, gpu_uuids, uses_nccl):
    tasks = [
        start_process(SRUN_VARIABLES | dict(SLURM_PROCID=rank), sum_on_gpus, gpu_uuid)
        for rank, gpu_uuid in enumerate(gpu_uuids)
    ]
    assert [*map(wait_for_exit_code, tasks)] == [3, 3]
    assert ("nccl" in tasks[0].log.read_text()) == uses_nccl
