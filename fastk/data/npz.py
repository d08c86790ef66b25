"""PADISI-Face's NPZ files as sequences of frames."""

import zlib
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile

import numpy as np

from fastk.runtime.media.images import TooLargeError, UnreadableError

MEMBER_NAME = "data.npy"
MAX_ARRAY_BYTES = 2**30  # a capture of PADISI-Face has under 15 MB
NPZ_ERRORS = (
    BadZipFile,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TokenError,
    ValueError,
    zlib.error,
)


class NpzReader:
    """Reads the array `data`: floats [frames, channels, H, W] in 0..1. Channels 0 to 2 are BGR.

    With `channel`, it gives that channel's own values, and not the colour.
    """

    def __init__(self, path: Path, channel: int | None = None) -> None:
        self.path, self.channel = path, channel

    @cached_property
    def _frames(self) -> np.ndarray:
        try:
            with ZipFile(self.path) as archive, archive.open(MEMBER_NAME) as member:
                if archive.getinfo(MEMBER_NAME).file_size > MAX_ARRAY_BYTES:
                    raise TooLargeError(f"its array has over {MAX_ARRAY_BYTES:,} bytes")
                frames = np.lib.format.read_array(member, allow_pickle=False)
        except NPZ_ERRORS as error:
            raise UnreadableError(f"it is not an NPZ file with the array 'data': {error}") from None
        channel_count = 3 if self.channel is None else self.channel + 1
        is_image = frames.ndim == 4 and frames.size and frames.dtype.kind == "f"
        if not is_image or frames.shape[1] < channel_count:
            raise UnreadableError(
                f"its array is {frames.dtype} {frames.shape}; expected floats (frames, "
                f"{channel_count} or more channels, height, width)"
            )
        return frames

    def __len__(self) -> int:
        return len(self._frames)

    def read_frames(self, indices: Collection[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each of `indices` that exists, with uint8 RGB [H, W, 3] or float32 [H, W]."""
        for index in sorted(index for index in indices if index < len(self)):
            if self.channel is None:
                rgb = np.nan_to_num(self._frames[index, 2::-1].astype(np.float32)).clip(0, 1)
                yield index, (255 * rgb.transpose(1, 2, 0)).round().astype(np.uint8, order="C")
            else:
                yield index, self._frames[index, self.channel].astype(np.float32)
