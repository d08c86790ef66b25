"""Decodes depth, infrared and other one-channel images, at their full bit depth."""

from pathlib import Path
from typing import IO

import av
import cv2
import numpy as np
from PIL import Image

from fastk.runtime.media.images import ImageReader, MediaLimits, UnreadableError
from fastk.runtime.media.opening import open_capture
from fastk.runtime.media.video import VideoReader


class PlaneImageReader(ImageReader):
    """Yields frames [H, W]: uint8, uint16, or a 32-bit image's own values."""

    def convert_frame(self, image: Image.Image) -> np.ndarray:
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
            return np.asarray(image).astype(np.uint16)
        return np.array(image if image.mode in ("I", "F") else image.convert("L"))


class PlaneVideoReader(VideoReader):
    """Yields frames [H, W]: uint16 if the video has over 8 bits, and otherwise uint8."""

    def convert_frame(self, frame: av.VideoFrame) -> np.ndarray:
        if frame.format.components[0].bits > 8:
            return frame.to_ndarray(format="gray16le")
        return cv2.cvtColor(frame.to_ndarray(format="rgb24"), cv2.COLOR_RGB2GRAY)


def check_frame_count(plane_count: int, colour_count: int) -> None:
    """Raises UnreadableError unless a plane has one frame for each colour frame."""
    if plane_count != colour_count:
        raise UnreadableError(f"it has {plane_count} frames, and the colour has {colour_count}")


def open_plane(
    path: Path, file: IO[bytes] | None = None, limits: MediaLimits | None = None
) -> PlaneImageReader | PlaneVideoReader:
    """As `open_capture`, for a one-channel image or video."""
    is_image = isinstance(open_capture(path, file, limits), ImageReader)
    return (PlaneImageReader if is_image else PlaneVideoReader)(file or path, limits)
