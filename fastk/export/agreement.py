"""Compares an export's scores with its source model's, and selects the crops to compare on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fastk.data.splits.sources import read_dataset
from fastk.data.synthetic import draw_face
from fastk.errors import UserError
from fastk.runs.saved_model import REJECT_NO_FACE, SavedModel
from fastk.runtime.faces.geometry import resize_square
from fastk.runtime.faces.inputs import MAIN_INPUT, Crop
from fastk.structures import Sample

FLOAT_TOLERANCE = 1e-3
MIN_SAME_DECISIONS = 0.99
MAX_DRIFT = 0.1  # unchanged decisions prove little if every score is far from the threshold
CALIBRATION_CROP_COUNT = 32
CHECK_CROP_COUNT = 200
MIN_CROP_COUNT = 8
EXAMPLE_CAPTIONS = (
    "a face",
    "a photo of a woman on a phone that someone holds",
    "a printed portrait",
)


@dataclass(frozen=True)
class CropSet:
    """Crops, with a caption for each if the model reads captions."""

    crops: list[Crop]
    captions: list[str] | None

    def __getitem__(self, rows: slice) -> CropSet:
        return CropSet(self.crops[rows], self.captions and self.captions[rows])


@dataclass(frozen=True)
class Agreement:
    """The difference between two models' scores. export.json stores these fields."""

    crops: int
    largest_difference: float
    drift: float  # the root mean square difference, over the source's standard deviation
    same_decisions: float

    @classmethod
    def from_scores(cls, source: np.ndarray, export: np.ndarray, threshold: float) -> Agreement:
        """Compares the scores `source` and `export`, both [crops], and decisions at `threshold`."""
        source, export = source.astype(float), export.astype(float)
        differences = export - source
        rms_difference = np.sqrt(np.mean(differences**2))
        return cls(
            crops=len(source),
            largest_difference=float(np.abs(differences).max()),
            drift=float(rms_difference / max(source.std(), FLOAT_TOLERANCE)),
            same_decisions=float(np.mean((export >= threshold) == (source >= threshold))),
        )

    @property
    def is_exact(self) -> bool:
        return self.largest_difference <= FLOAT_TOLERANCE

    @property
    def is_close(self) -> bool:
        return self.same_decisions >= MIN_SAME_DECISIONS and self.drift <= MAX_DRIFT

    def __str__(self) -> str:
        return (
            f"on {self.crops} crops, {self.same_decisions:.1%} of decisions are unchanged; scores "
            f"move by {self.drift:.1%} of their deviation, at most {self.largest_difference:.2g}"
        )


def create_synthetic_crops(model: SavedModel, count: int = 9) -> CropSet:
    """Returns crops that verify a float graph without a dataset or a captioner."""
    rng = np.random.default_rng(0)
    crops = []
    for index in range(count):
        face = draw_face(rng, rng, model.size)
        noise = rng.normal(0, 0.01 * index, (model.size, model.size, 3))
        image = (np.clip(face + noise, 0, 1) * 255).astype(np.uint8)
        branch_images = {
            name: resize_square(image, spec.size) for name, spec in model.branch_inputs.items()
        }
        # The first crops have every plane, and then each combination of them is absent.
        planes = {
            name: np.roll(image[..., bit : bit + 1], model.size // 4, axis=bit)
            for bit, name in enumerate(model.modalities[1:])
            if not index // 2 >> bit & 1
        }
        inputs = {MAIN_INPUT: image} | branch_images | planes
        crops.append(Crop.from_arrays(inputs, Path("synthetic")))
    captions = [EXAMPLE_CAPTIONS[index % len(EXAMPLE_CAPTIONS)] for index in range(count)]
    return CropSet(crops, captions if model.reads_captions else None)


def _read_sample_groups(model: SavedModel, dataset: Mapping[str, Any] | None) -> list[list[Sample]]:
    """Returns the samples that may calibrate `model`, with the group to check on first."""
    if dataset:
        _, samples, _ = read_dataset(dataset)
        return [[sample for sample in samples if sample.split != "test"]]
    try:
        splits = model.partition.splits
    except (UserError, OSError) as error:
        raise UserError(
            "--int8 is calibrated and checked on real captures, and the run's data cannot be "
            f"read. Specify captures with --data. {error}"
        ) from None
    # Validation scores are closer to the threshold than training scores.
    return [splits.get("validation", []), splits["train"]]


def load_quantization_crops(
    model: SavedModel, dataset: Mapping[str, Any] | None
) -> tuple[CropSet, CropSet]:
    """Returns disjoint calibration and check crops, from `dataset` or the run's source data.

    The run's target and any test split are excluded, since they must not affect a saved model.
    """
    rng = np.random.default_rng(0)
    preferred, *other_groups = (
        [group[index] for index in rng.permutation(len(group))]
        for group in _read_sample_groups(model, dataset)
    )
    samples = [*preferred[:CHECK_CROP_COUNT], *chain(*other_groups), *preferred[CHECK_CROP_COUNT:]]
    samples = samples[: CALIBRATION_CROP_COUNT + CHECK_CROP_COUNT]
    if not samples:
        raise UserError("--data has only a test split, which must not calibrate a model.")
    if len(samples) >= 2 * CALIBRATION_CROP_COUNT:  # one frame per video then suffices
        samples = [replace(sample, position=sample.position or 0) for sample in samples]
    prepared = model.prepare_samples(samples, None if dataset is None else REJECT_NO_FACE)
    crop_count = len(prepared.crops)
    if crop_count < MIN_CROP_COUNT:
        raise UserError(
            f"--int8 needs at least {MIN_CROP_COUNT} faces, and there are {crop_count}. "
            "Specify more with --data."
        )
    crop_set = CropSet(prepared.crops, prepared.captions)
    calibration_count = min(CALIBRATION_CROP_COUNT, crop_count // 2)
    return crop_set[-calibration_count:], crop_set[:-calibration_count][:CHECK_CROP_COUNT]
