"""Subsamples a dataset that ships each clip as numbered images."""

from more_itertools import map_reduce

from fastk.errors import UserError
from fastk.structures import Sample


def validate_frame_count(frames: object, title: str) -> None:
    """Raises unless `frames`, an option of the dataset `title`, is a positive integer or None."""
    if frames is not None and not (isinstance(frames, int) and frames > 0):
        raise UserError(f"{title}'s `frames` is a number above 0, or None; not {frames!r}.")


def select_clip_frames(samples: list[Sample], count: int) -> list[Sample]:
    """Returns `count` evenly spaced frames of each clip. A file's stem is its frame number."""
    in_frame_order = sorted(samples, key=lambda sample: int(sample.path.stem))
    clips = map_reduce(in_frame_order, lambda sample: sample.video)
    return [
        clip[index]
        for _, clip in sorted(clips.items())
        for index in sorted({i * len(clip) // count for i in range(count)})
    ]
