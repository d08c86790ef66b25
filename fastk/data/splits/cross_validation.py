"""Assigns training samples to folds, keeping each camera, person or clip in one fold."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from fastk.data.splits.holdout import assign_groups
from fastk.errors import UserError
from fastk.runtime.common.progress import suppress_warnings
from fastk.structures import Sample

MIN_DOMAIN_COUNT = 3  # with two, each fold's model would be trained on a single domain


def _iterate_groupings(samples: Sequence[Sample]) -> Iterator[Sequence[tuple[str, Hashable]]]:
    """Yields the ways to group the samples, from the strictest to the weakest."""
    if len({sample.domain for sample in samples}) >= MIN_DOMAIN_COUNT:
        yield [("domains", sample.domain) for sample in samples]
    yield assign_groups(samples, by_subject=True)
    yield assign_groups(samples, by_subject=False)


def _split_stratified(
    groups: Sequence[Hashable], live: np.ndarray, max_fold_count: int
) -> np.ndarray:
    from sklearn.model_selection import StratifiedGroupKFold  # slow to import

    group_indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}
    folds = np.zeros(len(live), int)
    fold_count = min(max_fold_count, len(group_indices), int(np.bincount(live).max()))
    if fold_count > 1:
        group_ids = [group_indices[group] for group in groups]
        with suppress_warnings():  # it warns of a class with fewer samples than there are folds
            splits = list(StratifiedGroupKFold(fold_count).split(live, live, group_ids))
        for fold, (_, held_out_rows) in enumerate(splits):
            folds[held_out_rows] = fold
    return np.unique(folds, return_inverse=True)[1]


def assign_folds(samples: Sequence[Sample], max_fold_count: int) -> tuple[np.ndarray, str]:
    """Returns each sample's fold index, [sample count], and the kind of group kept in one fold.

    There are at most `max_fold_count` folds. Without any one of them, both classes remain.
    """
    live = np.array([sample.live for sample in samples])
    for groups in _iterate_groupings(samples):
        folds = _split_stratified(groups, live, max_fold_count)
        if all(len({*folds[live == label]}) > 1 for label in (True, False)):
            return folds, " and ".join(sorted({kind for kind, _ in groups}))
    raise UserError(
        "The data cannot be cross-validated: each class needs a face in at least two subjects, "
        "clips or images that do not look alike. Add captures."
    )
