"""Presents each target to a test-time adapter, in a fixed order and without labels."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastk.batching.feature_cache import FeatureCache
from fastk.batching.loader import BatchLoader
from fastk.data.dataset import PreparedSet
from fastk.errors import UserError
from fastk.models.fas_model import FASModel


def describe_adaptation(adapter: Any) -> str:
    """Returns the note that declares `adapter` and its order of samples in the results."""
    return (
        f"The target's scores use test-time adaptation by {type(adapter).__name__}, which starts "
        f"again for each target and checkpoint. It reads crops in batches of at most "
        f"{adapter.batch_size}, sorted by a hash of their pixels and order_seed="
        f"{adapter.order_seed}. The saved model and its threshold are not adapted, so `fastk test` "
        "gives the metrics without adaptation."
    )


class AdaptingScorer:
    """Scores the target split as a `BatchLoader` does, through a test-time adapter.

    Args:
        adapter: A member of `TEST_TIME_ADAPTERS`.
        model: The model to start from. It is not changed.
        target: The split's crops and captions.
        domains: The domains that are adapted to separately. If empty, the split is one stream.
    """

    def __init__(
        self, adapter: Any, model: FASModel, target: PreparedSet, domains: Sequence[str]
    ) -> None:
        self.adapter = adapter
        self.model = model
        self._target = target
        rows = target.shuffle_rows(adapter.order_seed)
        crop_domains = np.array([sample.domain for sample in target.samples])[target.sample_indices]
        self._streams = [rows[crop_domains[rows] == domain] for domain in domains] or [rows]

    def _score_stream(self, loader: BatchLoader, rows: np.ndarray) -> Tensor:
        """Returns the scores of the crops at `rows`, in that order."""
        # Batches of nearly equal size, since a small last batch has unreliable statistics.
        parts = np.array_split(rows, ceil(len(rows) / self.adapter.batch_size))
        read_batch = loader.create_reader(
            np.array([np.resize(part, len(parts[0])) for part in parts])
        )
        batches = (read_batch(index).select(slice(len(part))) for index, part in enumerate(parts))
        scores = torch.cat([*self.adapter.score_batches(self.model.eval(), batches)]).detach()
        if not scores.isfinite().all():
            raise UserError(
                "A score is not finite under test-time adaptation. Lower "
                "protocol.test_time_adaptation.lr, or train_cfg.optimizer.lr."
            )
        return scores

    def compute_scores(self, rank: int = 0, world_size: int = 1) -> Tensor:
        """Returns the scores [N]. A stream that is not assigned to process `rank` has score 0."""
        cache = FeatureCache(self.model, stored=False)  # frozen layers adapt too
        loader = BatchLoader(self._target.crops, self._target.captions, cache)
        scores = torch.zeros(loader.count, device=loader.device)
        with torch.compiler.set_stance("force_eager"):  # other weights would force a recompilation
            for rows in self._streams[rank::world_size]:
                scores[rows] = self._score_stream(loader, rows)
        return scores
