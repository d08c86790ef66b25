"""Checks that the splits of a protocol do not overlap."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations

from fastk.errors import UserError
from fastk.structures import Sample

Splits = Mapping[str, Sequence[Sample]]


def reject_shared_videos(splits: Splits) -> None:
    """Raises if a file, or the frames of one video, are in two splits."""
    splits_by_key: dict[Hashable, str] = {}
    for split, samples in splits.items():
        for sample in samples:
            if (other_split := splits_by_key.setdefault(sample.path, split)) != split:
                raise UserError(
                    f"{sample.path} is in both the {other_split} and the {split} data, which "
                    "would make the metrics optimistic. List it in one dataset only."
                )
            video = sample.domain, sample.live, sample.video
            if sample.video and (other_split := splits_by_key.setdefault(video, split)) != split:
                raise UserError(
                    f"Video '{sample.video}' is in both the {other_split} and the {split} data, "
                    "which would make the metrics optimistic. Give all its frames one split and "
                    "one subject."
                )


def check_shared_subjects(splits: Splits, allowed: bool) -> list[str]:
    """Returns a note for each pair of splits with subjects in common. Raises if not `allowed`."""
    subjects = {
        split: {sample.subject for sample in samples} - {""} for split, samples in splits.items()
    }
    notes = [
        f"{len(shared)} subjects, such as '{min(shared)}', are in both the {first} and the "
        f"{second} data."
        for first, second in combinations(subjects, 2)
        if (shared := subjects[first] & subjects[second])
    ]
    if notes and not allowed:
        raise UserError(
            f"{notes[0]} This protocol forbids that. Give each subject one split, or set "
            "protocol.shared_subjects=True."
        )
    return notes
