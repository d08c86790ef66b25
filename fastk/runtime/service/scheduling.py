"""Shares the decoders and the model between concurrent requests, so that none starves the others.

Each request runs on its own thread. Photos and clips have separate limits on concurrent decoding,
and a request submits its crops to the model a few at a time.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Condition, Event, Semaphore, Thread

import cv2
import numpy as np
from more_itertools import sliced

from fastk.runtime.faces.inputs import Crop
from fastk.runtime.media.images import ImageReader, UnreadableError
from fastk.runtime.prediction.decision import CaptureScores
from fastk.runtime.prediction.scoring import BatchScorer
from fastk.runtime.prediction.selection import FaceSelection
from fastk.runtime.prediction.sources import SourceWithPlanes, Upload
from fastk.runtime.service.uploads import RequestUpload

MAX_REQUEST_CROP_COUNT, MAX_FRAME_CROP_COUNT = 512, 64
CLIPS_PER_CPU = 2  # in progress at once; each holds its crops in memory
CANCEL_POLL_SECONDS = 0.1


class RequestCancelled(BaseException):
    """Stops a request's thread. It is no Exception, which a decoder would report as an error."""


class Cancellation(Event):
    def raise_if_set(self) -> None:
        if self.is_set():
            raise RequestCancelled


@dataclass(frozen=True)
class ScoringJob:
    crops: Sequence[Crop]
    cancellation: Cancellation
    scores: Future[np.ndarray] = field(default_factory=Future)


def _is_photo(upload: Upload) -> bool:
    try:
        return len(ImageReader(upload.file, upload.limits)) == 1
    except UnreadableError:
        return False


@contextmanager
def _acquire_slot(slots: Semaphore, cancellation: Cancellation) -> Iterator[None]:
    while not slots.acquire(timeout=CANCEL_POLL_SECONDS):
        cancellation.raise_if_set()
    try:
        yield
    finally:
        slots.release()


class RequestScheduler:
    """No job waits for a batch to fill: batches grow only while the model is busy."""

    def __init__(self, batch_scorer: BatchScorer) -> None:
        self._batch_scorer = batch_scorer.limit_crops(MAX_REQUEST_CROP_COUNT, MAX_FRAME_CROP_COUNT)
        self._batch_size = batch_scorer.batch_size
        self._job_size = max(1, self._batch_size // 2)
        self._photo_slots = Semaphore(cv2.getNumberOfCPUs())
        self._clip_slots = Semaphore(CLIPS_PER_CPU * cv2.getNumberOfCPUs())
        # The model alternates between requests that fit in one job, and larger ones.
        self._small_jobs, self._large_jobs = deque[ScoringJob](), deque[ScoringJob]()
        self._changed = Condition()
        Thread(target=self._run_model, daemon=True).start()

    def score_upload(
        self,
        upload: Upload,
        cancellation: Cancellation,
        keep_image: bool = False,
        selection: FaceSelection | None = None,
    ) -> CaptureScores:
        """Blocks until `upload` is scored. Raises RequestCancelled once `cancellation` is set."""
        limits = replace(upload.limits, check_cancelled=cancellation.raise_if_set)
        upload = replace(upload, limits=limits)
        with ExitStack() as slot:
            is_photo = _is_photo(upload)
            slots = self._photo_slots if is_photo else self._clip_slots
            slot.enter_context(_acquire_slot(slots, cancellation))
            source = SourceWithPlanes(
                upload, upload.planes if isinstance(upload, RequestUpload) else {}
            )
            capture = self._batch_scorer.reader.read_capture(source, keep_image, selection)
            if is_photo:
                slot.close()
            score_crops = partial(self._score_crops, cancellation)
            return self._batch_scorer.score_captures([capture], score_crops)[0]

    def _score_crops(self, cancellation: Cancellation, crops: Sequence[Crop]) -> np.ndarray:
        queue = self._small_jobs if len(crops) <= self._job_size else self._large_jobs
        scores = []
        for job_crops in sliced(crops, self._job_size):
            job = ScoringJob(job_crops, cancellation)
            with self._changed:
                queue.append(job)
                self._changed.notify()
            scores.append(job.scores.result())
        return np.concatenate(scores)

    def _pop_batch(self, queue: deque[ScoringJob], max_crop_count: int) -> list[ScoringJob]:
        jobs, crop_count = [], 0
        while queue and crop_count < max_crop_count:
            job = queue.popleft()
            if job.cancellation.is_set():
                job.scores.set_exception(RequestCancelled())
            else:
                jobs.append(job)
                crop_count += len(job.crops)
        return jobs

    def _score_batch(self, jobs: list[ScoringJob]) -> None:
        try:
            scores = self._batch_scorer.score_crops([crop for job in jobs for crop in job.crops])
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].scores.set_exception(error)
                return
            for job in jobs:  # so that one request's failure affects no other
                self._score_batch([job])
            return
        ends = np.cumsum([len(job.crops) for job in jobs])
        for job, job_scores in zip(jobs, np.split(scores, ends[:-1]), strict=True):
            job.scores.set_result(job_scores)

    def _run_model(self) -> None:
        queue_limits = (self._small_jobs, self._batch_size), (self._large_jobs, self._job_size)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._small_jobs or self._large_jobs)
            for queue, max_crop_count in queue_limits:
                if jobs := self._pop_batch(queue, max_crop_count):
                    self._score_batch(jobs)
