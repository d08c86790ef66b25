"""Opens a saved model with a few of its samples, for inspection."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import numpy as np
import torch
from more_itertools import interleave_longest, map_reduce, take
from torch import Tensor

from fastk.batching.feature_cache import FeatureCache
from fastk.batching.loader import BatchLoader
from fastk.cache.storage import hash_file_cached
from fastk.data.dataset import PreparedSet
from fastk.data.views import to_float
from fastk.reporting.runs import RunRecord
from fastk.runs.saved_run import SavedRun
from fastk.structures import Sample


def select_balanced(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Selects `count` samples deterministically, balanced over classes, domains and attacks."""
    shuffled = Random(0).sample(samples, len(samples))
    groups = map_reduce(shuffled, lambda sample: (sample.live, sample.domain, sample.attack))
    groups_by_class: dict[bool, list[list[Sample]]] = {False: [], True: []}
    for (live, _, _), group in sorted(groups.items()):
        groups_by_class[live].append(group)
    classes = [interleave_longest(*class_groups) for class_groups in groups_by_class.values()]
    return take(count, interleave_longest(*classes))


class RunInspector:
    """A run's model and data. Frozen layers stay frozen, so that cached features can be used."""

    def __init__(self, run: RunRecord, overrides: Mapping[str, Any]) -> None:
        self.saved = SavedRun(run.path, overrides)
        self.model = self.saved.model

    def select_samples(self, count: int, *splits: str) -> list[Sample]:
        """Selects `count` samples from the first of `splits` that the run has."""
        run_splits = self.saved.partition.splits
        split = next((split for split in splits if split in run_splits), "")
        samples = run_splits.get(split, [])
        # The run excluded test files that are copies of source files.
        if excluded_digests := {*self.saved.results["data"].get(split, {}).get("copies", ())}:
            samples = [
                sample
                for sample in samples
                if not sample.path.is_file()
                or hash_file_cached(sample.path) not in excluded_digests
            ]
        return select_balanced(samples, count)

    def prepare_samples(self, samples: Sequence[Sample], captions: bool = True) -> PreparedSet:
        """Crops the samples, and keeps one crop of each that shows a face."""
        prepared = self.saved.prepare_samples(samples, captions=captions)
        return prepared.select_crops(np.unique(prepared.sample_indices, return_index=True)[1])

    def create_loader(self, prepared: PreparedSet) -> BatchLoader:
        """Returns the crops as batches for the model."""
        return BatchLoader(prepared.crops, prepared.captions, FeatureCache(self.model))

    def stack_images(self, prepared: PreparedSet) -> Tensor:
        """Returns the crops as [N, 3, H, W] in 0..1, on the model's device."""
        pixels = torch.from_numpy(np.stack([crop.image for crop in prepared.crops]))
        return to_float(pixels.to(self.saved.device))
