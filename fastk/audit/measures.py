"""Measures the properties of each file that the audit needs, and caches them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fastk.cache.keys import hash_code
from fastk.cache.storage import Cache, hash_file_cached
from fastk.data.detectors import open_detector_cache
from fastk.data.media_files import Media, has_frames, open_media, try_files
from fastk.data.planes import read_planes
from fastk.data.splits.near_duplicates import compute_perceptual_hash, make_thumbnail
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.faces.detectors import FaceFinder
from fastk.runtime.faces.geometry import trim_black_borders
from fastk.runtime.faces.planes import FaceRegion, check_plane_shape, select_face_values
from fastk.runtime.media.images import ImageReader, UnreadableError
from fastk.runtime.media.opening import try_file
from fastk.runtime.media.planes import open_plane
from fastk.runtime.media.video import VideoReader
from fastk.runtime.modalities import DEPTH
from fastk.structures import PlaneSource, Sample

FRAME_COUNT = 5  # measured in each video, evenly spaced
MIN_STD = 2  # in grey levels; frames below it are blank, and would all match one another
BLACK_LEVEL = 32  # darker pixels get less weight
LEVELS_PER_STD = 32  # quantisation steps per standard deviation, in a fingerprint's thumbnail
FINGERPRINT = np.dtype([("hash", "u8"), ("mirrored", "u8"), ("thumbnail", np.int8, (16, 16))])


@dataclass(frozen=True, slots=True)
class FileMeasurements:
    """The measurements of one file."""

    group: str  # the split or domain that is compared with the others
    sample: Sample
    content: str  # the file's digest
    fingerprints: bytes  # a FINGERPRINT for each frame that is not blank
    width: float
    height: float
    length: float  # in frames; NaN for an image
    face_size: float  # the largest face's size in pixels; 0 with no face, NaN without detection
    brightness: float  # of the face, or else of the whole image
    distance: float  # the face's median raw depth; NaN with no depth


def _compute_fingerprint(image: np.ndarray) -> bytes:
    if (grey := make_thumbnail(image)).std() < MIN_STD:
        return b""
    pixels = cv2.resize(grey, (16, 16), interpolation=cv2.INTER_AREA)
    # Black bars and masks are down-weighted: they would dominate the standard deviation, and the
    # content of all such images would then be quantised to similar values.
    weights = np.minimum(grey / BLACK_LEVEL, 1) ** 2
    mean = np.average(grey, weights=weights)
    std = max(math.sqrt(np.average((grey - mean) ** 2, weights=weights)), MIN_STD)
    pixels = np.clip(np.round(LEVELS_PER_STD * (pixels - mean) / std), -127, 127)
    hashes = compute_perceptual_hash(grey), compute_perceptual_hash(cv2.flip(grey, 1))
    return np.array((*hashes, pixels), FINGERPRINT).tobytes()


def _measure_face(
    image: np.ndarray, finder: FaceFinder | None
) -> tuple[np.ndarray | None, float, float]:
    """Returns the largest face's box, if there is one, and its size and brightness."""
    box = None
    size = math.nan if finder is None else 0.0
    if finder and (faces := finder(image)):
        box = faces[0].box
        left, top, right, bottom = np.maximum(0, np.r_[box[:2], box[:2] + box[2:]]).astype(int)
        face_region = image[top:bottom, left:right]
        size = math.sqrt(box[2:].prod())
        if face_region.size:
            image = face_region
    return box, size, cv2.mean(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0]


def _measure_distance(
    depth: PlaneSource,
    media: Media,
    frame_shape: tuple[int, ...],
    boxes: Mapping[int, np.ndarray | None],
) -> float:
    """Returns the median raw depth of the faces at `boxes`, by frame; NaN if it has only holes."""
    medians = []
    for index, plane in read_planes(depth, media, boxes.keys()).items():
        if depth.registered:
            check_plane_shape(plane.shape, frame_shape)
        shape = frame_shape if depth.registered else plane.shape
        region = FaceRegion.from_window(shape, (slice(0, shape[0]), slice(0, shape[1])), size=1)
        if (box := boxes[index]) is not None and depth.registered:
            region = replace(region, box=box)
        if (values := select_face_values(plane, region)).size:
            medians.append(np.median(values))
    return float(np.median(medians)) if medians else math.nan


