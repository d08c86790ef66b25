"""Measures the latency of a training step and of inference, on random images and weights."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np
import torch

from fastk.batching.feature_cache import FeatureCache
from fastk.batching.loader import BatchLoader
from fastk.common.device import enable_mixed_precision, get_inference_batch_size
from fastk.data.dataset import PreparedSet
from fastk.engine.experiment import Experiment
from fastk.engine.steps import Trainer
from fastk.engine.steps.capture import WARM_UP_PASS_COUNT
from fastk.engine.steps.compilation import restore_blocks
from fastk.engine.steps.training_data import TrainingData
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.faces.inputs import Crop
from fastk.runtime.modalities import PLANES
from fastk.structures import Sample

DOMAIN_COUNT = 3  # the number of training domains in a leave-one-out OCIM protocol
CAPTION = "A person with short hair looks straight at the camera in front of a plain white wall."
TIME_BUDGET_SECONDS = 1.0  # no further round starts after this much measured time
MAX_ROUND_COUNT = 5
GPU_CALLS_PER_ROUND = 10


def measure_seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    """Returns the median duration of `call` in seconds, after a warm-up.

    Args:
        call: The function to time.
        device: The device that it runs on. A GPU is synchronised after each round of calls.
    """
    is_cpu = device.type == "cpu"

    def time_round(call_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(call_count):
            call()
        if not is_cpu:
            torch.accelerator.synchronize()
        return (time.perf_counter() - start_time) / call_count

    time_round(1 if is_cpu else WARM_UP_PASS_COUNT + 2)
    call_count = 1 if is_cpu else GPU_CALLS_PER_ROUND
    durations: list[float] = []
    while len(durations) < MAX_ROUND_COUNT and call_count * sum(durations) < TIME_BUDGET_SECONDS:
        durations.append(time_round(call_count))
    return statistics.median(durations)


def _create_crop(image: np.ndarray) -> Crop:
    """Returns a crop with the same pixels in every named input. A branch resizes them itself."""
    inputs = defaultdict(image.copy, dict.fromkeys(PLANES, image[..., :1]))
    return Crop(lambda: inputs, hash_values(image), Path(), 0, planes=PLANES)


def _generate_random_dataset(image_size: int, has_captions: bool) -> PreparedSet:
    """Returns one spoof and one live noise image per domain."""
    shape = 2 * DOMAIN_COUNT, image_size, image_size, 3
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    samples = [Sample(Path(), i % 2 == 1, domain=f"{i // 2}") for i in range(len(images))]
    crops = [_create_crop(image) for image in images]
    captions = [CAPTION] * len(crops) if has_captions else None
    return PreparedSet(samples, crops, np.arange(len(crops)), [], captions)


def time_model(experiment: Experiment) -> dict[str, float | None]:
    """Times a training step of the last stage, and inference from pixels, in milliseconds.

    Returns:
        `step_ms` (None if nothing trains), `image_ms` for one image alone, and `batched_image_ms`
        for one image of a full batch.
    """
    device = experiment.device
    stage = experiment.stages[-1]
    model = experiment.model.to(device)
    dataset = _generate_random_dataset(model.backbone.input_size, "captions" in model.reads)
    step_ms = None
    if stage.has_steps:
        model.set_trainable(stage.trainable)
        domains = sorted({sample.domain for sample in dataset.samples})
        unlabeled = dataset if "unlabeled" in model.training_reads else None
        data = TrainingData(
            dataset, FeatureCache(model), experiment.views, domains, unlabeled=unlabeled
        )
        steps = range(max(stage.steps or 0, 100))
        step_indices = count()
        trainer = Trainer(data, stage, steps, 0, logging.getLogger(__name__))
        model.train()
        step_ms = 1e3 * measure_seconds_per_call(
            lambda: trainer.step.run(trainer, trainer.load_batch(next(step_indices))), device
        )
    restore_blocks(model)
    loader = BatchLoader(dataset.crops, dataset.captions, FeatureCache(model, stored=False))

    def measure_image_ms(batch_size: int) -> float:
        read_batch = loader.create_reader(np.arange(batch_size)[None] % len(dataset.crops))
        with torch.no_grad(), enable_mixed_precision(device):
            return (
                1e3
                * measure_seconds_per_call(lambda: model.eval()(read_batch(0)), device)
                / batch_size
            )

    return {
        "step_ms": step_ms,
        "image_ms": measure_image_ms(1),
        "batched_image_ms": measure_image_ms(
            get_inference_batch_size(device, through_backbone=True)
        ),
    }
