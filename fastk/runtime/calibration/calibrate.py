"""Scores a site's captures by the decision rule, and copies the model with a new threshold."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any, Protocol, cast

from fastk.errors import UserError, format_list
from fastk.runtime.calibration.export_copy import ExportCopier
from fastk.runtime.calibration.record import (
    SELECTION_PREFIX,
    Calibration,
    CalibrationRecord,
    get_calibration_digests,
)
from fastk.runtime.calibration.scoring import describe_face_selection, score_samples
from fastk.runtime.calibration.summary import ErrorCount, count_errors, describe_limitations
from fastk.runtime.common.files import create_directory_atomically, hash_file
from fastk.runtime.datasets.configs import read_user_data
from fastk.runtime.datasets.samples import Sample, require_planes
from fastk.runtime.export import Export
from fastk.runtime.hooks import Overrides
from fastk.runtime.loading import open_model
from fastk.runtime.prediction.selection import FaceSelection
from fastk.runtime.thresholds import OperatingPoint, describe_threshold_change
from fastk.runtime.validation_scores import ScoredSamples, group_scores

OPTIMISM_NOTE = (
    "These rates are from the captures that set the threshold, so they are optimistic. Measure "
    "them on others with `fastk test`."
)


class CalibrationSource(Protocol):
    """What calibration needs of a model, beside its scores. A run has it, as has `ExportCopier`."""

    trained_on: set[str]
    calibration: CalibrationRecord | None

    def write_calibrated_copy(self, directory: Path, calibration: Calibration) -> None: ...


@dataclass(frozen=True)
class CalibrationResult:
    """A new threshold, with its errors on the captures that set it."""

    threshold: float
    selection: str
    apcer_by_species: dict[str, ErrorCount]
    bpcer: ErrorCount | None
    notes: list[str]


def _select_samples(
    samples: list[Sample], trained_on: Set[str]
) -> tuple[list[Sample], set[str], list[str]]:
    """Returns the samples that may set a threshold, their digests, and notes on the others."""
    selected, digests = [], set[str]()
    excluded: dict[str, list[Path]] = {}
    for sample in samples:
        try:
            digest = hash_file(sample.path)
        except OSError:  # scoring reports the file
            digest = ""
        if sample.split == "test":
            excluded.setdefault("are in the test split", []).append(sample.path)
        elif digest in trained_on:
            excluded.setdefault("trained or validated the model", []).append(sample.path)
        elif digest and digest in digests:
            excluded.setdefault("are copies of other files", []).append(sample.path)
        else:
            selected.append(sample)
            digests.add(digest)
    notes = [
        f"{len(paths)} files, such as {paths[0]}, {cause}, and were left out."
        for cause, paths in excluded.items()
    ]
    return selected, digests - {""}, notes


def _reject_chance_threshold(samples: ScoredSamples, threshold: float) -> None:
    """Raises if `threshold` accepts attacks at least as often as live faces."""
    accepted = [
        [score >= threshold for sample, score in samples if sample.live == live and isfinite(score)]
        for live in (True, False)
    ]
    if not all(accepted):
        return
    live_rate, attack_rate = (sum(decisions) / len(decisions) for decisions in accepted)
    if attack_rate >= live_rate:
        raise UserError(
            f"Nothing was written. The threshold would accept {attack_rate:.0%} of the attacks and "
            f"{live_rate:.0%} of the live faces. Check whether the labels or --live-label are "
            "swapped. If not, request a higher rate, or improve the model with `fastk adapt`."
        )


def calibrate_model(
    path: str | Path,
    dataset: Mapping[str, Any],
    point: OperatingPoint,
    output_directory: str | Path,
    overrides: Overrides,
    face_selection: FaceSelection,
) -> CalibrationResult:
    """Copies a model to a new directory, with a threshold that `dataset` sets.

    Args:
        path: A run, an export or a pretrained config.
        dataset: The result of `make_dataset_config`. A test split is left out.
        point: The `apcer` or the `bpcer` to reach.
        output_directory: A new or empty directory.
        overrides: Dotted config keys to change. The copy keeps them, except for `device`.
        face_selection: The faces that count, as in deployment. The copy does not store it.
    """
    if not (point.apcer or point.bpcer):
        raise UserError("Calibration needs apcer or bpcer, such as apcer=0.05.")
    with create_directory_atomically(output_directory, "--out") as directory:
        data_name, all_samples, notes = read_user_data(dataset)
        model = open_model(path, overrides)
        require_planes(
            [sample for sample in all_samples if sample.split != "test"], model.modalities
        )
        source = cast(CalibrationSource, model)
        if isinstance(model, Export):
            source = ExportCopier(model, overrides)
        # A new calibration replaces the last one, whose captures then shape nothing.
        trained_on = source.trained_on - get_calibration_digests(source.calibration)
        samples, digests, exclusion_notes = _select_samples(all_samples, trained_on)
        try:
            # With placeholder scores first, so that too few captures are refused at once.
            point.select_threshold([(sample, 0.0) for sample in samples])
        except UserError as error:
            raise UserError(f"{data_name}: {error}{format_list(exclusion_notes)}") from None
        scores, predictions = score_samples(model, samples, "Calibrating", face_selection)
        scored_samples = [*zip(samples, scores.tolist(), strict=True)]
        threshold = point.select_threshold(scored_samples)
        _reject_chance_threshold(scored_samples, threshold)

        origin = f"for {point.describe_rate()} on {data_name}"
        threshold_notes = [
            describe_threshold_change(threshold, origin, model.threshold),
            *describe_face_selection(face_selection, scores, predictions),
            *describe_limitations(scored_samples, point, threshold),
        ]
        selection = SELECTION_PREFIX + point.selection
        record = CalibrationRecord(
            data=data_name, selection=selection, threshold=threshold, sha256=sorted(digests)
        )
        calibration = Calibration(record, scored_samples, trained_on | digests, threshold_notes)
        source.write_calibrated_copy(directory, calibration)
    if errors := [prediction.error for prediction in predictions if prediction.error]:
        notes.append(f"{len(errors)} files cannot be read:{format_list(errors)}")
    live_group, groups_by_species = group_scores(scored_samples)
    bpcer = count_errors(live_group, threshold, is_live=True)
    return CalibrationResult(
        threshold,
        selection,
        {name: count_errors(group, threshold, False) for name, group in groups_by_species.items()},
        bpcer if bpcer.total else None,
        [*threshold_notes, OPTIMISM_NOTE, *exclusion_notes, *notes],
    )
