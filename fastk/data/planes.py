"""Reads the depth, infrared and pixel target that go with a sample's colour frames."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from fastk.data.hdf5 import Hdf5Reader
from fastk.data.media_files import Media, open_media
from fastk.data.npz import NpzReader
from fastk.errors import UserError
from fastk.runtime.media.images import UnreadableError
from fastk.runtime.media.opening import try_file
from fastk.runtime.media.planes import check_frame_count, open_plane
from fastk.structures import PlaneSource


def read_planes(
    source: PlaneSource, colour_media: Media, frame_indices: Collection[int]
) -> dict[int, np.ndarray]:
    """Returns the raw values [H, W] that go with each of the `frame_indices` of `colour_media`."""
    media: Media
    if source.channel is None:
        media = open_plane(source.path)
    elif source.path.suffix.lower() == ".npz":
        media = NpzReader(source.path, source.channel)
    else:
        media = Hdf5Reader(source.path, source.channel)
    if isinstance(media, Hdf5Reader) and isinstance(colour_media, Hdf5Reader) and len(media):
        # A sensor may have dropped frames, so they are paired by number and not by position.
        numbers, colour_numbers = np.array(media.frame_numbers), colour_media.frame_numbers
        paired = {i: int(np.abs(numbers - colour_numbers[i]).argmin()) for i in frame_indices}
    else:
        check_frame_count(len(media), len(colour_media))
        paired = {index: index for index in frame_indices}
    planes = dict(media.read_frames(set(paired.values())))
    if missing_indices := set(paired.values()) - planes.keys():
        raise UnreadableError(f"its frame {min(missing_indices)} cannot be decoded")
    return {index: planes[plane_index] for index, plane_index in paired.items()}


def read_plane(source: PlaneSource, colour_path: Path, frame: int = 0) -> np.ndarray:
    """Returns the raw values [H, W] that go with one frame of the file `colour_path`."""
    return read_planes(source, open_media(colour_path), [frame])[frame]


def process_plane[T](process: Callable[[Path], T], source: PlaneSource, colour_path: Path) -> T:
    """Returns `process(source.path)`. If that file is unreadable, raises a UserError.

    Unlike a colour file, it is not skipped: the sample would pass for one without that modality.
    """
    result = try_file(process, source.path)
    if isinstance(result, UnreadableError):
        origin = source.origin or colour_path
        raise UserError(f"{origin}: its {source.name} cannot be used. {str(result).rstrip('.')}.")
    return result
