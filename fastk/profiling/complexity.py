"""Counts the parameters and FLOPs of an architecture without fastk's optimisations."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.config import Config
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastk.common.device import get_device_name
from fastk.common.patching import patch_attribute
from fastk.engine import schedule
from fastk.engine.experiment import Experiment
from fastk.models.fas_model import FASModel
from fastk.models.initialization import ZeroFillMode
from fastk.models.text_encoder import TextEncoder
from fastk.profiling.captioner_cost import CaptionerCost, estimate_captioner_cost
from fastk.profiling.latency import time_model
from fastk.structures import Batch, Prompt

# Importing fvcore.nn calls torch.jit.script, which torch no longer exports.
with patch_attribute(torch.jit, "script", lambda function: function):
    from fvcore.nn import FlopCountAnalysis
    from fvcore.nn.jit_handles import get_shape

# fvcore also counts normalisation layers, which published GFLOPs exclude.
MATMUL_OPERATORS = ("conv", "linear", "addmm", "matmul", "bmm", "einsum")


@dataclass(frozen=True)
class Cost:
    """GFLOPs are 2 x the MACs of matrix multiplications and convolutions, to score one image."""

    params: int
    trainable_params: int  # in any stage
    gflops: float
    gflops_without_attention: float


@dataclass(frozen=True)
class Complexity(Cost):
    """The cost of a whole model, and of each of its components."""

    config: str
    modules: dict[str, Cost]
    uncounted: list[str]  # operators that run and are not in the GFLOPs
    captioner: CaptionerCost | None
    device: str | None  # where `latency` was measured
    latency: dict[str, float | None]


class _ZeroMatmulMode(TorchDispatchMode):
    """Returns zeros for a matrix product. The tracer runs before dispatch, so it records shapes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return args[-2].new_zeros(args[-2].shape[0], args[-1].shape[1])
        return func(*args, **(kwargs or {}))


class _SkipLinearMode(TorchFunctionMode):
    """Skips the arithmetic of linear layers only: the tracer would not record a skipped conv."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _ZeroMatmulMode() if func is F.linear else nullcontext():
            return func(*args, **(kwargs or {}))


class _TraceableModel(nn.Module):
    """Wraps the model so that it takes and returns tensors, as the tracer needs."""

    def __init__(self, model: FASModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, captions: Tensor | None = None) -> Tensor:
        return self.model(Batch(images, captions=captions)).logits


def _count_attention_macs(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
    """Counts QK^T and its product with V in fused attention, for which fvcore has no handler."""
    query, key, value = (get_shape(tensor) for tensor in inputs[:3])
    return Counter(attention=math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


def _count_gru_macs(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
    batch_size = get_shape(inputs[0])[0]
    weight_count = sum(math.prod(get_shape(weight)) for weight in inputs[2:4])
    return Counter(linear=batch_size * weight_count)


def _pad_to_context(encoder: TextEncoder, arguments: tuple[Prompt]) -> Prompt:
    (prompt,) = arguments
    return replace(prompt, tokens=encoder.pad_tokens(prompt.tokens))


def disable_token_skipping(model: FASModel) -> FASModel:
    """Disables token skipping in place, so that every block processes all tokens."""
    model.backbone.pooled_only = False
    if model.prompts:
        model.text_encoder.register_forward_pre_hook(_pad_to_context)
    return model


@contextmanager
def _disable_attention_fastpath() -> Iterator[None]:
    """The fast path runs a transformer layer as one fused operator, which fvcore cannot count."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _trace_model(model: FASModel) -> FlopCountAnalysis:
    size = model.backbone.input_size
    inputs = [torch.zeros(1, 1, 3, size, size)]
    if model.prompts:
        inputs.append(model.text_encoder.tokenize([""]))
    analysis = FlopCountAnalysis(
        _TraceableModel(disable_token_skipping(model)).eval(), tuple(inputs)
    )
    analysis.set_op_handle("aten::scaled_dot_product_attention", _count_attention_macs)
    analysis.set_op_handle("aten::gru_cell", _count_gru_macs)
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    with (
        warnings.catch_warnings(action="ignore"),  # the tracer's warnings
        _disable_attention_fastpath(),
        _SkipLinearMode(),
    ):
        analysis.total()
    return analysis


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _iterate_component_names(model: FASModel) -> Iterator[str]:
    for name, child in model.named_children():
        if isinstance(child, nn.ModuleDict):
            yield from (f"{name}.{key}" for key, member in child.items() if _has_parameters(member))
        elif name == "backbone":
            yield from (f"{name}.{segment}" for segment, _ in child.named_children())
        elif _has_parameters(child):
            yield name


def measure_complexity(config: Config, latency: bool = False) -> Complexity:
    """Counts the parameters and FLOPs of a model. It needs no data and downloads no weights.

    Args:
        config: The experiment config that defines the model.
        latency: Whether to also time training and inference, on the config's device.
    """
    experiment = Experiment(config.to_dict(), pretrained=False)
    # Random initialisation takes longer than counting, which does not read the weights.
    with nullcontext() if latency else ZeroFillMode():
        model = experiment.model
    timings = time_model(experiment) if latency else {}
    trainable = {*schedule.get_trainable_parameters(experiment.stages, model).values()}
    model.cpu().set_trainable([])
    analysis = _trace_model(model)

    def compute_cost(module_name: str) -> Cost:
        parameters = list(model.get_submodule(module_name).parameters())
        macs = analysis.by_operator(f"model.{module_name}".rstrip("."))
        matmul_macs = sum(int(macs[operator]) for operator in MATMUL_OPERATORS)
        return Cost(
            params=sum(p.numel() for p in parameters),
            trainable_params=sum(p.numel() for p in parameters if p in trainable),
            gflops=2 * (matmul_macs + int(macs["attention"])) / 1e9,
            gflops_without_attention=2 * matmul_macs / 1e9,
        )

    operators = analysis.unsupported_ops() | analysis.by_operator()
    executed_operators = {name.removeprefix("aten::").rstrip("_") for name in operators}
    reads_captions = "captions" in model.reads and config.captioner
    return Complexity(
        **vars(compute_cost("")),
        config=config.name,
        modules={name: compute_cost(name) for name in _iterate_component_names(model)},
        uncounted=sorted(executed_operators - {*MATMUL_OPERATORS, "attention"}),
        captioner=estimate_captioner_cost(config.captioner) if reads_captions else None,
        device=get_device_name(experiment.device) if latency else None,
        latency=timings,
    )
