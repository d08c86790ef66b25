"""Finds the same image, person or clip in two splits or domains, or with both labels."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter

import numpy as np
from more_itertools import map_reduce

from fastk.audit.findings import Finding, build_findings
from fastk.audit.measures import FINGERPRINT, LEVELS_PER_STD, FileMeasurements
from fastk.data.splits.near_duplicates import find_near_pairs
from fastk.evaluation.origins import factorize
from fastk.runtime.prediction.predictions import get_class_name
from fastk.structures import Sample

# The maximum pixel difference of two thumbnails, in standard deviations. It is a maximum, not a
# mean, because two faces on one background differ only locally. Real frames were within 0.32 of
# their half-size JPEGs, and a replay was at least 0.59 from its source.
MAX_DUPLICATE_DISTANCE = 0.35
PAIR_BATCH_SIZE = 1 << 15  # pairs of thumbnails compared at once

Duplicates = dict[int, tuple[float, int]]  # file index -> (distance, index of its duplicate)
PairFilter = Callable[[np.ndarray, np.ndarray], np.ndarray]  # file indices [N], [N] -> mask [N]


def _encode_values(values: Iterable[Hashable]) -> np.ndarray:
    return factorize(values)[1]


def _find_exact_duplicates(contents: np.ndarray, keys: np.ndarray) -> Duplicates:
    """Finds the files that have the same entry in `contents` as another, but not in `keys`."""
    repeated_files = np.flatnonzero(np.bincount(contents)[contents] > 1).tolist()
    first_files: dict[int, dict[int, int]] = defaultdict(dict)  # by content, then by key
    for file in repeated_files:
        first_files[contents[file]].setdefault(keys[file], file)
    duplicates: Duplicates = {}
    for file in repeated_files:
        for key, other_file in first_files[contents[file]].items():
            if key != keys[file]:
                duplicates[file] = (0, other_file)
                break
    return duplicates


def _iterate_pair_batches(hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for first, second in find_near_pairs(hashes):
        for start in range(0, len(first), PAIR_BATCH_SIZE):
            batch = slice(start, start + PAIR_BATCH_SIZE)
            yield first[batch], second[batch]


def _record_nearest_duplicates(
    duplicates: Duplicates, file_pairs: np.ndarray, distances: np.ndarray
) -> None:
    """Updates `duplicates` for both files of each of `file_pairs` [N, 2], if it is nearer."""
    for (first, second), distance in zip(file_pairs.tolist(), distances.tolist(), strict=True):
        for file, other_file in ((first, second), (second, first)):
            candidate = (distance, other_file)
            duplicates[file] = min(duplicates.get(file, candidate), candidate)


def _find_near_duplicates(
    files: Sequence[FileMeasurements], pair_filters: Sequence[PairFilter]
) -> list[Duplicates]:
    """For each filter, finds the pairs of files that it accepts and that have a similar frame."""
    fingerprints = np.frombuffer(b"".join(file.fingerprints for file in files), FINGERPRINT)
    frame_counts = np.array([len(file.fingerprints) // FINGERPRINT.itemsize for file in files], int)
    # Indices from len(fingerprints) upwards refer to the mirrored frames.
    file_indices = np.tile(np.repeat(np.arange(len(files)), frame_counts), 2)

    def get_thumbnails(indices: np.ndarray) -> np.ndarray:
        thumbnails = fingerprints["thumbnail"][indices % len(fingerprints)].astype(np.int16)
        is_mirrored = indices >= len(fingerprints)
        return np.where(is_mirrored[:, None, None], thumbnails[..., ::-1], thumbnails)

    duplicates_by_filter: list[Duplicates] = [{} for _ in pair_filters]
    unmatched_masks = np.ones((len(pair_filters), len(files)), bool)
    hashes = np.r_[fingerprints["hash"], fingerprints["mirrored"]]
    for first, second in _iterate_pair_batches(hashes):
        first_files, second_files = file_indices[first], file_indices[second]
        # A pair of two mirrored frames repeats the pair of their originals.
        is_new = np.minimum(first, second) < len(fingerprints)
        for pair_filter, duplicates, is_unmatched in zip(
            pair_filters, duplicates_by_filter, unmatched_masks, strict=True
        ):
            has_unmatched = is_unmatched[first_files] | is_unmatched[second_files]
            rows = np.flatnonzero(is_new & has_unmatched & pair_filter(first_files, second_files))
            differences = get_thumbnails(first[rows]) - get_thumbnails(second[rows])
            distances = np.abs(differences).max(axis=(1, 2)) / LEVELS_PER_STD
            is_duplicate = distances <= MAX_DUPLICATE_DISTANCE
            file_pairs = np.c_[first_files, second_files][rows[is_duplicate]]
            _record_nearest_duplicates(duplicates, file_pairs, distances[is_duplicate])
            is_unmatched[file_pairs] = False
    return duplicates_by_filter


def _build_duplicate_finding(
    check: str, files: Sequence[FileMeasurements], duplicates: Duplicates, message: str
) -> Finding:
    ranked = sorted(
        (distance, min(first, second), max(first, second))
        for first, (distance, second) in duplicates.items()
    )
    index_pairs = dict.fromkeys((first, second) for _, first, second in ranked)
    pairs = [(files[first], files[second]) for first, second in index_pairs]
    paths = [str(file.sample.path) for file in files]
    try:
        root = os.path.commonpath([min(paths), max(paths)]) + os.sep
    except ValueError:  # on two drives
        root = ""

    def format_file(file: FileMeasurements) -> str:
        tags = {"conflicting_label": get_class_name(file.sample.live), "repeat": ""}
        tag = tags.get(check, file.group)
        relative_path = str(file.sample.path).removeprefix(root)
        return f"{relative_path} ({tag})" if tag else relative_path

    cases = [f"{format_file(first)} and {format_file(second)}" for first, second in pairs]
    full_paths = [(str(first.sample.path), str(second.sample.path)) for first, second in pairs]
    level = "note" if check == "repeat" else "warning"
    return Finding(check, level, message, cases, full_paths)


def check_duplicates(files: Sequence[FileMeasurements], group_noun: str) -> list[Finding]:
    """Finds duplicate images. `group_noun` names the groups: "splits" or "domains"."""
    samples = [file.sample for file in files]
    group = _encode_values(file.group for file in files)
    live = _encode_values(sample.live for sample in samples)
    content = _encode_values(file.content for file in files)
    # Similar frames within one clip are expected, so they are not reported.
    clip = _encode_values(
        (sample.domain, sample.live, sample.video or sample.path) for sample in samples
    )
    pair_filters: list[PairFilter] = [
        lambda a, b: (group[a] != group[b]) & (content[a] != content[b]),
        lambda a, b: live[a] != live[b],
        lambda a, b: (group[a] == group[b]) & (live[a] == live[b]) & (clip[a] != clip[b]),
    ]
    cross_group, conflicts, repeats = _find_near_duplicates(files, pair_filters)
    content_in_group = _encode_values(zip(content, group, live, strict=True))
    repeats |= _find_exact_duplicates(content_in_group, np.arange(len(files)))
    conflicts |= _find_exact_duplicates(content, live)

    leak_message = f"is in two {group_noun}. A model would be tested on what it has seen; keep one."
    identical = _find_exact_duplicates(content, group)
    checks = {
        "exact_duplicate": (identical, f"The same file {leak_message}"),
        "near_duplicate": (cross_group, f"The same image {leak_message}"),
        "conflicting_label": (conflicts, "The same image is both live and spoof. Fix the label."),
        "repeat": (repeats, "Files repeat an image, so there is less data than the counts say."),
    }
    return [
        _build_duplicate_finding(check, files, duplicates, message)
        for check, (duplicates, message) in checks.items()
        if duplicates
    ]


def _find_keys_in_multiple_groups[T](members: Iterable[tuple[T, str]]) -> dict[T, str]:
    """From (key, group) pairs, returns each key that has several groups, with their names."""
    groups_by_key = map_reduce(members, itemgetter(0), itemgetter(1), dict.fromkeys)
    return {key: ", ".join(groups) for key, groups in groups_by_key.items() if len(groups) > 1}


def check_shared_identifiers(
    groups: Mapping[str, Sequence[Sample]], group_noun: str
) -> list[Finding]:
    """Finds subjects and clips that are in two groups, and clips that have both labels."""
    members = [(sample, group) for group, samples in groups.items() for sample in samples]
    subjects = _find_keys_in_multiple_groups(
        (sample.subject, group) for sample, group in members if sample.subject
    )
    clips = _find_keys_in_multiple_groups(
        ((sample.domain, sample.live, sample.video), group)
        for sample, group in members
        if sample.video
    )
    mixed = _find_keys_in_multiple_groups(
        ((sample.domain, sample.video), get_class_name(sample.live))
        for sample, _ in members
        if sample.video
    )
    cases = {
        "shared_subject": [
            f"{subject} ({group_names})" for subject, group_names in subjects.items()
        ],
        "shared_clip": [f"{clip} ({group_names})" for (*_, clip), group_names in clips.items()],
        "mixed_clip": [f"{clip} in {domain or 'the data'}" for domain, clip in mixed],
    }
    return build_findings(cases, group_noun)
