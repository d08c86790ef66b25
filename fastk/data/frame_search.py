"""Searches a video for the frames nearest to the requested ones that show a face."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fastk.data.media_files import Media
from fastk.runtime.media.images import UnreadableError

DENSE_SEARCH_RADIUS = 16  # every frame within this distance of a requested one is searched
SPARSE_SEARCH_COUNT = 256  # evenly spaced frames of the video, searched beyond that radius


def _find_nearest_face_frame[T](
    media: Media,
    index: int,
    results: dict[int, T | None],
    crop_frame: Callable[[np.ndarray], T | None],
) -> int:
    """Returns the frame nearest to `index` that has a face, or the nearest frame if none has.

    A tie goes to the earlier frame. `results` memoises `crop_frame` by frame index. Far from
    `index`, only evenly spaced frames are searched, which bounds the number of detections.
    """
    if not (length := len(media)):
        raise UnreadableError("it holds no frame")
    index = min(index, length - 1)
    stride = math.ceil(length / SPARSE_SEARCH_COUNT)
    radius = 2
    while True:  # a video decodes forwards only, so the search uses windows of growing radius
        span = range(max(0, index - radius), min(length, index + radius + 1))
        window = [i for i in span if abs(i - index) <= DENSE_SEARCH_RADIUS or i % stride == 0]
        previous_match = None  # to bound memory, only the last match before `index` is retained
        for i, image in media.read_frames(set(window) - results.keys()):
            results[i] = crop_frame(image)
            if results[i]:
                if i >= index:
                    break
                if previous_match is not None:
                    del results[previous_match]
                previous_match = i
        matches = [i for i in window if results.get(i)]
        if matches or len(span) == length:
            return min(matches, key=lambda i: abs(i - index), default=index)
        radius *= 4


def crop_nearest_faces[T](
    media: Media, indices: Sequence[int], crop_frame: Callable[[np.ndarray], T | None]
) -> list[tuple[int, T | None]]:
    """For each of `indices`, returns the index and crops of the nearest frame with a face."""
    results = {index: crop_frame(image) for index, image in media.read_frames(set(indices))}
    nearest_indices = [
        index if results.get(index) else _find_nearest_face_frame(media, index, results, crop_frame)
        for index in indices
    ]
    return [(index, results[index]) for index in nearest_indices]
