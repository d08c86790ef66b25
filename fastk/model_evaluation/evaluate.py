"""Evaluates a saved model: by the decision rule on user data, or by a benchmark's protocol."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import always_iterable

from fastk.cache.storage import hash_file_cached
from fastk.data.dataset import PreparedSet
from fastk.data.modality_checks import describe_missing_modalities
from fastk.data.splits.protocol import Protocol, require_both_classes
from fastk.errors import UserError
from fastk.evaluation.evaluators import Evaluation, Metrics
from fastk.evaluation.metrics import Scores
from fastk.evaluation.run_results import restore_notes
from fastk.evaluation.saved_evaluation import LEAK_NOTE_KINDS, FileDecision
from fastk.evaluation.score_files import make_scores, read_scores
from fastk.model_evaluation.evaluation_set import (
    DATA_CHANGED_MESSAGE,
    EvaluationSet,
    exclude_duplicates,
    select_evaluation_set,
)
from fastk.runs.saved_model import REJECT_NO_FACE, SavedModel
from fastk.runtime.calibration.record import get_calibration_digests
from fastk.runtime.calibration.scoring import describe_face_selection, score_samples
from fastk.runtime.common.construction import construct_from_options
from fastk.runtime.datasets.tables import read_table
from fastk.runtime.prediction.predictions import Prediction, get_class_name
from fastk.runtime.prediction.selection import FaceSelection
from fastk.structures import Note, Sample

ALL_FACES = FaceSelection()
NO_FACE_LABELS = ["no_face", "error"]
RECORDED_SCORES_NOTE = (
    "These are the validation scores that the run recorded. To test the model itself, give it "
    "other captures with --data."
)


@dataclass(frozen=True)
class Result:
    """A model's metrics on some data, and its score for each file.

    Attributes:
        name: The name of the data.
        metrics: The metrics object, with rates as fractions.
        notes: Caveats about the data, as sentences.
        scores: [files]. A file is live if its score is at least the threshold. NaN stands for a
            file that is rejected at any threshold, as one with no face is.
        labels: [files]; 1 is live.
        paths: [files].
        decisions: Each file's `sample`, `label` and `reason`. Empty for recorded scores.
    """

    name: str
    metrics: Metrics
    notes: list[str]
    scores: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    paths: np.ndarray = field(repr=False)
    decisions: Sequence[FileDecision] = field(default=(), repr=False)


def _predict_samples(
    model: SavedModel, samples: list[Sample], face_selection: FaceSelection
) -> tuple[PreparedSet, np.ndarray, list[Prediction]]:
    """Applies the rule of `predict`. Returns the files' record, scores [files] and predictions."""
    scores, predictions = score_samples(model, samples, "Testing", face_selection)
    errors = [prediction.error for prediction in predictions if prediction.error]
    digests = [
        "" if prediction.error else hash_file_cached(Path(str(prediction.path)))
        for prediction in predictions
    ]
    has_face = [prediction.label not in NO_FACE_LABELS for prediction in predictions]
    prepared = PreparedSet(samples, [], np.flatnonzero(has_face), digests, None, errors)
    return prepared, scores, predictions


def _build_result(
    model: SavedModel,
    name: str,
    scores: Scores,
    notes: list[str],
    paths: Sequence[str] = (),
    predictions: Sequence[Prediction] = (),
) -> Result:
    metrics = Evaluation(model.config["evaluators"])(scores, model.threshold)
    metrics["selection"] = model.selection
    is_live = scores.origins.live
    if predictions:
        predicted_labels = [prediction.label for prediction in predictions]
        for key, labels in {"no_face": NO_FACE_LABELS, "retry": ["retry"]}.items():
            has_label = np.isin(predicted_labels, labels)
            metrics[key] = {
                "live": float(has_label[is_live].mean()),
                "spoof": float(has_label[~is_live].mean()),
            }
    if reasons := Counter(prediction.reason for prediction in predictions if prediction.reason):
        counts = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
        notes.append(
            f"{reasons.total()} of {len(is_live)} files are retry, and so rejected: {counts}."
        )
    notes += model.threshold_notes
    return Result(name, metrics, notes, scores.values, is_live.astype(int), np.array(paths, str))


