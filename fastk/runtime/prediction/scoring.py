"""Reads captures on every core, and scores their faces in batches."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from fastk.runtime.faces.inputs import Crop
from fastk.runtime.media.images import ImageReader
from fastk.runtime.model import Model, ScoreCrops
from fastk.runtime.prediction.captures import Capture, CaptureReader
from fastk.runtime.prediction.decision import CaptureScores
from fastk.runtime.prediction.keyframes import score_clip
from fastk.runtime.prediction.selection import FaceSelection
from fastk.runtime.prediction.sources import CaptureSource

MAX_PENDING_CAPTURE_COUNT = 32  # captures that wait for their batch to fill


class BatchScorer:
    """Scores photos and clips with a saved model.

    Args:
        model: Gives the crops, the scores and the threshold.
        cache: Whether captions and the features of a frozen backbone are stored and reused.
        selection: Which faces count. The default is all of them.
        modalities: Those of the model's that are read; the others are masked. The default is all.
        exact: Whether a clip's scores must hold at every threshold. Otherwise they may be
            estimated from keyframes, if that does not change the label at the model's threshold.
    """

    def __init__(
        self,
        model: Model,
        cache: bool = False,
        selection: FaceSelection | None = None,
        modalities: Sequence[str] = (),
        exact: bool = False,
    ) -> None:
        self.model, self._cache = model, cache
        self.cropper, self._scorer = model.create_cropper(), model.create_scorer(cache)
        self.batch_size = self._scorer.batch_size
        self._is_exact = exact
        model.caption_crops([], cache)  # so that a captioner that cannot run is reported now
        limits = model.config.get("limits")
        self.reader = CaptureReader(
            self.cropper,
            limits,
            selection or FaceSelection(),
            plane_names=(modalities or model.modalities)[1:],
        )

    @cached_property
    def _texture_scorer(self) -> ScoreCrops | None:
        """Created for the first clip, since photos do not need it."""
        return None if self._is_exact else self.model.create_texture_scorer()

    def limit_crops(self, max_crop_count: int, max_frame_crop_count: int) -> Self:
        """Returns a copy with these limits of `CaptureReader`."""
        limited = copy(self)
        limited.reader = replace(
            self.reader, max_crop_count=max_crop_count, max_frame_crop_count=max_frame_crop_count
        )
        return limited

    def score_crops(self, crops: Sequence[Crop]) -> np.ndarray:
        """Returns the live-minus-spoof logit of each crop."""
        return self._scorer(crops, self.model.caption_crops(crops, self._cache))

    def _score_by_keyframes(self, capture: Capture, score_crops: ScoreCrops) -> np.ndarray | None:
        """Returns a clip's scores and releases its crops. None if keyframes do not apply."""
        if not (capture.clip and capture.crops and self._texture_scorer):
            return None
        crops, capture.crops = capture.crops, []
        names = [name for name in self.cropper.inputs if name not in self.cropper.spectrum_names]
        threshold = self.model.threshold
        return score_clip(capture, crops, names, score_crops, self._texture_scorer, threshold)

    def score_captures(
        self, captures: Sequence[Capture], score_crops: ScoreCrops | None = None
    ) -> list[CaptureScores]:
        """Scores `captures` in one batch. `score_crops` replaces the method of that name."""
        score_crops = score_crops or self.score_crops
        estimates = [self._score_by_keyframes(capture, score_crops) for capture in captures]
        exact_scores = _consume_crops(captures, score_crops)
        results = []
        for capture, estimate, exact in zip(captures, estimates, exact_scores, strict=True):
            scores = exact if estimate is None else estimate
            result = CaptureScores(capture, scores)
            if capture.clip and (frame_indices := result.find_suspect_frames(self.model.threshold)):
                self.reader.read_neighbors(capture, frame_indices)
                (neighbor_scores,) = _consume_crops([capture], score_crops)
                scores = np.concatenate([scores, neighbor_scores])
                result = CaptureScores(capture, scores[: len(capture.detections)])
            results.append(result)
        return results

    def score_source(
        self,
        source: CaptureSource,
        keep_image: bool = False,
        selection: FaceSelection | None = None,
    ) -> CaptureScores:
        """Reads and scores one source in the calling thread."""
        return self.score_captures([self.reader.read_capture(source, keep_image, selection)])[0]

    def __call__(self, sources: Iterable[CaptureSource]) -> Iterator[CaptureScores]:
        """Scores `sources` in order, with only a few captures in memory at a time."""
        pending: list[Capture] = []
        for capture in self._prefetch_captures(sources):
            pending.append(capture)
            crop_count = sum(len(capture.crops) for capture in pending)
            if len(pending) == MAX_PENDING_CAPTURE_COUNT or crop_count >= self.batch_size:
                yield from self.score_captures(pending)
                pending = []
        yield from self.score_captures(pending)

    def _prefetch_captures(self, sources: Iterable[CaptureSource]) -> Iterator[Capture]:
        thread_count = cv2.getNumberOfCPUs()
        executor, futures = ThreadPoolExecutor(thread_count), deque[Future[Capture]]()
        try:
            for source in sources:
                futures.append(executor.submit(self.reader.read_capture, source))
                if isinstance(
                    source, ImageReader
                ):  # the caller may seek in a PIL image, or reuse it
                    futures[-1].result()
                if len(futures) > 2 * thread_count:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            executor.shutdown(wait=False, cancel_futures=True)


def _consume_crops(captures: Sequence[Capture], score_crops: ScoreCrops) -> list[np.ndarray]:
    """Returns the scores of each capture's crops, and releases the crops."""
    crops = [crop for capture in captures for crop in capture.crops]
    scores = score_crops(crops).astype(float) if crops else np.empty(0)
    ends = np.cumsum([len(capture.crops) for capture in captures], dtype=int)
    for capture in captures:
        capture.crops = []
    return np.split(scores, ends)[:-1]
