"""Opens a dataset's files, and processes many of them in parallel."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
from more_itertools import chunked

from fastk.data.hdf5 import Hdf5Reader
from fastk.data.npz import NpzReader
from fastk.runtime.common.progress import create_progress_bar
from fastk.runtime.media.discovery import is_video
from fastk.runtime.media.images import ImageReader, UnreadableError
from fastk.runtime.media.opening import open_capture, try_file
from fastk.runtime.media.video import VideoReader

Media = ImageReader | VideoReader | Hdf5Reader | NpzReader

MAX_QUEUED_FILE_COUNT = 2048  # bounds the memory of pending futures


def has_frames(path: Path) -> bool:
    """Returns whether the suffix of `path` is that of a video or an HDF5 recording."""
    return is_video(path) or path.suffix.lower() == ".hdf5"


def open_media(path: Path) -> Media:
    """Returns the frame reader for the suffix of `path`."""
    if path.suffix.lower() == ".npz":
        return NpzReader(path)
    return Hdf5Reader(path) if path.suffix.lower() == ".hdf5" else open_capture(path)


def try_files[T](
    process_file: Callable[[Path], T], paths: Sequence[Path], description: str
) -> list[T | UnreadableError]:
    """Calls `process_file` on each of `paths`, in one thread for each CPU core.

    Returns the result for each path, or its `UnreadableError`. `description` labels the progress
    bar.
    """
    results = []
    with (
        create_progress_bar(description, len(paths), "file") as progress_bar,
        ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool,
    ):
        for chunk in chunked(paths, MAX_QUEUED_FILE_COUNT):
            for result in pool.map(partial(try_file, process_file), chunk):
                results.append(result)
                progress_bar.update()
    return results
