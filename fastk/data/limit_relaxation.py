"""Lowers a quality limit where both classes of the training data are commonly below it.

A limit excludes captures on which the model is unreliable. Both classes are required, because
live captures alone do not show that attacks below the limit are rejected. Outliers are ignored,
because they are not typical of the camera.
"""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
from more_itertools import map_reduce

from fastk.data.dataset import PreparedSet
from fastk.data.splits.holdout import assign_groups
from fastk.runtime.faces.quality import MEASURES, Limits
from fastk.structures import Note, Sample

# Unless over half of a class is below a limit, this count and this fraction of it must be.
MIN_CLIP_COUNT = 5
MIN_FRACTION = 0.2
MIN_DOMAIN_FILE_COUNT = 20  # of each class, for a domain to lower a limit by itself
OUTLIER_MADS = 4.5  # median absolute deviations; three standard deviations of a normal variable
MARGIN = 0.1  # a lowered limit lies this fraction under the lowest inlier


def compute_file_quality(data: PreparedSet) -> dict[str, np.ndarray]:
    """Returns, by measure, each sample's median over its crops; NaN for one with no face."""
    medians = np.full((len(data.samples), len(MEASURES)), np.nan)
    crops_by_sample = map_reduce(
        zip(data.sample_indices, data.crops, strict=True),
        lambda pair: pair[0],
        lambda pair: pair[1],
    )
    for sample_index, crops in crops_by_sample.items():
        medians[sample_index] = np.median([crop.load_input("quality") for crop in crops], axis=0)
    return dict(zip(MEASURES, medians.T, strict=True))


def find_files_within_limits(data: PreparedSet, limits: Limits) -> np.ndarray:
    """Returns a mask [sample count] of the samples of `data` that are below none of `limits`."""
    mask = np.ones(len(data.samples), bool)
    if not limits:
        return mask
    for name, values in compute_file_quality(data).items():
        if (limit := limits.get(name)) is not None:
            mask &= ~(values < limit)
    return mask


def _find_lowest_inlier(
    samples: Sequence[Sample], values: np.ndarray, limit: float
) -> float | None:
    """Returns one class's lowest typical value below `limit`, or None if it has only outliers."""
    if (file_fraction := np.mean(values < limit)) < MIN_FRACTION:
        return None
    clips = zip(assign_groups(samples, by_subject=False), values, strict=True)
    medians = map_reduce(clips, lambda pair: pair[0], lambda pair: pair[1], np.median)
    below = np.array([value for value in medians.values() if value < limit])
    fraction = min(file_fraction, len(below) / len(medians))
    if fraction <= 0.5 and (len(below) < MIN_CLIP_COUNT or fraction < MIN_FRACTION):
        return None
    deviations = np.abs(below - np.median(below))
    return float(below[deviations <= OUTLIER_MADS * np.median(deviations)].min())


def _find_common_inlier(
    samples: Sequence[Sample], values: np.ndarray, limit: float, mask: np.ndarray
) -> float | None:
    """Returns the lowest typical value below `limit` that both classes reach within `mask`."""
    live = np.array([sample.live for sample in samples])
    live_inlier, spoof_inlier = (
        _find_lowest_inlier([*compress(samples, selected)], values[selected], limit)
        for selected in (mask & live, mask & ~live)
    )
    return None if live_inlier is None or spoof_inlier is None else max(live_inlier, spoof_inlier)


def _relax_limit(
    name: str, limit: float, samples: Sequence[Sample], values: np.ndarray
) -> tuple[float, str]:
    """Returns the limit and its cause. `samples` all show a face."""
    live = np.array([sample.live for sample in samples])
    domains = np.array([sample.domain for sample in samples])
    # Other cameras' files must not hide that one camera's captures are typically below the limit.
    masks = {"files": np.ones(len(samples), bool)}
    for domain in np.unique(domains):
        mask = domains == domain
        if min((mask & live).sum(), (mask & ~live).sum()) >= MIN_DOMAIN_FILE_COUNT:
            masks[f"files of {domain}"] = mask

    def describe_counts(subset: str) -> str:
        below, mask = values < limit, masks[subset]
        return (
            f"{below[mask & live].sum()} of {(mask & live).sum()} live and "
            f"{below[mask & ~live].sum()} of {(mask & ~live).sum()} spoof {subset} "
            f"are below {limit:g}"
        )

    inliers = {
        subset: inlier
        for subset, mask in masks.items()
        if (inlier := _find_common_inlier(samples, values, limit, mask)) is not None
    }
    if not inliers:
        return limit, (
            f"limits.{name} stays at {limit:g}, so captures below it are retry: "
            f"{describe_counts('files')}, and lowering it takes many clips of both classes. Add "
            "such captures, or set it with --cfg-options."
        )
    subset = min(inliers, key=inliers.__getitem__)
    lowered = inliers[subset] - MARGIN * abs(inliers[subset])
    cause = describe_counts(subset)
    return lowered, f"limits.{name} is lowered from {limit:g} to {lowered:.3g}, because {cause}."


def _describe_admitted_attacks(
    validation: tuple[PreparedSet, np.ndarray] | None, name: str, lowered: float, limit: float
) -> str:
    if validation:
        data, is_accepted = validation
        values = compute_file_quality(data)[name]
        is_attack = np.array([not sample.live for sample in data.samples])
        if (admitted := is_attack & (lowered <= values) & (values < limit)).any():
            return (
                f"Of {admitted.sum()} held-out attacks that it now admits, "
                f"{is_accepted[admitted].sum()} score as live."
            )
    return "No held-out attack measures the effect."


def relax_limits(
    limits: Mapping[str, float] | None,
    train: PreparedSet,
    validation: tuple[PreparedSet, np.ndarray] | None,
) -> tuple[Limits, list[str]]:
    """Lowers the quality limits that are too strict for the training data.

    Args:
        limits: The minimum of each quality measure, or None for no limits.
        train: The data that the model was fitted to.
        validation: Held-out data, and a mask [sample count] of its samples that score as live.

    Returns:
        The new limits, and a note for each limit that a live training file is below.
    """
    if not limits:
        return None, []
    relaxed = dict(limits)
    notes: list[str] = []
    indices_with_face = np.unique(train.sample_indices)
    samples = [train.samples[index] for index in indices_with_face]
    live = np.array([sample.live for sample in samples])
    for name, all_values in compute_file_quality(train).items():
        limit = limits.get(name)
        values = all_values[indices_with_face]
        if limit is None or not (values[live] < limit).any():
            continue
        relaxed[name], text = _relax_limit(name, limit, samples, values)
        if relaxed[name] < limit:
            effect = _describe_admitted_attacks(validation, name, relaxed[name], limit)
            text = Note.from_text("limit_lowered", f"{text} {effect}")
        notes.append(text)
    return relaxed, notes
