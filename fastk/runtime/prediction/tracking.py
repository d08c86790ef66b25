"""Tracks faces across frames by their position and size."""

from collections.abc import Sequence
from itertools import product
from math import dist, sqrt

from fastk.runtime.prediction.predictions import Box

MAX_SIZE_RATIO = 2  # between the boxes of one face in consecutive frames


def _compute_distance(first: Box, second: Box) -> float:
    """Returns the distance of the centres in face sides, or 1 if the sizes differ too much."""
    centers = [(x + width / 2, y + height / 2) for x, y, width, height in (first, second)]
    small, large = sorted(sqrt(width * height) for *_, width, height in (first, second))
    return 1 if large > MAX_SIZE_RATIO * small else dist(*centers) / large


def match_boxes(tracked: Sequence[Box], detected: Sequence[Box]) -> dict[int, int]:
    """Maps indices of `detected` to the indices of the same faces in `tracked`, nearest first."""
    candidates = sorted(
        (_compute_distance(tracked[track_index], detected[index]), track_index, index)
        for track_index, index in product(range(len(tracked)), range(len(detected)))
    )
    matches, unmatched = {}, set(range(len(tracked)))
    for distance, track_index, index in candidates:
        if distance < 1 and track_index in unmatched and index not in matches:
            matches[index] = track_index
            unmatched.remove(track_index)
    return matches


def build_tracks(boxes: Sequence[Box], frames: Sequence[Sequence[int]]) -> list[list[int]]:
    """Returns the indices into `boxes` of each face. `frames` holds each frame's, in order."""
    tracks: list[list[int]] = []
    for indices in frames:
        last_boxes = [boxes[track[-1]] for track in tracks]
        matches = match_boxes(last_boxes, [boxes[index] for index in indices])
        for position, index in enumerate(indices):
            if position in matches:
                tracks[matches[position]].append(index)
            else:
                tracks.append([index])
    return tracks
