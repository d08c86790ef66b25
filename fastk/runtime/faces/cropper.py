"""Detects the faces of a frame, and crops a model's inputs for each."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from fastk.errors import UserError
from fastk.runtime.common.construction import construct_from_options
from fastk.runtime.faces.detectors import Face, FaceFinder
from fastk.runtime.faces.inputs import (
    MAIN_INPUT,
    QUALITY,
    CropSettings,
    FaceSpectrum,
    Inputs,
    InputSpec,
    parse_caption_view,
)
from fastk.runtime.faces.overlays import Picture, extract_picture
from fastk.runtime.faces.planes import FaceRegion
from fastk.runtime.faces.quality import check_limits, measure_quality
from fastk.runtime.modalities import RGB


class FaceCropper:
    """Crops each of `inputs`. With `limit_names`, it also measures the face's quality."""

    def __init__(self, settings: CropSettings, inputs: Inputs, limit_names: Sequence[str]) -> None:
        self.settings, self.inputs, self.limit_names = settings, inputs, limit_names
        self.finder = FaceFinder(settings.detector)
        self.spectrum_names = [
            name for name, spec in inputs.items() if isinstance(spec.rule, FaceSpectrum)
        ]
        self.plane_names = [name for name, spec in inputs.items() if spec.modality != RGB]

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any],
        size: int,
        branch_inputs: Inputs | None = None,
        crop_overrides: Mapping[str, Any] | None = None,
        plane_names: Sequence[str] = (),
    ) -> Self:
        """Builds the cropper of a model.

        Args:
            config: Has `protocol.crop`, and may have `caption_view` and `limits`.
            size: Of the main input, in pixels.
            branch_inputs: The inputs of the model's branches.
            crop_overrides: Replace keys of `protocol.crop`, as a backbone's `crop` does.
            plane_names: The planes that are cropped as the main input is.
        """
        settings = construct_from_options(
            CropSettings, {**config["protocol"]["crop"], **(crop_overrides or {})}
        )
        check_limits(config.get("limits"))
        if reserved_names := {MAIN_INPUT, QUALITY, *plane_names}.intersection(branch_inputs or ()):
            raise UserError(f"model.branches has the reserved name {reserved_names.pop()!r}.")
        inputs = {
            MAIN_INPUT: InputSpec(settings.rule, size),
            **(branch_inputs or {}),
            **parse_caption_view(config.get("caption_view")),
            **{name: InputSpec(settings.rule, size, name) for name in plane_names},
        }
        return cls(settings, inputs, limit_names=sorted(config.get("limits") or ()))

    def get_picture(self, frame: np.ndarray) -> Picture:
        """Returns the part of `frame` in which faces are detected and cropped."""
        return extract_picture(frame) if self.settings.remove_overlays else Picture(frame)

    def locate_face(self, frame: np.ndarray, picture: Picture, face: Face) -> FaceRegion:
        """Returns the region of `frame` that is the main input of `face`, a face in `picture`."""
        spec = self.inputs[MAIN_INPUT]
        (left, top), (height, width) = picture.offset, picture.image.shape[:2]

        def crop_array(array: np.ndarray) -> np.ndarray:
            return spec.rule.crop_face(
                array[top : top + height, left : left + width], face, spec.size
            )

        return FaceRegion(frame.shape[:2], np.add(face.box, [left, top, 0, 0]), crop_array)

    def crop_inputs(
        self, frame: np.ndarray, face: Face, window_area: float = np.inf
    ) -> dict[str, np.ndarray]:
        """Returns each RGB input of `face` by name, and its QUALITY if that is measured.

        `frame` and `window_area` are those of a `Picture`.
        """
        arrays = {
            name: spec.rule.crop_face(frame, face, spec.size)
            for name, spec in self.inputs.items()
            if spec.modality == RGB
        }
        if self.limit_names:
            uprightness = 1.0
            if face.landmarks is not None and hasattr(self.finder.detector, "uprightness"):
                uprightness = self.finder.detector.uprightness(frame, face)
            arrays[QUALITY] = measure_quality(
                frame, face, uprightness, window_area, self.limit_names
            )
        return arrays
