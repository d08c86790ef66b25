"""Holds out validation data, keeping each person or clip in one split."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np

from fastk.cache.keys import hash_code
from fastk.cache.storage import Cache, hash_file_cached
from fastk.data.media_files import has_frames, try_files
from fastk.data.splits.near_duplicates import (
    compute_perceptual_hash,
    find_connected_components,
    make_thumbnail,
)
from fastk.errors import UserError
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.media.images import ImageReader
from fastk.structures import Sample

Group = tuple[str, Hashable]  # the kind of group, and its identifier
Stratum = tuple[str, bool]  # a domain and a class


class TooFewGroupsError(UserError):
    """A class has only one person or clip, so none can be held out."""


def _hash_image_cached(cache: Cache, path: Path) -> int:
    key = hash_file_cached(path)
    if (hex_hash := cache.get_text(key)) is None:
        ((_, image),) = ImageReader(path).read_frames({0})
        hex_hash = f"{compute_perceptual_hash(make_thumbnail(image)):x}"
        cache.put_text(key, hex_hash)
    return int(hex_hash, 16)


def group_near_duplicates(paths: Sequence[Path]) -> dict[Path, int]:
    """Returns a group id for each readable image of `paths`. Near duplicates share an id."""
    cache = Cache("hashes", hash_code(compute_perceptual_hash, ImageReader))
    results = try_files(partial(_hash_image_cached, cache), paths, "Finding near duplicates")
    hashes = {
        path: result for path, result in zip(paths, results, strict=True) if isinstance(result, int)
    }
    group_ids = find_connected_components(np.array(list(hashes.values()), np.uint64))
    return dict(zip(hashes, group_ids.tolist(), strict=True))


def assign_groups(samples: Sequence[Sample], by_subject: bool) -> list[Group]:
    """Returns each sample's group: its subject, else its clip, else its near duplicates."""

    def get_named_group(sample: Sample) -> Group | None:
        if by_subject and sample.subject:
            return "subjects", sample.subject.casefold()
        if sample.video or has_frames(sample.path):
            return "clips", (sample.domain, sample.live, sample.video or sample.path)
        return None

    groups = [get_named_group(sample) for sample in samples]
    ungrouped_paths = [
        sample.path for sample, group in zip(samples, groups, strict=True) if not group
    ]
    duplicate_groups = group_near_duplicates(ungrouped_paths) if ungrouped_paths else {}
    return [
        group or ("near-duplicate groups", duplicate_groups.get(sample.path))
        for sample, group in zip(samples, groups, strict=True)
    ]


def _choose_groups(
    members: Mapping[Group, Sequence[Stratum]],
    fraction: float,
    get_reserved_key: Callable[[Stratum], Hashable],
) -> set[Group]:
    """Chooses groups that contain `fraction` of each class; none if a class cannot be included.

    At least one sample remains for training for each value of `get_reserved_key`.
    """
    # The shuffle is independent of the method and the seed. Domains are then visited round-robin.
    group_counts: Counter[str] = Counter()
    order = []
    for _, group in sorted((hash_values(i), group) for i, group in enumerate(members)):
        domain, _live = members[group][0]
        group_counts[domain] += 1
        order.append((group_counts[domain], group))

    all_strata = [stratum for strata in members.values() for stratum in strata]
    remaining_counts = Counter(map(get_reserved_key, all_strata))
    class_counts = Counter(map(_get_class, all_strata))
    deficits = {live: fraction * count for live, count in class_counts.items()}
    chosen = set()
    for _, group in sorted(order, key=itemgetter(0)):
        classes = Counter(map(_get_class, members[group]))
        if any(deficits[live] > 0 for live in classes):
            group_key_counts = Counter(map(get_reserved_key, members[group]))
            if all(remaining_counts[kind] > count for kind, count in group_key_counts.items()):
                chosen.add(group)
                remaining_counts.subtract(group_key_counts)
                for live, count in classes.items():
                    deficits[live] -= count
    chosen_classes = {live for group in chosen for _, live in members[group]}
    return chosen if chosen_classes == class_counts.keys() else set()


def _get_class(stratum: Stratum) -> bool:
    return stratum[1]


def split_holdout(
    samples: Sequence[Sample], fraction: float
) -> tuple[list[Sample], list[Sample], str]:
    """Returns training samples, validation samples, and the kind of group that was held out."""
    for by_subject in (True, False):
        groups = assign_groups(samples, by_subject)
        members = defaultdict(list)
        for sample, group in zip(samples, groups, strict=True):
            members[group].append((sample.domain, sample.live))
        # Keep both classes of every domain in training. If a domain has one person, that fails.
        chosen = _choose_groups(members, fraction, lambda stratum: stratum)
        if not chosen:
            chosen = _choose_groups(members, fraction, _get_class)
        if chosen:
            return (
                [
                    sample
                    for sample, group in zip(samples, groups, strict=True)
                    if group not in chosen
                ],
                [sample for sample, group in zip(samples, groups, strict=True) if group in chosen],
                "held-out " + " and ".join(sorted({kind for kind, _ in chosen})),
            )
    raise TooFewGroupsError(
        "No validation data can be held out: each class needs at least two subjects, clips or "
        "images that do not look alike. Add captures or a dev split, or train without "
        "validation: --cfg-options protocol.validation=None"
    )
