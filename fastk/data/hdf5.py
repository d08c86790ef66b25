"""WMCA's HDF5 files as sequences of frames."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fastk.runtime.media.images import UnreadableError


class Hdf5Reader:
    """Reads the groups Frame_0, Frame_1, ..., each of which has a channel-first `array`.

    With `channel`, it gives that channel's own values, and not the colour.
    """

    def __init__(self, path: Path, channel: int | None = None) -> None:
        self.path, self.channel = path, channel

    @contextmanager
    def _open_file(self) -> Iterator[tuple[Any, list[str]]]:
        import h5py  # type: ignore[import-untyped]

        try:
            # Datasets are often on network file systems that do not support locking.
            with h5py.File(self.path, "r", locking=False) as file:
                names = [name for name in file if re.fullmatch(r"Frame_\d+", name)]
                yield file, sorted(names, key=lambda name: int(name.removeprefix("Frame_")))
        except (OSError, KeyError, RuntimeError) as error:
            raise UnreadableError(f"it is not an HDF5 file of frames: {error}") from None

    @cached_property
    def frame_numbers(self) -> list[int]:
        """The n of each Frame_<n>, in ascending order."""
        with self._open_file() as (_, names):
            return [int(name.removeprefix("Frame_")) for name in names]

    def __len__(self) -> int:
        return len(self.frame_numbers)

    def read_frames(self, indices: Collection[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each of `indices` that exists, with uint8 RGB [H, W, 3] or a channel [H, W]."""
        with self._open_file() as (file, names):
            arrays = {i: file[f"{name}/array"][()] for i, name in enumerate(names) if i in indices}
        for index, array in arrays.items():
            if self.channel is not None:
                is_image = array.ndim == 3 and array.size and array.dtype.kind in "uif"
                if not is_image or len(array) <= self.channel:
                    raise UnreadableError(
                        f"its frames are {array.dtype} {array.shape}, with no "
                        f"channel {self.channel}"
                    )
                yield index, array[self.channel]
                continue
            if array.ndim != 3 or len(array) != 3 or array.dtype != np.uint8:
                raise UnreadableError(
                    f"its frames are {array.dtype} {array.shape}, not 8-bit colour; "
                    "use WMCA's preprocessed RGB release"
                )
            yield index, np.ascontiguousarray(array.transpose(1, 2, 0))
