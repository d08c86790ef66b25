"""Computes the features and scores of the crops that adaptation fits and evaluates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fastk.batching.feature_cache import FeatureCache
from fastk.batching.loader import BatchLoader
from fastk.data.dataset import PreparedSet
from fastk.data.media_files import has_frames
from fastk.errors import UserError
from fastk.runs.saved_run import SavedRun
from fastk.runtime.datasets.tables import read_table
from fastk.structures import Sample

MAX_ANCHOR_COUNT = 128  # source training crops whose scores the fit preserves
MAX_VALIDATION_CROP_COUNT = 256  # source validation crops that measure forgetting


@dataclass(frozen=True)
class EncodedSet:
    """A prepared set with the features, [crops, D], and the scores, [crops], of its crops."""

    prepared: PreparedSet
    features: np.ndarray
    scores: np.ndarray

    @property
    def is_live(self) -> np.ndarray:
        """The label of each crop."""
        return np.array([sample.live for sample in self.prepared.samples])[
            self.prepared.sample_indices
        ]

    def pool_scores(self, offsets: np.ndarray | float = 0) -> np.ndarray:
        """Returns the score of each sample, after adding `offsets` to the crops' scores."""
        return self.prepared.pool_scores(self.scores + offsets)


def encode_set(prepared: PreparedSet, cache: FeatureCache) -> EncodedSet:
    features, scores = BatchLoader(prepared.crops, prepared.captions, cache).encode_crops()
    return EncodedSet(prepared, features, scores.astype(float))


def count_max_crops(run: SavedRun, samples: Sequence[Sample]) -> np.ndarray:
    """Returns the maximum crop count of each sample: `frames.count` for a video, otherwise 1."""
    is_video = [has_frames(sample.path) and sample.position is None for sample in samples]
    return np.where(is_video, run.frames.count, 1)


def rank_within_class(is_live: np.ndarray) -> np.ndarray:
    """Returns each element's 1-based position among the elements of its class."""
    return np.where(is_live, is_live.cumsum(), (~is_live).cumsum())


def _shuffle_balanced(samples: Sequence[Sample]) -> list[int]:
    """Returns a seeded permutation of the indices of `samples` in which the classes alternate."""
    order = np.random.default_rng(0).permutation(len(samples))
    is_live = np.array([samples[index].live for index in order], bool)
    return order[np.argsort(rank_within_class(is_live), kind="stable")].tolist()


def _read_out_of_fold_scores(train: Sequence[Sample], score_file: Path) -> np.ndarray:
    table = read_table(score_file, ("path", "score"))
    stored_names = [Path(path).name for path in table.get_column("path")]
    if stored_names != [sample.path.name for sample in train]:
        raise UserError("It has changed since the run.")
    return np.array(table.get_column("score"), float)


def encode_source_data(
    run: SavedRun, cache: FeatureCache, score_file: Path | None
) -> tuple[np.ndarray, EncodedSet | None]:
    """Encodes a subset of the data that `run` was trained and validated on.

    Args:
        run: The source run.
        cache: The feature cache of its model.
        score_file: The validation scores of the original training run. A cross-validated model
            was trained on its validation data, so these out-of-fold scores replace the model's.

    Returns:
        The anchors' features, [M, D], and the validation subset, or None if there is none.
    """
    train = run.partition.splits["train"]
    train_order = _shuffle_balanced(train)
    if run.partition.validation.kind == "cross_validation" and score_file:
        out_of_fold_scores = _read_out_of_fold_scores(train, score_file)
        anchor_count = min(MAX_ANCHOR_COUNT, len(train) // 2)
        validation = train
        validation_order = train_order[anchor_count:]
    else:
        out_of_fold_scores = None
        anchor_count = MAX_ANCHOR_COUNT
        validation = run.partition.splits.get("validation", [])
        validation_order = _shuffle_balanced(validation)
    first_frames = [replace(train[index], position=0) for index in train_order[:anchor_count]]
    anchors = encode_set(run.prepare_samples(first_frames), cache).features
    if all(sample.live for sample in validation):  # none, or those of a one-class run
        return anchors, None

    crop_counts = count_max_crops(run, [validation[index] for index in validation_order])
    sample_count = int((crop_counts.cumsum() <= MAX_VALIDATION_CROP_COUNT).sum())
    indices = sorted(validation_order[: max(2, sample_count)])
    encoded = encode_set(run.prepare_samples([validation[index] for index in indices]), cache)
    if out_of_fold_scores is not None:
        # The stored scores predate any correction from an earlier adaptation.
        layer = run.model.ensure_correction()
        offsets = encoded.features @ layer.weight[0].detach().cpu().numpy() + layer.bias.item()
        crop_scores = out_of_fold_scores[indices][encoded.prepared.sample_indices]
        encoded = replace(encoded, scores=crop_scores + offsets)
    return anchors, encoded