def _process_depth[T](process: Callable[[Path], T], depth: PlaneSource) -> T:
    """Returns `process(depth.path)`. An error makes the sample unreadable, and names the file."""
    if isinstance(result := try_file(process, depth.path), UnreadableError):
        raise UnreadableError(f"its depth cannot be used. {result}")
    return result


def _measure_file(
    path: Path, finder: FaceFinder | None, framing: str, depth: PlaneSource | None
) -> dict[str, np.ndarray]:
    media = open_media(path)
    length = len(media)
    frame_indices = {(2 * i + 1) * length // (2 * FRAME_COUNT) for i in range(FRAME_COUNT)}
    fingerprints = b""
    frame_statistics = []  # (face size, brightness)
    boxes = {}
    for index, image in media.read_frames(frame_indices):
        cropped = trim_black_borders(image, size=128) if framing == "masked" else image
        fingerprints += _compute_fingerprint(cropped)
        boxes[index], *statistics = _measure_face(cropped, finder if framing == "scene" else None)
        frame_statistics.append(statistics)
    if not frame_statistics:
        raise UnreadableError("it holds no frame")
    with_face = [(size, brightness) for size, brightness in frame_statistics if size > 0]
    face_size, brightness = np.median(with_face or frame_statistics, axis=0)
    height, width = image.shape[:2]
    frame_count = length if has_frames(path) else math.nan
    distance = math.nan
    if depth:
        distance = _process_depth(
            lambda _: _measure_distance(depth, media, (height, width), boxes), depth
        )
    values = width, height, frame_count, face_size, brightness, distance
    return {"prints": np.frombuffer(fingerprints, np.uint8), "values": np.array(values, np.float64)}


def measure_groups(
    groups: Mapping[str, Sequence[Sample]], finder: FaceFinder | None
) -> tuple[list[FileMeasurements], list[str]]:
    """Returns the measurements of each group's readable files, and an error for each other file.

    Args:
        groups: The samples of each split or domain, by name.
        finder: The face detector, or None to skip face detection.
    """
    members = {
        (group, sample.path): sample for group, samples in groups.items() for sample in samples
    }
    framings = {
        sample.path: sample.shipped.framing for sample in members.values() if sample.shipped
    }
    depths = {
        sample.path: plane
        for sample in members.values()
        for plane in sample.planes
        if plane.name == DEPTH
    }
    code_digest = hash_code(
        _measure_file,
        ImageReader,
        VideoReader,
        make_thumbnail,
        trim_black_borders,
        read_planes,
        open_plane,
        select_face_values,
    )
    cache = (
        open_detector_cache(finder, "audit", code_digest) if finder else Cache("audit", code_digest)
    )

    def measure_cached(path: Path) -> tuple[Any, ...]:
        content = hash_file_cached(path)
        framing = framings.get(path, "scene")
        depth = depths.get(path)
        depth_key = depth and [
            _process_depth(hash_file_cached, depth),
            depth.channel,
            depth.registered,
        ]
        key = hash_values(content, framing, depth_key)
        if (entry := cache.get(key)) is None:
            entry = _measure_file(path, finder, framing, depth)
            cache.put(key, **entry)
        return content, entry["prints"].tobytes(), *entry["values"].tolist()

    paths = list(dict.fromkeys(path for _, path in members))
    results = dict(zip(paths, try_files(measure_cached, paths, "Measuring"), strict=True))
    measured = [
        FileMeasurements(group, sample, *values)
        for (group, path), sample in members.items()
        if isinstance(values := results[path], tuple)
    ]
    errors = [str(result) for result in results.values() if isinstance(result, UnreadableError)]
    return measured, errors
