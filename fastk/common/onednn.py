"""Runs linear layers in oneDNN. Torch's default, MKL, is half as fast on AMD's AVX-512."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Below these sizes, reordering the weight costs more time than oneDNN saves.
MIN_WEIGHT_ELEMENTS = 2**16
MIN_INFERENCE_ROWS = 8
MIN_TRAINING_ROWS = 512


def _can_use_onednn(input: Tensor, weight: Tensor) -> bool:
    return (
        input.is_cpu
        and input.dtype == weight.dtype == torch.float32
        and not input.is_mkldnn
        and not torch.is_autocast_enabled("cpu")  # torch already runs bf16 in oneDNN
        and weight.ndim == 2
        and weight.numel() >= MIN_WEIGHT_ELEMENTS
    )


def _compute_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _can_use_onednn(input, weight):
        return F.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1])
    output_shape = (*input.shape[:-1], len(weight))
    needs_gradient = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (input, weight, bias)
    )
    if not needs_gradient and len(rows) >= MIN_INFERENCE_ROWS:
        return F.linear(rows.to_mkldnn(), weight, bias).to_dense().view(output_shape)
    if len(rows) >= MIN_TRAINING_ROWS:  # a 1x1 convolution also supports second derivatives
        maps = F.conv2d(rows[None, None].permute(0, 3, 1, 2), weight[..., None, None], bias)
        return maps.permute(0, 2, 3, 1).reshape(output_shape)
    return F.linear(input, weight, bias)


class _OneDnnLinearMode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is F.linear:
            func = _compute_linear
        return func(*args, **(kwargs or {}))


def enable_onednn(device: torch.device, capability: str = "AVX512") -> AbstractContextManager[Any]:
    """Returns a context in which this thread's linear layers use oneDNN, if `device` benefits.

    That is a CPU of `capability`. With "AVX2", only a batch of a few images benefits.
    `torch.backends.mkldnn.enabled = False` disables it.
    """
    onednn: Any = torch.backends.mkldnn
    is_faster = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == capability
    if is_faster and onednn.is_available() and onednn.enabled:
        return _OneDnnLinearMode()
    return nullcontext()
