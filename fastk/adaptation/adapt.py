"""Adapts a run to a new camera, from a few labelled captures."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fastk.adaptation.correction import Correction, fit_correction
from fastk.adaptation.encoding import (
    EncodedSet,
    count_max_crops,
    encode_set,
    encode_source_data,
    rank_within_class,
)
from fastk.adaptation.live_only import check_live_captures
from fastk.batching.feature_cache import FeatureCache
from fastk.data.dataset import PreparedSet
from fastk.data.limit_relaxation import find_files_within_limits, relax_limits
from fastk.data.splits.cross_validation import assign_folds
from fastk.data.splits.sources import read_dataset
from fastk.errors import UserError
from fastk.evaluation.evaluators import Evaluation, Metrics
from fastk.evaluation.label_checks import (
    check_live_labels,
    describe_suspect_labels,
    reject_swapped_labels,
)
from fastk.evaluation.reliability import describe_chance_failure
from fastk.evaluation.run_results import build_results, is_adapted, restore_notes
from fastk.evaluation.score_files import make_scores, read_scores, write_scores
from fastk.models.heads.scene_texture import has_pretrained_prior
from fastk.runs.directory import RunDirectory
from fastk.runs.saved_model import REJECT_NO_FACE
from fastk.runs.saved_run import SavedRun
from fastk.runtime.datasets.samples import require_planes
from fastk.structures import Sample

MAX_CROP_COUNT = 500
FOLD_COUNT = 5
MAX_SOURCE_HTER_INCREASE = 0.02  # about the sampling noise of a few source files
ROUNDING_TOLERANCE = 1e-9
SOURCE_SCORE_FILE = "source_validation.csv"  # the original training run's validation.csv
SINGLE_GROUP_NOTE = (
    "The captures hold only one person or clip of a class, so the held-out files resemble the "
    "fitted ones and the gain is overstated. Add other people, or a test split."
)
NO_SOURCE_DATA_NOTE = (
    "The effect on other cameras was not measured, and their attacks may score higher. Use the "
    "adapted model for this camera only."
)
FitFunction = Callable[[np.ndarray], Correction]  # fits the crops that a boolean mask selects


def _require_both_classes(samples: Sequence[Sample], description: str) -> None:
    live_count = sum(sample.live for sample in samples)
    spoof_count = len(samples) - live_count
    if min(live_count, spoof_count) < 2:
        raise UserError(
            f"Adapting needs at least 2 live and 2 spoof {description}, and there are "
            f"{live_count} and {spoof_count}. Add captures."
        )


def _prepare_fit_samples(run: SavedRun, samples: Sequence[Sample], description: str) -> PreparedSet:
    """Crops `samples`. Raises unless at least two of each class have a face."""
    prepared = run.prepare_samples(samples, REJECT_NO_FACE)
    _require_both_classes(
        [prepared.samples[index] for index in {*prepared.sample_indices}], description
    )
    return prepared


def estimate_margin(source_score_file: Path | None, new_scores: np.ndarray) -> float:
    """Returns half the distance between the source classes' median scores.

    The result is at least half the standard deviation of `new_scores`, [N].
    """
    min_margin = float(new_scores.std()) / 2
    if not source_score_file:
        return min_margin
    scores = read_scores(source_score_file)
    median_distance = np.median(scores.live.scores) - np.median(scores.spoof.scores)
    return max(min_margin, float(median_distance) / 2)


def _cross_validate(
    captures: EncodedSet, fit: FitFunction, threshold: float
) -> tuple[np.ndarray, str, list[str]]:
    """Corrects each crop with a fit that excludes its fold.

    Returns:
        Each crop's score offset, shifted so that the final `threshold` replaces its fold's; a
        description of the folds; and notes.
    """
    sample_indices, crop_to_sample = np.unique(
        captures.prepared.sample_indices, return_inverse=True
    )
    samples = [captures.prepared.samples[index] for index in sample_indices]
    notes = []
    try:
        folds, grouping = assign_folds(samples, FOLD_COUNT)
    except UserError:
        folds = rank_within_class(np.array([sample.live for sample in samples])) % FOLD_COUNT
        grouping = "files"
        notes.append(SINGLE_GROUP_NOTE)
    offsets = np.empty(len(crop_to_sample))
    for fold in np.unique(folds):
        is_held_out = folds[crop_to_sample] == fold
        correction = fit(~is_held_out)
        fold_offsets = correction(captures.features[is_held_out])
        offsets[is_held_out] = fold_offsets + threshold - correction.threshold
    return offsets, f"{len({*folds})}-fold cross-validation over {grouping}", notes


def _compare_metrics(
    run: SavedRun, data: EncodedSet, offsets: np.ndarray, threshold: float
) -> dict[str, Metrics]:
    """Returns the metrics "before" and "after" applying `offsets` and the new `threshold`."""
    evaluation = Evaluation(run.config["evaluators"])
    samples = data.prepared.samples
    before = evaluation(make_scores(samples, data.pool_scores()), run.threshold)
    after = evaluation(make_scores(samples, data.pool_scores(offsets)), threshold)
    return {
        "before": before | {"selection": run.selection},
        "after": after | {"selection": "adapted"},
    }


def _check_labels(run: SavedRun, captures: EncodedSet, test: EncodedSet | None) -> np.ndarray:
    """Raises if the labels contradict `run`. Returns a mask of the samples not to fit."""
    prepared = captures.prepared
    if not run.config["trust_labels"]:
        for data in filter(None, (captures, test)):
            reject_swapped_labels(data.prepared.samples, data.pool_scores(), run.threshold)
        if has_pretrained_prior(run.model.head):
            mask = find_files_within_limits(prepared, run.config.get("limits"))
            return check_live_labels(prepared.samples, captures.pool_scores(), run.threshold, mask)
    return np.zeros(len(prepared.samples), bool)


def _reject_hter_increase(comparison: dict[str, Metrics], data_name: str, limit: float) -> None:
    before, after = comparison["before"]["hter"], comparison["after"]["hter"]
    if after > before + limit + ROUNDING_TOLERANCE:
        raise UserError(
            f"Nothing was written, because adapting makes the model worse on {data_name}: HTER "
            f"goes from {before:.1%} to {after:.1%}. Keep the run as it is; or check the labels, "
            "and add captures of more people."
        )


def _compute_false_accept_rate(metrics: Metrics) -> float:
    return 2 * metrics["hter"] - metrics["bpcer"]


def _reject_regression(
    new: dict[str, Metrics], source: dict[str, Metrics] | None, dataset_name: str
) -> None:
    """Raises if the `_compare_metrics` of the new or the source data show a worse model."""
    if failure := describe_chance_failure(new["after"]):
        raise UserError(f"Nothing was written. On {dataset_name}, after adapting: {failure}")
    _reject_hter_increase(new, dataset_name, 0)
    if not source:
        return
    _reject_hter_increase(source, "the run's own data", MAX_SOURCE_HTER_INCREASE)
    # HTER is unchanged if fewer false rejections offset more false acceptances.
    before = _compute_false_accept_rate(source["before"])
    after = _compute_false_accept_rate(source["after"])
    if after > before + 2 * MAX_SOURCE_HTER_INCREASE + ROUNDING_TOLERANCE:
        raise UserError(
            "Nothing was written, because adapting raises the attacks accepted in the run's "
            f"own data from {before:.1%} to {after:.1%}. Check the labels, or add the captures "
            "to that data and train again."
        )


def _split_samples(run: SavedRun, samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Returns the samples to fit, and those of the test split."""
    fit_samples = [sample for sample in samples if sample.split != "test"]
    test_samples = [sample for sample in samples if sample.split == "test"]
    is_live_only = fit_samples and all(sample.live for sample in fit_samples)
    if not is_live_only:
        description = "files outside the test split" if test_samples else "files"
        _require_both_classes(fit_samples, description)
    crop_count = count_max_crops(run, fit_samples).sum()
    if crop_count > MAX_CROP_COUNT:
        raise UserError(
            f"Adapting takes up to {MAX_CROP_COUNT} crops, {run.frames.count} from each video, and "
            f"these give {crop_count}. Give fewer, or add them to the data and train again."
        )
    return fit_samples, test_samples


