"""Chooses the device, and the precision and chunk sizes that suit it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from fastk.common.onednn import enable_onednn
from fastk.errors import UserError
from fastk.runtime.common.process import get_cgroup_free_memory

HOST_MEMORY_BUDGET_BYTES = 512 * 2**20  # bytes; the operating system's page cache stores the rest


def _get_default_device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.mps.is_available() else "cpu"


def choose_device(name: str | None, gpu: int | None = None) -> torch.device:
    """Returns the device `name`; by default the first available of CUDA, Apple's MPS and the CPU.

    `gpu` is the index to use for a CUDA device that has none in its name.
    """
    if name is None:
        name = _get_default_device_type()
    if name == "cuda" and gpu is not None:
        name = f"cuda:{gpu}"
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise UserError(f"The device '{name}' cannot be used: {error}") from None


def get_device_name(device: torch.device) -> str:
    """Describes `device` for logs and reports: a GPU's model, or a CPU's thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.get_num_threads()} CPU threads" if device.type == "cpu" else device.type


def get_free_memory(device: torch.device) -> int:
    """Returns the bytes that this process can still allocate on `device`."""
    if device.type != "cuda":
        return int(min(psutil.virtual_memory().available, get_cgroup_free_memory()))
    torch.cuda.empty_cache()  # the driver counts the allocator's unused blocks as allocated
    return torch.cuda.mem_get_info(device)[0]


def get_memory_budget(device: torch.device) -> int:
    """Returns the maximum size in bytes of one data buffer on `device`."""
    return get_free_memory(device) // 4 if device.type == "cuda" else HOST_MEMORY_BUDGET_BYTES


def get_inference_batch_size(device: torch.device, through_backbone: bool) -> int:
    """Returns the batch size on `device`. `through_backbone` is False for cached features."""
    if device.type == "cuda":
        return 256
    return 8 if through_backbone else 32


def uses_bf16(device: torch.device) -> bool:
    """Whether `device` computes in bf16. On a CPU it changes scores, so it is opt-in."""
    if device.type == "cpu":
        return os.environ.get("FASTK_CPU_BF16") == "1"
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


@contextmanager
def enable_mixed_precision(device: torch.device) -> Iterator[None]:
    """Matrix multiplications use bf16 if `uses_bf16`, and otherwise the fastest fp32.

    Weights stay in fp32, since an update of 1e-6 rounds to zero in bf16.
    """
    # A CUDA graph must replay the casts, so none may be cached.
    autocast = torch.autocast(device.type, torch.bfloat16, uses_bf16(device), cache_enabled=False)
    with autocast, enable_onednn(device):
        yield
