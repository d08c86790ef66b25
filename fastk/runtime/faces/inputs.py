"""A model's named inputs: how each is cropped from a frame, and the crops of one face."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fastk.errors import UserError
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.faces.detectors import Face
from fastk.runtime.faces.geometry import (
    PADDINGS,
    crop_aligned_face,
    crop_box,
    crop_square,
    resize_square,
)
from fastk.runtime.faces.spectrum import compute_face_spectrum
from fastk.runtime.modalities import PLANES, RGB

MAIN_INPUT = "image"  # the backbone's; each branch's input has the branch's name
CAPTIONER_INPUT, CAPTIONER_INPUT_SIZE = "captioner image", 448
QUALITY = "quality"  # no input, but stored with them: the face's quality measures


class CropRule(Protocol):
    def crop_face(self, frame: np.ndarray, face: Face, size: int) -> np.ndarray:
        """Returns the region of `frame` that this rule selects, as [size, size, channels]."""


@dataclass(frozen=True)
class AlignedCrop:
    """The upright face. `margin` is a fraction of the square from the brows to the lower lip."""

    margin: float

    def crop_face(self, frame: np.ndarray, face: Face, size: int) -> np.ndarray:
        return crop_aligned_face(frame, face, size, self.margin)


@dataclass(frozen=True)
class BoxCrop:
    """The face's box, enlarged `scale` times. It is reduced and shifted to fit the frame."""

    scale: float
    antialias: bool = True

    def crop_face(self, frame: np.ndarray, face: Face, size: int) -> np.ndarray:
        return crop_box(frame, face, self.scale, size, self.antialias)


@dataclass(frozen=True)
class SquareCrop:
    """A square of `scale` times the box's longer side, with `padding` outside the frame."""

    scale: float
    padding: str
    antialias: bool = True

    def crop_face(self, frame: np.ndarray, face: Face, size: int) -> np.ndarray:
        return crop_square(frame, face, self.scale, size, self.padding, self.antialias)


@dataclass(frozen=True)
class WholeFrame:
    def crop_face(self, frame: np.ndarray, face: Face, size: int) -> np.ndarray:
        return resize_square(frame, size)


@dataclass(frozen=True)
class FaceSpectrum:
    """The spectrum of the face's unscaled pixels. In a clip, it is averaged over frames."""

    def crop_face(self, frame: np.ndarray, face: Face, size: int) -> np.ndarray:
        return compute_face_spectrum(frame, face, size)


@dataclass(frozen=True)
class FaceCloseness:
    """One grey level: 255 times the square root of the face's area over the frame's."""

    def crop_face(self, frame: np.ndarray, face: Face, size: int) -> np.ndarray:
        closeness = min(1, np.sqrt((face.box[2:] / frame.shape[1::-1]).prod()))
        return np.full((size, size, 3), round(255 * closeness), np.uint8)


# The rules that compute an input from the frame, by their names in export.json.
MEASUREMENT_RULES: dict[str, CropRule] = {"spectrum": FaceSpectrum(), "closeness": FaceCloseness()}


@dataclass(frozen=True)
class InputSpec:
    """One input of a model: `size` x `size` pixels of a modality, selected by `rule`."""

    rule: CropRule
    size: int
    modality: str = RGB


Inputs = Mapping[str, InputSpec]