def _encode_captures(
    run: SavedRun, cache: FeatureCache, fit_samples: list[Sample], test_samples: list[Sample]
) -> tuple[EncodedSet, EncodedSet | None, list[str]]:
    """Returns the captures to fit, without those of suspect labels; the test split; and notes."""
    prepared = _prepare_fit_samples(run, fit_samples, "files that show a face")
    test = (
        encode_set(run.prepare_samples(test_samples, REJECT_NO_FACE), cache)
        if test_samples
        else None
    )
    captures = encode_set(prepared, cache)
    is_suspect = _check_labels(run, captures, test)
    if not is_suspect.any():
        return captures, test, []
    # One attack that is fitted as live raises the scores of many others.
    notes = describe_suspect_labels(prepared.samples, is_suspect, "were left out")
    prepared = _prepare_fit_samples(run, [*compress(fit_samples, ~is_suspect)], "plausible files")
    return encode_set(prepared, cache), test, notes


def _write_live_only_run(
    run: SavedRun, samples: Sequence[Sample], dataset_notes: list[str], directory: RunDirectory
) -> None:
    """Writes the model unchanged, with the source run's metrics and scores."""
    notes = check_live_captures(run, samples) + dataset_notes
    run.write_model(directory)
    run.copy_score_files(directory)
    results = build_results(
        "live_only",
        run.results,
        limits=run.config.get("limits"),
        live_only=notes,
        notes=[*restore_notes(run.results), *notes],
    )
    directory.write_results(results, run.trained_on)


