"""Measures a model's error rates on degraded captures, one condition at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastk.cache.storage import hash_file_cached
from fastk.errors import UserError
from fastk.evaluation.reliability import find_coverage_caveats
from fastk.evaluation.score_files import make_scores
from fastk.model_evaluation.conditions import CONDITIONS
from fastk.model_evaluation.evaluation_set import select_evaluation_set
from fastk.runs.saved_model import SavedModel
from fastk.runtime.common.progress import create_progress_bar
from fastk.runtime.faces.detectors import Face
from fastk.runtime.media.images import UnreadableError
from fastk.runtime.media.opening import open_capture, try_file
from fastk.runtime.prediction.scoring import BatchScorer
from fastk.structures import Sample

CASES = [("none", 0.0)]  # (condition, level)
CASES += [(name, level) for name, condition in CONDITIONS.items() for level in condition.levels]


@dataclass(frozen=True)
class StressResult:
    """Error rates in one case, as fractions. Every label but `live` is a rejection."""

    condition: str
    level: float | None
    unit: str
    apcer: float  # of all attacks together
    bpcer: float
    hter: float
    retry: float  # of the live captures


def _read_middle_frame(path: Path) -> np.ndarray:
    capture = open_capture(path)
    for _, image in capture.read_frames({len(capture) // 2}):
        return image
    raise UnreadableError("it has no frame")


def _generate_cases(image: np.ndarray, scorer: BatchScorer) -> Iterator[np.ndarray]:
    """Yields a version of `image` for each of CASES."""
    faces = scorer.cropper.finder(image)
    height, width = image.shape[:2]
    face = faces[0] if faces else Face(np.array([0, 0, width, height]))
    yield image
    for name, level in CASES[1:]:
        yield np.ascontiguousarray(CONDITIONS[name].degrade(image, face, level))


def _compute_result(
    condition: str, level: float, labels: np.ndarray, is_live: np.ndarray
) -> StressResult:
    """`labels` are the predicted labels and `is_live` the true classes, both [files]."""
    apcer = float(np.mean(labels[~is_live] == "live"))
    bpcer = float(np.mean(labels[is_live] != "live"))
    return StressResult(
        condition=condition,
        level=level or None,
        unit=CONDITIONS[condition].unit if level else "",
        apcer=apcer,
        bpcer=bpcer,
        hter=(apcer + bpcer) / 2,
        retry=float(np.mean(labels[is_live] == "retry")),
    )


def _describe_sample(samples: Sequence[Sample]) -> list[str]:
    """Returns notes on the size of the sample, and on what it cannot show."""
    origins = make_scores(samples, np.zeros(len(samples))).origins
    live_count, spoof_count = origins.clips_per_class
    # The one-sided Clopper-Pearson bound for no error in n independent trials.
    bpcer_bound, apcer_bound = (1 - 0.05 ** (1 / count) for count in (live_count, spoof_count))
    caveats = find_coverage_caveats(origins)
    return [
        f"{origins.live.sum()} live and {(~origins.live).sum()} spoof captures.",
        f"With {live_count} live and {spoof_count} spoof clips or files, a rate of 0.0 shows at "
        f"best that BPCER is under {bpcer_bound:.1%} and APCER under {apcer_bound:.1%}, with 95% "
        "confidence.",
        *(item["text"] for item in caveats if item["kind"] not in ("loose_images", "one_subject")),
    ]


def run_stress_test(
    model: SavedModel, dataset: Mapping[str, Any] | None
) -> tuple[list[StressResult], list[str]]:
    """Returns a result for each of CASES, and notes on the data.

    `model` and `dataset` select files as in `evaluate_model`. A video's middle frame is used.
    """
    if len(model.modalities) > 1:
        raise UserError(
            f"stress degrades only colour images, and the model reads {[*model.modalities]}."
        )
    evaluation_set = select_evaluation_set(model, dataset)
    if not evaluation_set:
        raise UserError("This model has no test or validation data. Specify captures with --data.")
    scorer = BatchScorer(model)
    notes = list(evaluation_set.notes)
    readable_samples: list[Sample] = []

    def generate_frames() -> Iterator[np.ndarray]:
        for sample in evaluation_set.samples:
            frame = try_file(_read_middle_frame, sample.path)
            if isinstance(frame, UnreadableError):
                notes.append(f"Skipped {frame}")
            else:
                readable_samples.append(sample)
                yield from _generate_cases(frame, scorer)

    labels = []
    image_count = len(evaluation_set.samples) * len(CASES)
    with create_progress_bar("Stress testing", image_count, "image", delay=3) as bar:
        for capture_scores in scorer(generate_frames()):
            labels.append(capture_scores.decide(model.threshold).label)
            bar.update()
    is_live = np.array([sample.live for sample in readable_samples])
    if len(set(is_live)) < 2:
        raise UserError(f"{evaluation_set.name} needs live and spoof captures that can be read.")
    labels_by_case = np.reshape(labels, (len(readable_samples), len(CASES))).T
    results = [
        _compute_result(condition, level, case_labels, is_live)
        for (condition, level), case_labels in zip(CASES, labels_by_case, strict=True)
    ]
    if dataset:
        digests = (hash_file_cached(sample.path) for sample in readable_samples)
        if count := sum(digest in model.trained_on for digest in digests):
            notes.append(
                f"{count} files were trained or validated on, so the rates are optimistic."
            )
    return results, [*_describe_sample(readable_samples), *notes, *model.threshold_notes]