@dataclass(frozen=True)
class CropSettings:
    """The config section `protocol.crop`.

    Attributes:
        detector: A config of `FACE_DETECTORS`.
        margin: Of an aligned crop.
        no_face: For a dataset's file with no face and no annotated box, "reject" gives no crop,
            and "centre" gives the frame's centre.
        scale: If set, the crop is not aligned, and is the face's box enlarged this many times.
        square: With `scale`, "reflect" or "black" make the box square, and pad it in that way.
        antialias: With `scale`, whether the crop is averaged as it shrinks, or only sampled.
        remove_overlays: Whether a frame's bars and guide overlay are removed before detection.
    """

    detector: Mapping[str, object]
    margin: float = 0.37
    no_face: str = "reject"
    scale: float | None = None
    square: str | None = None
    antialias: bool = True
    remove_overlays: bool = False

    def __post_init__(self) -> None:
        if self.no_face not in ("reject", "centre"):
            raise UserError(f"protocol.crop.no_face is 'reject' or 'centre', not {self.no_face!r}.")
        if self.margin < 0:
            raise UserError(f"protocol.crop.margin cannot be negative, but is {self.margin}.")
        if self.scale is not None and self.scale <= 0:
            raise UserError(f"protocol.crop.scale is above 0, or None; not {self.scale}.")
        if self.square and not (self.scale and self.square in PADDINGS):
            raise UserError(
                f"protocol.crop.square is {' or '.join(PADDINGS)}, and needs a scale; "
                f"got square={self.square!r} and scale={self.scale}."
            )

    @property
    def rule(self) -> CropRule:
        if not self.scale:
            return AlignedCrop(self.margin)
        if self.square:
            return SquareCrop(self.scale, self.square, self.antialias)
        return BoxCrop(self.scale, self.antialias)


def parse_caption_view(caption_view: object) -> Inputs:
    """Returns the captioner's own input, or nothing if it reads the main one."""
    if caption_view is None:
        return {}
    if caption_view == "frame":
        return {CAPTIONER_INPUT: InputSpec(WholeFrame(), CAPTIONER_INPUT_SIZE)}
    if isinstance(caption_view, int | float) and caption_view > 0:
        return {CAPTIONER_INPUT: InputSpec(BoxCrop(caption_view), CAPTIONER_INPUT_SIZE)}
    raise UserError(f"caption_view is None, 'frame' or above 0; not {caption_view!r}.")


def hash_inputs(arrays: Mapping[str, np.ndarray]) -> str:
    """Returns the digest of a face's pixels in all its RGB inputs."""
    return hash_values(*(x for name, x in arrays.items() if name != QUALITY and x.shape[-1] != 1))


def list_planes(arrays: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in PLANES if name in arrays)


@dataclass(frozen=True, slots=True)
class Crop:
    """One face in one frame of a file. Its pixels may stay on disk until they are loaded.

    Attributes:
        load_inputs: Returns the inputs by name: uint8 [size, size, 3], or for a plane
            [size, size, 1]. It is thread-safe.
        content: The result of `hash_inputs`.
        fallback: What was cropped if no face was detected: the dataset's "box", or the "centre".
        image_name: The input that `image` returns.
        planes: Which of "depth", "ir" and "pixel_target" are present.
        plane_content: A digest of the files that those were read from.
    """

    load_inputs: Callable[[], Mapping[str, np.ndarray]] = field(compare=False, repr=False)
    content: str
    path: Path
    frame: int
    fallback: str = ""
    image_name: str = MAIN_INPUT
    planes: tuple[str, ...] = ()
    plane_content: str = ""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], path: Path, frame: int = 0) -> Crop:
        return cls(lambda: arrays, hash_inputs(arrays), path, frame, planes=list_planes(arrays))

    def load_input(self, name: str) -> np.ndarray:
        return self.load_inputs()[name]

    def load_with_planes(self, plane_names: Sequence[str]) -> list[np.ndarray]:
        """Returns `image`, and then each of `plane_names`, in one read. An absent one is zeros."""
        inputs = self.load_inputs()
        image = inputs[self.image_name]
        zeros = np.zeros((*image.shape[:2], 1), np.uint8)
        return [image, *(inputs[name] if name in self.planes else zeros for name in plane_names)]

    def select_planes(self, names: Collection[str]) -> Crop:
        """Returns a copy in which only the planes among `names` are present."""
        return replace(self, planes=tuple(name for name in self.planes if name in names))

    @property
    def image(self) -> np.ndarray:
        """RGB uint8 [size, size, 3]."""
        return self.load_input(self.image_name)


def select_captioner_input(crops: Sequence[Crop], config: Mapping[str, Any]) -> Sequence[Crop]:
    """Returns `crops` with the input that the config's `caption_view` selects as their `image`."""
    if not config.get("caption_view"):
        return crops
    return [replace(crop, image_name=CAPTIONER_INPUT) for crop in crops]