def adapt_run(run: SavedRun, dataset: Mapping[str, Any], directory: RunDirectory) -> None:
    """Fits a correction to a new camera's captures, and writes the adapted run.

    Raises, and writes nothing, if the labels are implausible or the model would get worse. Live
    captures alone are only checked, and leave the model unchanged.

    Args:
        run: The source run. Its model is modified in place.
        dataset: The config of a dataset reader. A test split is evaluated and not fitted.
        directory: The output directory.
    """
    dataset_name, samples, notes = read_dataset(dataset)
    fit_samples, test_samples = _split_samples(run, samples)
    require_planes(fit_samples, run.modalities)
    if all(sample.live for sample in fit_samples):
        _write_live_only_run(run, fit_samples, notes, directory)
        return

    cache = FeatureCache(run.model)
    captures, test, label_notes = _encode_captures(run, cache, fit_samples, test_samples)
    notes += label_notes
    prepared = captures.prepared
    trained_on = run.trained_on | ({*prepared.contents} - {""})

    if is_adapted(run.results):
        source_score_file = run.find_score_file(SOURCE_SCORE_FILE)
    else:
        source_score_file = run.find_score_file("validation.csv")
    try:
        anchors, source = encode_source_data(run, cache, source_score_file)
    except (UserError, OSError) as error:
        anchors = captures.features[:0]
        source = None
        if run.trained_on:
            reason = str(error).partition("\n")[0]
            notes.append(f"The run's data was not at hand, so it may have been forgotten. {reason}")
    margin = estimate_margin(source_score_file, captures.scores)

    def fit_subset(mask: np.ndarray) -> Correction:
        subset = captures.features[mask], captures.scores[mask], captures.is_live[mask]
        return fit_correction(*subset, anchors, run.threshold, margin)

    correction = fit_subset(np.ones_like(captures.is_live))
    threshold = correction.threshold

    if test:
        validation = test
        offsets = correction(test.features)
        validation_description = "the test split"
        notes += prepared.collect_caveats("train", set())
        notes += test.prepared.collect_caveats("test", trained_on)
    else:
        validation = captures
        offsets, validation_description, fold_notes = _cross_validate(
            captures, fit_subset, threshold
        )
        notes += fold_notes
        notes += prepared.collect_caveats("new", run.trained_on)
    new_metrics = _compare_metrics(run, validation, offsets, threshold)
    source_metrics = None
    if source:
        source_metrics = _compare_metrics(run, source, correction(source.features), threshold)
    _reject_regression(new_metrics, source_metrics, dataset_name)

    validation_scores = validation.pool_scores(offsets)
    decisions = validation.prepared, validation_scores >= threshold
    limits, limit_notes = relax_limits(run.config.get("limits"), prepared, decisions)
    notes += limit_notes
    if not source_metrics:
        notes.append(NO_SOURCE_DATA_NOTE)
    results = build_results(
        "adapted",
        run.results,
        targets={},
        validation=new_metrics["after"],
        validation_kind=f"{validation_description} of {dataset_name}",
        validation_method="adapted",
        threshold=threshold,
        limits=limits,
        notes=notes,
        adapted={
            "from": run.name if run.results["kind"] == "pretrained" else str(run.location),
            "name": dataset_name,
            "data": prepared.build_record(),
            "new": new_metrics,
            "source": source_metrics,
        },
    )

    correction.add_to_model(run.model)
    run.write_model(directory)
    write_scores(directory.validation_scores, validation.prepared.samples, validation_scores)
    if source_score_file:
        shutil.copyfile(source_score_file, directory.scores / SOURCE_SCORE_FILE)
    directory.write_results(results, trained_on)
