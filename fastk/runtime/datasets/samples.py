"""The record of one labelled file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fastk.errors import UserError


@dataclass(frozen=True, slots=True)
class DatasetAnnotations:
    """A public dataset's metadata for a file, in addition to the columns of a manifest."""

    framing: str = "scene"  # or "masked", a face on black; or "crop", a face to use as it is
    boxes: tuple[Path, str] | None = None  # the dataset's file of face boxes, and its format
    later_frames: tuple[Path, ...] = ()  # images of the same video, which share its score
    role: str = ""  # "source" or "target", if the file was made for only one of them
    shot: int | None = None  # its index in a published list of shots
    validates: bool = True  # whether it may be held out of training


@dataclass(frozen=True, slots=True)
class PlaneSource:
    """Where to read a one-channel image that goes with a sample's colour frames.

    Attributes:
        name: "depth", "ir" or "pixel_target".
        path: An image, a video, or an HDF5 or NPZ file.
        channel: Its index among the channels of an HDF5 or NPZ file.
        registered: Whether it has the colour frame's field of view, at any resolution. Otherwise
            it is a face on black, and is cropped on its own.
        later_frames: One file for each of `DatasetAnnotations.later_frames`.
        origin: The manifest and line that name it, for error messages.
    """

    name: str
    path: Path
    channel: int | None = None
    registered: bool = True
    later_frames: tuple[Path, ...] = ()
    origin: str = ""


@dataclass(frozen=True, slots=True)
class Sample:
    """One image or video file, which gets one score. An unknown field is empty.

    Attributes:
        path: The file.
        live: True for a live face, and False for a spoof.
        attack: The attack's species, such as "print".
        domain: The dataset or camera.
        subject: The person's identifier.
        video: The clip that the file is, or was cut from.
        split: "train", "dev" or "test".
        position: If frames are scored separately, this frame's index among the selected frames.
        shipped: The annotations of a public dataset.
        extra: A manifest's other columns, as (column, cell) pairs.
        planes: Its depth, infrared and pixel target, of which any may be missing.
    """

    path: Path
    live: bool
    attack: str = ""
    domain: str = ""
    subject: str = ""
    video: str = ""
    split: str = ""
    position: int | None = None
    shipped: DatasetAnnotations | None = field(default=None, compare=False)
    extra: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    planes: tuple[PlaneSource, ...] = field(default=(), compare=False)

    def get_plane(self, name: str) -> PlaneSource | None:
        return next((plane for plane in self.planes if plane.name == name), None)


def require_planes(samples: Sequence[Sample], modalities: Sequence[str]) -> None:
    """Raises unless `samples` have all `modalities`, as captures that set a threshold must."""
    for name in modalities[1:]:
        for sample in samples:
            if not sample.get_plane(name):
                raise UserError(
                    f"The model reads {name}, and {sample.path} has none. List the captures in a "
                    f"manifest with the column '{name}'."
                )
