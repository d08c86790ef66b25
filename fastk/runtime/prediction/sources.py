"""The inputs of a predictor: files, directories, encoded bytes, arrays and PIL images."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from inspect import iscoroutinefunction
from io import BytesIO, TextIOBase
from os import PathLike, fspath
from os.path import expanduser, isdir
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from more_itertools import partition
from PIL import Image

from fastk.errors import UserError
from fastk.runtime.datasets.samples import Sample
from fastk.runtime.media.discovery import list_files
from fastk.runtime.media.images import MAX_PIXELS, ImageReader, MediaLimits
from fastk.runtime.media.opening import contains_media
from fastk.runtime.media.planes import PlaneImageReader
from fastk.runtime.prediction.redaction import redact_source


@dataclass(frozen=True)
class Upload:
    """An open file that has no path. `name` is None for bytes."""

    name: str | None
    file: IO[bytes]
    limits: MediaLimits


@dataclass(frozen=True)
class InvalidSource:
    """Text that was given as a path but is a URL or encoded data. `name` is safe to print."""

    name: str
    cause: str = "expected the path of an image, a video or a directory"


Source = str | PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | np.ndarray | Image.Image
ColourSource = Path | ImageReader | Upload | InvalidSource | np.ndarray
PlaneData = Path | IO[bytes] | np.ndarray  # an array has the raw values [H, W] of one frame


@dataclass(frozen=True)
class SourceWithPlanes:
    """A photo or a clip, with its depth and infrared by name.

    `origin` is set only for a dataset's sample, and names it in errors.
    """

    colour: ColourSource
    planes: Mapping[str, PlaneData]
    origin: str = ""

    @classmethod
    def from_sample(cls, sample: Sample) -> SourceWithPlanes:
        origin = next((plane.origin for plane in sample.planes), "") or str(sample.path)
        return cls(sample.path, {plane.name: plane.path for plane in sample.planes}, origin)


CaptureSource = ColourSource | SourceWithPlanes


def _convert_to_rgb(array: np.ndarray, channels: str | None) -> np.ndarray:
    if channels not in ("rgb", "bgr"):
        raise UserError(
            'An array needs channels="rgb", or channels="bgr" if it comes from OpenCV: '
            "the wrong order would silently get a wrong score."
        )
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise UserError(
            f"An image is a uint8 array [height, width, 3], not {array.dtype} {[*array.shape]}. "
            "Give several images as a list."
        )
    if array.size > 3 * MAX_PIXELS:
        raise UserError(f"The image has over {MAX_PIXELS:,} pixels. Scale it down.")
    # Copy, since a camera loop refills its array while earlier frames wait for their batch.
    return cv2.cvtColor(array, cv2.COLOR_BGR2RGB) if channels == "bgr" else array.copy()


def _is_binary_data(source: object) -> bool:
    return isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read")


def _read_file_object(file: Any) -> Any:
    """Returns the whole content. A seekable file keeps its position, for the caller's next read."""
    if isinstance(file, TextIOBase) or iscoroutinefunction(file.read):
        raise UserError(
            f"source is a text or asynchronous file ({type(file).__name__}). Give its bytes, or "
            'open it with mode "rb".'
        )
    if getattr(file, "closed", False):
        raise UserError("source is a closed file. Give it while it is open.")
    if not (hasattr(file, "seekable") and file.seekable()):
        return file.read()
    position = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(position)
    return content


def _copy_binary_data(source: Any) -> Upload:
    """Copies, since the caller may reuse its buffer or close its file before the batch is full."""
    content = _read_file_object(source) if hasattr(source, "read") else source
    if not isinstance(content, bytes | bytearray | memoryview) or not content:
        raise UserError(
            f"source ({type(source).__name__}) is empty or not binary; expected the bytes of an "
            "image or video file."
        )
    return Upload(None, BytesIO(bytes(content)), MediaLimits())


def convert_plane(name: str, source: Source) -> PlaneData:
    """Returns a copy of a predictor's argument `name`, which is "depth" or "ir"."""
    if isinstance(source, str | PathLike):
        if (text := redact_source(fspath(source))) != fspath(source):
            raise UserError(f"{name} is {text}; expected the path of an image or a video.")
        return Path(expanduser(text))
    if isinstance(source, Image.Image):
        source = PlaneImageReader(source).convert_frame(source)
    if not isinstance(source, np.ndarray):
        return _copy_binary_data(source).file
    is_plane = source.ndim == 2 or source.shape[2:] == (1,)
    if not (is_plane and source.dtype.kind in "uif" and 0 < source.size <= MAX_PIXELS):
        raise UserError(
            f"{name} is {source.dtype} {[*source.shape]}; expected numbers [height, width], and at "
            f"most {MAX_PIXELS:,} of them."
        )
    return source.reshape(source.shape[:2]).copy()


def is_single_source(source: Source | Iterable[Source]) -> bool:
    if isinstance(source, str | PathLike):
        return not isdir(expanduser(source))
    is_image = isinstance(source, np.ndarray | Image.Image) or _is_binary_data(source)
    return is_image or not isinstance(source, Iterable)


def list_media_files(path: str | PathLike[str]) -> tuple[list[Path | InvalidSource], list[Path]]:
    """Returns the file itself or a directory's images and videos, and the skipped files.

    A directory with no image or video is returned as a file, so that its prediction is an error.
    """
    text = fspath(path)
    if not text:
        raise UserError("A path is empty. Name an image, a video or a directory.")
    if (name := redact_source(text)) != text:
        return [InvalidSource(name)], []
    path = Path(expanduser(text))
    if not isdir(path):
        return [path], []
    visible_files, hidden_files = list_files(path, strict=False)
    skipped, files = partition(lambda file: isdir(file) or contains_media(file), visible_files)
    return [*files] or [path], [*skipped, *hidden_files]


def expand_sources(
    sources: Source | Iterable[Source], channels: str | None
) -> Iterator[ColourSource]:
    """Yields each file, upload, PIL image and RGB array. There is at least one, or it raises."""
    if isinstance(sources, np.ndarray):
        yield _convert_to_rgb(sources, channels)
    elif isinstance(sources, Image.Image):
        yield ImageReader(sources)
    elif isinstance(sources, InvalidSource):
        yield sources
    elif isinstance(sources, str | PathLike):
        yield from list_media_files(sources)[0]
    elif _is_binary_data(sources):
        yield _copy_binary_data(sources)
    elif isinstance(sources, Iterable):
        is_empty = True
        source: Any
        for source in sources:
            is_empty = False
            yield from expand_sources(source, channels)
        if is_empty:  # all() of no predictions would be true
            raise UserError(f"The {type(sources).__name__} of sources is empty. Give at least one.")
    else:
        raise UserError(
            "Give a path, bytes, a binary file, an array or a PIL image, "
            f"not {type(sources).__name__}."
        )
