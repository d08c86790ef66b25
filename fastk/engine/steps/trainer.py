"""The interface that a step uses: the model, its optimizer, and the passes over a batch."""

from collections.abc import Callable
from dataclasses import replace
from logging import Logger
from math import ceil

import numpy as np
import torch
from torch import Tensor

from fastk.common import device as devices
from fastk.common.randomness import fork_rng, seed_cpu_generators
from fastk.engine.distributed import ranks
from fastk.engine.schedule import Stage
from fastk.engine.steps.capture import CapturedBackward
from fastk.engine.steps.compilation import compile_blocks
from fastk.engine.steps.training_data import TrainingData
from fastk.errors import UserError
from fastk.structures import Batch, Features

Losses = dict[str, Tensor]
MIN_STEPS_TO_COMPILE = 1500  # in a shorter stage, compiling takes longer than it saves


def _sample_indices(
    data: TrainingData, stage: Stage, batch_size: int, steps: range, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns this rank's crop indices and view indices, each (steps, batch_size / world size)."""
    with fork_rng(seed):
        sampled = stage.build_sampler().sample(data.labels, data.domains, batch_size, steps, seed)
    crop_indices = np.asarray(sampled, np.int64)
    crop_count = len(data.labels)
    expected_shape = (len(steps), batch_size)
    if crop_indices.shape != expected_shape:
        raise UserError(
            f"A sampler must return indices of shape {expected_shape}, not {crop_indices.shape}."
        )
    if crop_indices.min() < 0 or crop_indices.max() >= crop_count:
        raise UserError(
            f"A sampler must return indices from 0 to {crop_count - 1}, "
            f"not from {crop_indices.min()} to {crop_indices.max()}."
        )
    generators = (np.random.default_rng([seed, step]) for step in steps)
    view_indices = np.array(
        [generator.integers(data.loader.fixed_views, size=batch_size) for generator in generators]
    )
    return (
        np.hsplit(crop_indices, ranks.get_world_size())[ranks.get_rank()],
        np.hsplit(view_indices, ranks.get_world_size())[ranks.get_rank()],
    )


class Trainer:
    """One stage's model, optimizer and data, passed to a step's `run`.

    A step's batch and random numbers are functions of the seed, the step index and the rank.

    Attributes:
        model: The `FASModel`.
        parameters: The parameters that this stage trains.
        optimizer: Their optimizer.
        data: The training split. `data.every_batch()` iterates over all of it.
        epoch: The number of passes over the data that this stage made before the current step.
    """

    def __init__(
        self, data: TrainingData, stage: Stage, steps: range, seed: int, logger: Logger
    ) -> None:
        self.data = data
        self.model = data.loader.model
        self.device = data.loader.device
        self.step = stage.build_step()
        self.batch_size = stage.get_batch_size(len({*data.domains}))
        self.epoch = 0.0
        self._steps_per_epoch = len(data.labels) / self.batch_size
        self.optimization = stage.build_optimization(self.model, len(steps), self._steps_per_epoch)
        self.optimizer = self.optimization.optimizer
        self.parameters = self.optimization.parameters
        self._steps = steps
        self._seed = seed
        self._micro_batch_count = stage.accumulate
        crop_indices, view_indices = _sample_indices(data, stage, self.batch_size, steps, seed)
        self._read_batch = data.create_reader(crop_indices, view_indices, steps.start)
        self._read_unlabeled = data.unlabeled and data.unlabeled.create_reader(
            self.batch_size, steps, seed
        )
        self._backward: Callable[[Batch], Losses] = self._accumulate_gradients
        if self.device.type == "cuda" and devices.uses_bf16(self.device):
            if stage.compile or (stage.compile is None and len(steps) >= MIN_STEPS_TO_COMPILE):
                compile_blocks(self.model, logger)
            if stage.capture:
                self._backward = CapturedBackward(
                    self._accumulate_gradients, self.model, self.parameters, logger
                )

    def load_batch(self, step_index: int) -> Batch:
        """Seeds the generators and returns this rank's batch. `step_index` spans all stages."""
        seed_sequence = np.random.SeedSequence([self._seed, step_index, ranks.get_rank()])
        seed = int(seed_sequence.generate_state(1)[0])
        torch.manual_seed(seed)
        seed_cpu_generators(seed)
        completed_steps = step_index - self._steps.start
        self.epoch = completed_steps / self._steps_per_epoch
        batch = self._read_batch(completed_steps)
        progress = (batch.require("step") - self._steps.start) / len(self._steps)
        batch = replace(batch, progress=progress)
        if not self._read_unlabeled:
            return batch
        unlabeled = self._read_unlabeled(completed_steps)
        return replace(batch, unlabeled=replace(unlabeled, step=batch.step, progress=progress))

    def forward(self, batch: Batch) -> Features:
        """Returns the model's features for `batch`, computed in the device's precision."""
        with devices.enable_mixed_precision(self.device):
            return self.model(batch)

    def losses(self, batch: Batch, features: Features | None = None) -> Losses:
        """Returns the named loss terms of `batch`, and their sum as `loss`.

        It runs a forward pass, unless `features` is the result of one.
        """
        with devices.enable_mixed_precision(self.device):
            terms = self.model.loss(features or self.model(batch), batch)
        return {"loss": torch.stack([term.float() for term in terms.values()]).sum(), **terms}

    def _compute_step_losses(self, batch: Batch) -> Losses:
        if hasattr(self.step, "compute_losses"):
            return self.step.compute_losses(self, batch)
        return self.losses(batch)

    def _accumulate_gradients(
        self, batch: Batch, losses: Callable[[Batch], Losses] | None = None
    ) -> Losses:
        self.optimizer.zero_grad()
        image_count = batch.images.shape[1]
        micro_batch_size = ceil(image_count / self._micro_batch_count)
        compute_losses = losses or self._compute_step_losses
        means: Losses = {}
        for start in range(0, image_count, micro_batch_size):
            micro_batch = batch.select(slice(start, start + micro_batch_size))
            terms = compute_losses(micro_batch)
            weight = micro_batch.images.shape[1] / image_count
            (terms["loss"] * weight / ranks.get_world_size()).backward()
            means = {
                name: means.get(name, 0) + term.detach() * weight for name, term in terms.items()
            }
        return means

    def backward(self, batch: Batch, losses: Callable[[Batch], Losses] | None = None) -> Losses:
        """Sets the parameters' gradients to their mean over all processes' batches.

        Each call overwrites them, so clone those that you keep. On CUDA it replays a graph,
        unless `losses` replaces `self.losses` or the batch has another shape.

        Returns:
            This process's losses, detached.
        """
        means = self._accumulate_gradients(batch, losses) if losses else self._backward(batch)
        gradients = (parameter.grad for parameter in self.parameters)
        ranks.all_reduce(gradient for gradient in gradients if gradient is not None)
        return means

    def update(self) -> None:
        """Clips the gradients if `clip_grad` is set, and takes the optimizer's step."""
        self.optimization.clip_gradients()
        self.optimizer.step()
