"""A model with the records of its training. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from fastk.data.dataset import PreparedSet, prepare_splits, shuffle_captions
from fastk.data.file_cropper import FileCropper, Frames
from fastk.data.splits.protocol import Partition, build_partition
from fastk.errors import UserError
from fastk.registry import CAPTIONERS
from fastk.runtime.calibration.record import CalibrationRecord
from fastk.runtime.common.construction import construct_from_options
from fastk.runtime.faces.inputs import Crop, select_captioner_input
from fastk.runtime.model import Model
from fastk.structures import Sample

# Crop options for a user's data. Only a benchmark falls back to the frame's centre.
REJECT_NO_FACE = {"no_face": "reject"}


class SavedModel(Model):
    """The base class of runs and exports, which adds captioning and dataset preparation.

    Attributes:
        results: A run's `RunResults`. An export stores only `data` and `calibration`.
        reads_captions: Whether it needs captions to score.
        trained_on: The digests of the training, validation and calibration files.
        calibration: The record of `fastk calibrate`, if that set its stored threshold.
    """

    results: dict[str, Any]
    reads_captions: bool
    trained_on: set[str]
    calibration: CalibrationRecord | None = None

    @property
    def model(self) -> Any:
        raise UserError("An export gives only scores. Load the run that it was made from.")

    @cached_property
    def captioner(self) -> Any:
        from fastk.common.device import choose_device

        device = choose_device(self.config["device"])
        captioner = CAPTIONERS.build(self.config["captioner"], device=device)
        captioner.check()
        return captioner

    @cached_property
    def partition(self) -> Partition:
        return build_partition(self.config)

    @property
    def frames(self) -> Frames:
        return construct_from_options(Frames, self.config["protocol"]["test_frames"])

    def caption_crops(self, crops: Sequence[Crop], cache: bool = True) -> list[str] | None:
        """Returns one caption per crop, or None if the model reads none. `cache` stores them."""
        if not self.reads_captions:
            return None
        self.captioner.caches_captions = cache
        return self.captioner.caption(select_captioner_input(crops, self.config)) if crops else []

    def prepare_samples(
        self,
        samples: Sequence[Sample],
        crop: Mapping[str, Any] | None = None,
        captions: bool = True,
    ) -> PreparedSet:
        """Crops and captions `samples` with the run's settings for a test set.

        Args:
            samples: The files to prepare.
            crop: Options that override `protocol.crop`.
            captions: Whether to generate captions, if the model reads them.
        """
        cropper = FileCropper.from_config(
            self.config, self.size, self.branch_inputs, crop, self.modalities[1:]
        )
        prepared = prepare_splits({"test": samples}, cropper, {"test": self.frames})["test"]
        prepared.captions = self.caption_crops(prepared.crops) if captions else None
        if self.config.get("shuffle_captions"):
            shuffle_captions(prepared, self.config["seed"])
        return prepared