def evaluate_model(
    model: SavedModel,
    dataset: Mapping[str, Any] | None = None,
    split: str | None = None,
    face_selection: FaceSelection = ALL_FACES,
) -> Result:
    """Evaluates `model` at its threshold: by default on its target, or else its validation data.

    Args:
        model: A run or an export.
        dataset: A reader's config. Its test split is used if it has one, and otherwise all of it.
        split: One of the run's splits, instead of `dataset`.
        face_selection: The faces of `dataset` that count.
    """
    if evaluation_set := select_evaluation_set(model, dataset, split):
        return _evaluate_set(
            model, evaluation_set, is_external=bool(dataset), face_selection=face_selection
        )
    score_file = model.validation_scores
    if not score_file:
        raise UserError("This model has no test or validation data. Give --data or --protocol.")
    paths = read_table(score_file, ("score",)).get_column("path")
    scores = read_scores(score_file)
    return _build_result(model, "validation", scores, [RECORDED_SCORES_NOTE], paths)


def _find_shared_datasets(training_protocol: Mapping[str, Any], protocol: Protocol) -> set[str]:
    """Returns the public datasets that are both a training source and the target of `protocol`."""
    sources, targets = (
        [*always_iterable(training_protocol.get(key))] for key in ("sources", "target")
    )
    source_types = {
        dataset["type"]
        for name, dataset in training_protocol["datasets"].items()
        if name not in targets and (name in sources or not sources)
    }
    target_types = {
        dataset["type"]
        for name, dataset in protocol.datasets.items()
        if name in protocol.targets or not protocol.targets
    }
    return (source_types & target_types) - {"folder", "manifest"}


def evaluate_protocol(model: SavedModel, protocol_config: Mapping[str, Any]) -> Result:
    """Evaluates on the target of `protocol_config`, with its frames and the model's crop."""
    protocol = construct_from_options(Protocol, protocol_config)
    training_protocol = model.config["protocol"]
    samples, notes = protocol.build_test_set(model.config["data_root"])
    crop = training_protocol["crop"] | {"no_face": protocol.crop.get("no_face", "reject")}
    model = copy(model)
    model.config = model.config | {"protocol": {**protocol_config, "crop": crop}}
    shared = _find_shared_datasets(training_protocol, protocol)
    is_trained = bool(model.trained_on - get_calibration_digests(model.calibration))
    if is_trained and shared:
        notes.append(f"The model was trained on {min(shared)}, so these cameras are not new to it.")

    samples, duplicates = exclude_duplicates(samples, model.trained_on)
    evaluation_set = EvaluationSet(protocol.target_name, samples, duplicates, notes)
    result = _evaluate_set(model, evaluation_set, is_external=False)
    has_leak = any(getattr(note, "kind", "") in LEAK_NOTE_KINDS for note in result.notes)
    if not is_trained:
        result.notes.append("fastk did not train this model, so cannot tell what data it has seen.")
    elif not (duplicates or has_leak):
        result.notes.append("The model was trained and validated on none of these files.")
    return result


def _require_scores_for_both_classes(
    samples: Sequence[Sample], scores: np.ndarray, predictions: Sequence[Prediction]
) -> None:
    """Raises UserError, with the most frequent cause, if all `scores` of one class are NaN."""
    for class_name, is_live in (("live", True), ("spoof", False)):
        indices = [index for index, sample in enumerate(samples) if sample.live == is_live]
        if not np.isnan(scores[indices]).all():
            continue
        causes = Counter(predictions[index].reason or predictions[index].label for index in indices)
        cause, count = causes.most_common(1)[0]
        message = (
            f"The model can score none of the {len(indices)} {class_name} files: "
            f"{count} are {cause}."
        )
        if cause == "too_close":
            message += " Test on whole frames, or train on captures like these."
        raise UserError(message)


def _is_benchmark_sample(sample: Sample) -> bool:
    """Whether the sample is in a form that `predict` does not read."""
    if any(plane.channel is not None or not plane.registered for plane in sample.planes):
        return True
    is_container = sample.path.suffix in (".hdf5", ".npz")
    return bool(sample.shipped) or sample.position is not None or is_container


def _get_label(score: float, digest: str, threshold: float) -> str:
    """Returns the label of a benchmark's sample. An unreadable file has an empty `digest`."""
    if np.isfinite(score):
        return get_class_name(score >= threshold)
    return "no_face" if digest else "error"


