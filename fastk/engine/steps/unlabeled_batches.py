"""The split that `protocol.unlabeled` declares, as augmented batches with no labels."""

from collections.abc import Callable

import numpy as np
import torch

from fastk.batching.feature_cache import FeatureCache
from fastk.batching.loader import BatchLoader
from fastk.data.dataset import PreparedSet
from fastk.data.samplers import ShuffledSampler
from fastk.data.views import Views
from fastk.engine.distributed import ranks
from fastk.structures import MODALITIES, Batch

RANDOM_STREAM = 1  # separates these draws from those of the labelled batches


class UnlabeledBatches:
    """Draws every crop once per epoch. The order depends on no label, path or listing order.

    Args:
        prepared: The split's crops and captions.
        cache: The cache of the model's frozen features.
        views: The augmentation pipelines. The labels that they assign are discarded.
    """

    def __init__(self, prepared: PreparedSet, cache: FeatureCache, views: Views) -> None:
        order = prepared.shuffle_rows(0).tolist()
        # A pixel target is a label.
        crops = [prepared.crops[row].select_planes(MODALITIES) for row in order]
        captions = prepared.captions and [prepared.captions[row] for row in order]
        self._views = views
        placeholder_targets = np.zeros((len(crops), 2), np.int64)
        self.loader = BatchLoader(crops, captions, cache, views, placeholder_targets)

    def create_reader(self, batch_size: int, steps: range, seed: int) -> Callable[[int], Batch]:
        """Returns a function from an index into `steps` to this rank's part of that batch."""
        loader = self.loader
        generator = np.random.default_rng([seed, steps.start, RANDOM_STREAM])
        no_labels = np.zeros(loader.count, np.int64)
        sampler_seed = int(generator.integers(2**32))
        rows = ShuffledSampler().sample(no_labels, no_labels, batch_size, steps, sampler_seed)
        view_indices = generator.integers(loader.fixed_views, size=rows.shape)
        read_inputs = loader.create_reader(
            *(
                np.hsplit(indices, ranks.get_world_size())[ranks.get_rank()]
                for indices in (rows, view_indices)
            )
        )

        def read_batch(index: int) -> Batch:
            batch = read_inputs(index)
            if loader.depth:
                return batch
            targets = batch.images.new_zeros(batch.images.shape[1], 2, dtype=torch.int64)
            return self._views.augment_batch(batch, targets)[0]

        return read_batch
