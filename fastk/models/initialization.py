"""Skips the random initialisation of weights that are about to be loaded."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# True while a model is built whose whole state dict is loaded next. It needs no random weights.
IS_RESTORING_WEIGHTS = ContextVar("IS_RESTORING_WEIGHTS", default=False)
# True while a model is built that is never trained. In training, skipping an initialisation would
# shift the random numbers that a seed gives to the later components.
IS_INFERENCE_ONLY = ContextVar("IS_INFERENCE_ONLY", default=False)
RANDOM_FILLS = {
    Tensor.erfinv_,  # of a truncated normal
    Tensor.normal_,
    Tensor.uniform_,
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.kaiming_uniform_,
}


class ZeroFillMode(TorchFunctionMode):
    """Fills new weights with zeros instead of random numbers."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in RANDOM_FILLS:
            return nn.init.zeros_(args[0] if args else kwargs["tensor"])
        return func(*args, **kwargs)


def skip_overwritten_initialization(is_pretrained: bool) -> AbstractContextManager[Any]:
    """Returns the context in which to build a network. `is_pretrained`: it loads its weights."""
    is_overwritten = IS_RESTORING_WEIGHTS.get() or (is_pretrained and IS_INFERENCE_ONLY.get())
    return ZeroFillMode() if is_overwritten else nullcontext()
