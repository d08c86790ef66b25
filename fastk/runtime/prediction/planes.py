"""Reads the depth and infrared that go with a capture."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastk.errors import UserError
from fastk.runtime.faces.planes import check_plane_shape
from fastk.runtime.media.images import MediaLimits, UnreadableError
from fastk.runtime.media.opening import try_file
from fastk.runtime.media.planes import (
    PlaneImageReader,
    PlaneVideoReader,
    check_frame_count,
    open_plane,
)
from fastk.runtime.prediction.sources import SourceWithPlanes, Upload


class CapturePlanes:
    """Those planes of `source` that are among `names`. Its colour has `frame_count` frames.

    A plane that is missing or does not fit the colour raises UnreadableError. For a dataset's
    sample, a missing plane is masked instead, and one that does not fit raises UserError.
    """

    def __init__(self, source: SourceWithPlanes, names: Sequence[str], frame_count: int) -> None:
        self._source, self._frame_count = source, frame_count
        self._readers: dict[str, PlaneImageReader | PlaneVideoReader] = {}
        self._names = [name for name in names if name in source.planes]
        missing_names = [name for name in names if name not in source.planes]
        if missing_names and not source.origin:
            raise UnreadableError(f"the model also reads {missing_names[0]}, and none was given")

    def _decode_frame(self, name: str, frame_index: int) -> np.ndarray:
        data, colour = self._source.planes[name], self._source.colour
        if isinstance(data, np.ndarray):
            check_frame_count(1, self._frame_count)
            return data
        if name not in self._readers:
            limits = colour.limits if isinstance(colour, Upload) else MediaLimits()
            path, file = (data, None) if isinstance(data, Path) else (Path(name), data)
            self._readers[name] = open_plane(path, file, limits)
            check_frame_count(len(self._readers[name]), self._frame_count)
        if not (frames := dict(self._readers[name].read_frames([frame_index]))):
            raise UnreadableError(f"its frame {frame_index} cannot be decoded")
        return frames[frame_index]

    def _read_plane(self, name: str, frame_index: int, shape: tuple[int, ...]) -> np.ndarray:
        def read_checked(_: Path) -> np.ndarray:
            plane = self._decode_frame(name, frame_index)
            check_plane_shape(plane.shape, shape)
            return plane

        data = self._source.planes[name]
        path = data if isinstance(data, Path) else Path(name)
        result = try_file(read_checked, path, on_disk=isinstance(data, Path))
        if not isinstance(result, UnreadableError):
            return result
        message = f"its {name} cannot be used. {result}"
        if self._source.origin:
            raise UserError(f"{self._source.origin}: {message}.")
        raise type(result)(message)

    def read_frame(self, frame_index: int, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Returns by name the raw values [H, W] that go with a colour frame of `shape`."""
        return {name: self._read_plane(name, frame_index, shape) for name in self._names}
