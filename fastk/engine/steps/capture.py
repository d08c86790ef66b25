"""Captures the forward and backward passes as one CUDA graph, to avoid kernel launch overhead."""

import warnings
from collections.abc import Callable, Sequence
from logging import Logger

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastk.common.randomness import get_python_rng_state
from fastk.structures import Batch

Losses = dict[str, Tensor]
WARM_UP_PASS_COUNT = 2  # eager passes, which compile and create the libraries' workspaces


def _list_tensors(batch: Batch) -> list[Tensor]:
    tensors = [tensor for tensor in tree_leaves(vars(batch)) if isinstance(tensor, Tensor)]
    return tensors + _list_tensors(batch.unlabeled) if batch.unlabeled else tensors


def _clone_batch(batch: Batch) -> Batch:
    fields = tree_map_only(Tensor, torch.clone, vars(batch))
    return Batch(**fields | {"unlabeled": batch.unlabeled and _clone_batch(batch.unlabeled)})


class CapturedBackward:
    """Captures `backward` for batches shaped like the first one, and replays it.

    A replay uses the generator's current seed, so dropout masks differ between steps. The optimizer
    is not captured: it launches few kernels, and a scheduler or a hook may modify it.
    If the capture fails, `backward` runs eagerly and a warning gives the reason.
    """

    def __init__(
        self,
        backward: Callable[[Batch], Losses],
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        logger: Logger,
    ) -> None:
        self.backward = backward
        self.model = model
        self.parameters = parameters
        self.logger = logger
        self.stream = torch.cuda.Stream()
        self.warm_up_count = 0
        self.has_failed = False
        self.graph: torch.cuda.CUDAGraph | None = None
        self._signature: object = None

    def _fall_back_to_eager(self, reason: str) -> None:
        self.has_failed = True
        self.logger.warning("The step cannot be captured and runs eagerly: %s", reason)

    def _warm_up(self, batch: Batch) -> Losses:
        """Runs `backward` on the capture stream. The last warm-up detects host synchronization."""
        self.warm_up_count += 1
        rng_state = get_python_rng_state()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(
                "warn" if self.warm_up_count == WARM_UP_PASS_COUNT else "default"
            )
            try:
                losses = self.backward(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        sync_warnings = [
            warning for warning in caught if "called a synchronizing" in str(warning.message)
        ]
        if sync_warnings:
            location = f"{sync_warnings[0].filename}:{sync_warnings[0].lineno}"
            self._fall_back_to_eager(f"{location} synchronizes with the GPU")
        elif get_python_rng_state() != rng_state:  # a replay would repeat the numbers
            self._fall_back_to_eager("a component draws random numbers with Python or NumPy")
        return losses

    def _capture(self, batch: Batch) -> None:
        graph = torch.cuda.CUDAGraph()
        self.static_batch = _clone_batch(batch)
        self.model.zero_grad()  # so that the graph owns the gradients' memory
        try:
            # thread_local: other threads keep prefetching batches during the capture.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self.outputs = self.backward(self.static_batch)
            self.graph = graph
            self.gradients = [parameter.grad for parameter in self.parameters]
        except RuntimeError as error:
            self._fall_back_to_eager(str(error).splitlines()[0])

    def __call__(self, batch: Batch) -> Losses:
        signature = self.model.training, [tensor.shape for tensor in _list_tensors(batch)]
        self._signature = self._signature or signature
        if self.has_failed or signature != self._signature:
            return self.backward(batch)
        if self.warm_up_count < WARM_UP_PASS_COUNT:
            return self._warm_up(batch)
        if self.graph is None:
            self._capture(batch)  # which records the pass without running it
        if self.graph is None:
            return self.backward(batch)
        for graph_input, tensor in zip(
            _list_tensors(self.static_batch), _list_tensors(batch), strict=True
        ):
            graph_input.copy_(tensor)
        self.graph.replay()
        for parameter, grad in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = grad  # a step or a hook may have replaced it
        return {name: loss.clone() for name, loss in self.outputs.items()}
