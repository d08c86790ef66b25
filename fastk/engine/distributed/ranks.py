"""Collective operations under torchrun or Slurm's srun. In a single process, they are no-ops."""

import atexit
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Any

import mmengine.dist
import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastk.engine.distributed.rendezvous import (
    Launch,
    connect_to_store,
    find_launch,
    get_join_timeout,
    wait_until,
)
from fastk.errors import UserError

BARRIER_TIMEOUT = timedelta(days=1)  # rank 0 may crop a whole dataset while the other ranks wait
STEP_TIMEOUT = timedelta(minutes=30)  # for collectives that follow equal work on every rank


def get_rank() -> int:
    """Returns this process's rank, or 0 without a process group."""
    return mmengine.dist.get_rank()


def get_world_size() -> int:
    """Returns the number of processes, or 1 without a process group."""
    return mmengine.dist.get_world_size()


def _create_group(launch: Launch, store: dist.Store) -> None:
    os.environ["LOCAL_RANK"] = str(launch.local_rank)
    timeout = timedelta(seconds=get_join_timeout())
    try:
        dist.init_process_group(
            "gloo", store=store, rank=launch.rank, world_size=launch.world_size, timeout=timeout
        )
    except RuntimeError as error:
        raise UserError(f"The {launch.world_size} processes could not connect: {error}") from None
    atexit.register(dist.destroy_process_group)
    world: Any = dist.group.WORLD
    world.set_timeout(BARRIER_TIMEOUT)


def init_process_group() -> None:
    """Initializes the process group, if this process was launched as one of several."""
    if get_world_size() == 1 and (launch := find_launch()):
        if store := connect_to_store(launch):
            _create_group(launch, store)
        else:
            os.environ["WORLD_SIZE"] = "1"  # so that the next call does not wait again
    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        # MMEngine uses LOCAL_RANK as a GPU index.
        os.environ["LOCAL_RANK"] = str(get_local_gpu_index() or 0)


def get_local_gpu_index() -> int | None:
    """Returns this rank's GPU index, or None in a single process. Slurm may expose only one GPU."""
    if get_world_size() == 1 or not torch.cuda.is_available():
        return None
    return int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()


def _wait_for_collective(work: Any, timeout: timedelta) -> None:
    """Waits for the asynchronous CPU collective `work`. A signal can interrupt the wait."""
    label = f"Rank {get_rank()} of {get_world_size()}"
    notice = f"{label} is waiting for the other ranks, which may be preparing data."
    # A normal exit blocks on a pending collective, so these paths exit through os._exit.
    try:
        if not wait_until(work.is_completed, timeout.total_seconds(), notice):
            atexit.register(os._exit, 2)
            raise UserError(f"{label}: collective operation timed out after {timeout}.")
        work.wait()
    except KeyboardInterrupt as interrupt:
        atexit.register(os._exit, 128 + getattr(interrupt, "number", signal.SIGINT))
        raise
    except RuntimeError as error:
        raise UserError(f"{label}: another rank has exited or is unreachable.") from error


def all_reduce_max(value: int, timeout: timedelta = STEP_TIMEOUT) -> int:
    """Returns the maximum of `value` over all ranks."""
    if get_world_size() == 1:
        return value
    values = torch.tensor([value])
    _wait_for_collective(dist.all_reduce(values, dist.ReduceOp.MAX, async_op=True), timeout)
    return int(values)


def wait_at_barrier() -> None:
    all_reduce_max(0, BARRIER_TIMEOUT)


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Calls `function` on rank 0 only. Every rank returns its result, or raises its UserError."""
    if get_world_size() == 1:
        return function()
    result: list[Any] = [None]
    if get_rank() == 0:
        try:
            result = [function()]
        except UserError as error:
            result = [error]
    wait_at_barrier()
    dist.broadcast_object_list(result, device=torch.device("cpu"))
    if isinstance(result[0], UserError):
        raise result[0]
    return result[0]


@contextmanager
def run_rank_zero_first() -> Iterator[None]:
    """Runs the block on rank 0 before the other ranks, so that they can read what it caches."""
    if get_rank() != 0:
        wait_at_barrier()
    try:
        yield
    except Exception:  # the other ranks then raise the same error; an interrupt skips the barrier
        if get_rank() == 0:
            wait_at_barrier()
        raise
    if get_rank() == 0:
        wait_at_barrier()


def shard_across_ranks[T](fill: Callable[[Sequence[Any]], T], items: Sequence[Any]) -> T:
    """Calls the caching function `fill` on this rank's shard of `items`, then on all of them."""
    if get_world_size() > 1:
        fill(items[get_rank() :: get_world_size()])
        wait_at_barrier()
    return fill(items)


@cache
def _get_nccl_group(device: torch.device) -> Any:
    """Returns the NCCL group, or None if two ranks share a GPU, which NCCL does not support."""
    gpu_uuids: list[Any] = [None] * get_world_size()
    dist.all_gather_object(gpu_uuids, str(torch.cuda.get_device_properties(device).uuid))
    if len(set(gpu_uuids)) < get_world_size() or not dist.is_nccl_available():
        return None
    return dist.new_group(backend="nccl", timeout=STEP_TIMEOUT)


def _run_coalesced(tensors: Iterable[Tensor], collective: Callable[..., object]) -> None:
    """Runs `collective` once on the concatenated `tensors`; without NCCL, on a CPU copy."""
    if get_world_size() == 1:
        return
    outputs = list(tensors)
    if not outputs:
        return
    buffer = torch.cat([tensor.reshape(-1) for tensor in outputs])
    if buffer.is_cuda and (group := _get_nccl_group(buffer.device)):
        collective(buffer, group=group)
    else:
        cpu_buffer = buffer.cpu()
        _wait_for_collective(collective(cpu_buffer, async_op=True), STEP_TIMEOUT)
        buffer = cpu_buffer.to(buffer.device)
    chunks = buffer.split([tensor.numel() for tensor in outputs])
    results = [chunk.view_as(tensor) for chunk, tensor in zip(chunks, outputs, strict=True)]
    torch._foreach_copy_(outputs, results)


def all_reduce(tensors: Iterable[Tensor]) -> None:
    """Sums `tensors`, which must share a dtype and a device, over all ranks in place."""
    _run_coalesced(tensors, dist.all_reduce)


def broadcast_statistics(model: nn.Module) -> None:
    """Copies rank 0's running statistics of normalization layers to the other ranks."""
    layers = (module for module in model.modules() if hasattr(module, "running_mean"))
    buffers = (buffer for layer in layers for buffer in layer.buffers())
    broadcast(buffer for buffer in buffers if buffer.is_floating_point())


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Copies rank 0's `tensors`, which must share a dtype and a device, to the other ranks."""
    _run_coalesced(tensors, partial(dist.broadcast, src=0))
