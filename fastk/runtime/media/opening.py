"""Opens image and video files."""

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import IO

import av
import cv2

from fastk.runtime.media.discovery import IMAGE_SUFFIXES, is_media
from fastk.runtime.media.images import ImageReader, MediaLimits, UnreadableError
from fastk.runtime.media.video import VideoReader


def open_capture(
    path: Path, file: IO[bytes] | None = None, limits: MediaLimits | None = None
) -> ImageReader | VideoReader:
    """Opens a file as an image if its name or header says so, and otherwise as a video.

    With `file`, the contents are read from there, and `path` is only their name.
    """
    image_reader = ImageReader(file or path, limits)
    is_image = path.suffix.lower() in IMAGE_SUFFIXES or image_reader.has_valid_header()
    return image_reader if is_image else VideoReader(file or path, limits)


def contains_media(path: Path) -> bool:
    """Whether a file is an image or a video, by its name or else by its contents."""
    return is_media(path) or (os.path.isfile(path) and open_capture(path).has_valid_header())


def try_file[T](
    process: Callable[[Path], T], path: Path, on_disk: bool = True
) -> T | UnreadableError:
    """Returns `process(path)`, or an error that names an unreadable file and the reason."""
    try:
        if on_disk and stat.S_ISDIR(mode := path.stat().st_mode):
            raise UnreadableError("it is a directory with no image or video that can be read")
        if on_disk and not stat.S_ISREG(mode):  # opening a pipe would block indefinitely
            raise UnreadableError("it is not a regular file")
        return process(path)
    except MemoryError:
        return UnreadableError(f"{path}: there is too little memory to decode it. Scale it down")
    except (UnreadableError, av.FFmpegError, cv2.error) as error:
        error_type = type(error) if isinstance(error, UnreadableError) else UnreadableError
        return error_type(f"{path}: {getattr(error, 'strerror', error)}")
    except OSError as error:
        if str(error.filename) != str(path):
            raise  # another file failed, such as a cache entry
        return UnreadableError(f"{path}: {error.strerror}")
