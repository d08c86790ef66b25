"""Scores labelled files by the decision rule."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fastk.runtime.common.progress import create_progress_bar
from fastk.runtime.datasets.samples import Sample
from fastk.runtime.datasets.unreadable import create_unreadable_error, exceeds_failure_limit
from fastk.runtime.model import Model
from fastk.runtime.prediction.predictions import Prediction
from fastk.runtime.prediction.scoring import BatchScorer
from fastk.runtime.prediction.selection import FaceSelection
from fastk.runtime.prediction.sources import SourceWithPlanes


def score_samples(
    model: Model, samples: Sequence[Sample], description: str, face_selection: FaceSelection
) -> tuple[np.ndarray, list[Prediction]]:
    """Returns each file's highest live threshold, or NaN, [files]; and its prediction.

    Raises if too many files cannot be read. `description` labels the progress bar.
    """
    scores, predictions = [], []
    sources = map(SourceWithPlanes.from_sample, samples)
    with create_progress_bar(description, len(samples), "file", delay=3) as bar:
        scorer = BatchScorer(model, cache=True, selection=face_selection, exact=True)
        for capture_scores in scorer(sources):
            scores.append(capture_scores.decisive_score)
            predictions.append(replace(capture_scores.decide(model.threshold), faces=[]))
            bar.update()
    errors = [prediction.error for prediction in predictions if prediction.error]
    if exceeds_failure_limit(len(errors), len(samples)):
        raise create_unreadable_error(errors, len(samples))
    return np.array(scores), predictions


def describe_face_selection(
    face_selection: FaceSelection, scores: np.ndarray, predictions: Sequence[Prediction]
) -> Iterator[str]:
    """Yields notes on which faces gave `scores` and `predictions`, from `score_samples`."""
    if options := face_selection.format_options():
        yield (
            f"The captures were judged with {options}, which the model does not store. The rates "
            "hold only with the same options."
        )
    file_count = sum(
        prediction.score is not None and score < prediction.score
        for score, prediction in zip(scores, predictions, strict=True)
    )
    if file_count:
        yield (
            f"Warning: in {file_count} of {len(scores)} files, the score is that of a face other "
            "than the largest. A portrait in view lowers a calibrated threshold, and hides "
            "accepted attacks. Give the --roi or --face-policy that you will deploy."
        )
