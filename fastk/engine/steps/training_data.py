"""The training split as labelled, augmented batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import ceil

import numpy as np
import torch

from fastk.batching.feature_cache import FeatureCache
from fastk.batching.loader import BatchLoader
from fastk.common.device import get_inference_batch_size
from fastk.common.randomness import fork_rng
from fastk.data.dataset import PreparedSet
from fastk.data.views import Views
from fastk.engine.steps.unlabeled_batches import UnlabeledBatches
from fastk.structures import ATTACKS, Batch, Sample

CACHED_BATCH_SIZE = 512  # for batches of cached features, which skip the backbone


def list_attack_names(samples: Sequence[Sample]) -> tuple[str, ...]:
    """Returns `ATTACKS`, then the other species of `samples` in alphabetical order."""
    return tuple(dict.fromkeys([*ATTACKS, *sorted({sample.attack for sample in samples})]))


class TrainingData:
    """Reads labelled, augmented batches of the training split.

    Args:
        prepared: The split's crops and captions.
        cache: The cache of the model's frozen features.
        views: The augmentation pipelines.
        domain_names: The training domains, in the order of their indices.
        attack_names: The species, in the order of their indices. By default, those of `prepared`.
        unlabeled: The split that `protocol.unlabeled` declares.

    Attributes:
        unlabeled: The reader of that split, or None.
        labels, attacks, domains: Integer arrays of shape (crops,), encoded as in a `Batch`.
    """

    def __init__(
        self,
        prepared: PreparedSet,
        cache: FeatureCache,
        views: Views,
        domain_names: Sequence[str],
        attack_names: Sequence[str] = (),
        unlabeled: PreparedSet | None = None,
    ) -> None:
        samples = [prepared.samples[owner] for owner in prepared.sample_indices]
        self.views = views
        self.domain_names = domain_names
        self.attack_names = tuple(attack_names or list_attack_names(samples))
        attack_indices = {name: index for index, name in enumerate(self.attack_names)}
        domain_indices = {name: index for index, name in enumerate(domain_names)}
        self._annotations = np.array(  # (crops, 3)
            [
                (sample.live, attack_indices[sample.attack], domain_indices[sample.domain])
                for sample in samples
            ]
        )
        self.labels, self.attacks, self.domains = self._annotations.T
        targets = self._annotations[:, :2]
        self.loader = BatchLoader(prepared.crops, prepared.captions, cache, views, targets)
        self.unlabeled = UnlabeledBatches(unlabeled, cache, views) if unlabeled else None

    def create_reader(
        self, crop_indices: np.ndarray, view_indices: np.ndarray, first_step: int = 0
    ) -> Callable[[int], Batch]:
        """Returns a function from a row index to that row's batch.

        Args:
            crop_indices: The crops of each batch, of shape (batches, batch size).
            view_indices: The fixed view of each of those crops, of the same shape.
            first_step: The `step` of the batch in row 0.
        """
        loader = self.loader
        read_inputs = loader.create_reader(crop_indices, view_indices)
        annotations = torch.from_numpy(self._annotations[crop_indices]).to(loader.device)
        steps = torch.arange(first_step, first_step + len(crop_indices), device=loader.device)
        read_cached_targets = None
        if loader.depth and self.views.relabels:
            cache_rows = crop_indices * loader.fixed_views + view_indices
            read_cached_targets = loader.targets.create_reader(cache_rows)

        def read_batch(index: int) -> Batch:
            batch = read_inputs(index)
            batch_annotations = annotations[index].clone()
            crop_targets = batch_annotations[:, :2]
            # `targets` has shape (views, batch size, 2): each image's label and attack.
            if read_cached_targets:
                targets = read_cached_targets(index).transpose(0, 1)
            elif loader.depth:
                targets = crop_targets.expand(len(batch.images), -1, -1)
            else:
                batch, targets = self.views.augment_batch(batch, crop_targets)
            labels, attacks = (column.contiguous() for column in targets.unbind(-1))
            return replace(
                batch,
                labels=labels[0],
                attacks=attacks[0],
                view_labels=labels,
                domains=batch_annotations[:, 2],
                step=steps[index],
                attack_names=self.attack_names,
            )

        return read_batch

    def every_batch(self) -> Iterator[Batch]:
        """Yields each crop once in each of its fixed views. Every call yields the same batches."""
        loader = self.loader
        row_count = loader.images.count
        if loader.depth == len(loader.model.backbone.segments):
            max_batch_size = CACHED_BATCH_SIZE
        else:
            max_batch_size = get_inference_batch_size(loader.device, True)
        batch_size = min(row_count, max_batch_size)
        batch_count = ceil(row_count / batch_size)
        # The last batch is padded with the last row, and the padding is removed after reading.
        rows = np.arange(batch_count * batch_size).clip(max=row_count - 1)
        crop_indices, view_indices = np.divmod(rows.reshape(-1, batch_size), loader.fixed_views)
        read_batch = self.create_reader(crop_indices, view_indices)
        for index in range(batch_count):
            with fork_rng(index):
                batch = read_batch(index)
            yield batch.select(slice(row_count - index * batch_size))