def _describe_calibration_files(
    model: SavedModel, evaluation_set: EvaluationSet, prepared: PreparedSet
) -> list[str]:
    """Returns notes on the files that set the threshold: those left out, and those tested."""
    digests = get_calibration_digests(model.calibration)
    excluded = [path for path, digest in evaluation_set.duplicates.items() if digest in digests]
    files = zip(prepared.samples, prepared.contents, strict=True)
    tested = [sample.path for sample, digest in files if digest in digests]
    notes: list[str] = []
    if excluded:
        notes.append(
            f"{len(excluded)} files, such as {excluded[0]}, set the threshold in calibration, and "
            "were left out of the test."
        )
    if tested:
        text = (
            f"{len(tested)} of {len(prepared.samples)} test files, such as {tested[0]}, set the "
            "threshold in calibration. This is not an independent test, and its rates are "
            "optimistic: test on other captures, of other people."
        )
        notes.append(Note.from_text("calibration_leak", text))
    return notes


def _evaluate_set(
    model: SavedModel,
    evaluation_set: EvaluationSet,
    is_external: bool,
    face_selection: FaceSelection = ALL_FACES,
) -> Result:
    """If `is_external`, no protocol applies, so a sample with no face is rejected."""
    samples = evaluation_set.samples
    require_both_classes(samples, evaluation_set.name)
    predictions: list[Prediction] = []
    if any(map(_is_benchmark_sample, samples)):
        if options := face_selection.format_options():
            raise UserError(
                f"{options} cannot be used: {evaluation_set.name} has a benchmark's samples, "
                "which are scored on one face each."
            )
        prepared = model.prepare_samples(samples, REJECT_NO_FACE if is_external else None)
        crop_scores = model.create_scorer(cache=True)(prepared.crops, prepared.captions)
        file_scores = prepared.pool_scores(crop_scores)
    else:
        prepared, file_scores, predictions = _predict_samples(model, samples, face_selection)
    if evaluation_set.fingerprint not in (None, prepared.build_record()["fingerprint"]):
        raise UserError(DATA_CHANGED_MESSAGE)

    calibration_digests = get_calibration_digests(model.calibration)
    duplicates = evaluation_set.duplicates.items()
    prepared.copies = {
        path: digest for path, digest in duplicates if digest not in calibration_digests
    }
    is_validation = not is_external and evaluation_set.name == "validation"
    training_digests = model.trained_on - calibration_digests
    notes = evaluation_set.notes + _describe_calibration_files(model, evaluation_set, prepared)
    notes += prepared.collect_caveats("test", set() if is_validation else training_digests)
    notes += describe_missing_modalities(samples, model.modalities, "test")
    if not training_digests:
        stored_notes = restore_notes(model.results) if "notes" in model.results else []
        notes += [note for note in stored_notes if note.kind != "calibration"]
    if predictions:
        _require_scores_for_both_classes(samples, file_scores, predictions)
        notes += describe_face_selection(face_selection, file_scores, predictions)
    paths = [str(sample.path) for sample in samples]
    scores = make_scores(samples, file_scores)
    result = _build_result(model, evaluation_set.name, scores, notes, paths, predictions)
    if predictions:
        labels = [(prediction.label, prediction.reason) for prediction in predictions]
    else:
        labels = [
            (_get_label(score, digest, model.threshold), None)
            for score, digest in zip(scores.values, prepared.contents, strict=True)
        ]
    decisions = [
        FileDecision(sample, *label) for sample, label in zip(samples, labels, strict=True)
    ]
    return replace(result, decisions=decisions)


def extract_features(
    model: SavedModel, dataset: Mapping[str, Any] | None, split: str | None
) -> np.ndarray:
    """Returns the backbone's features, [files, width], averaged over each file's crops.

    The parameters are those of `evaluate_model`. A file with no face gets NaN.
    """
    network = model.model
    evaluation_set = select_evaluation_set(model, dataset, split)

    from fastk.batching.feature_cache import FeatureCache
    from fastk.batching.loader import BatchLoader

    samples = evaluation_set.samples if evaluation_set else model.partition.splits["train"]
    prepared = model.prepare_samples(samples, REJECT_NO_FACE if dataset else None)
    sums = np.zeros((len(samples), network.backbone.width), np.float32)
    if prepared.crops:
        loader = BatchLoader(prepared.crops, prepared.captions, FeatureCache(network))
        np.add.at(sums, prepared.sample_indices, loader.encode_crops()[0])
    counts = np.bincount(prepared.sample_indices, minlength=len(samples)).astype(np.float32)
    return sums / np.where(counts, counts, np.nan)[:, None]
