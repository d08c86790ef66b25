"""Detects and crops the faces that the decision on one photo or clip depends on."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from hashlib import file_digest
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fastk.runtime.faces.cropper import FaceCropper
from fastk.runtime.faces.detectors import Face
from fastk.runtime.faces.inputs import QUALITY, Crop
from fastk.runtime.faces.planes import crop_plane
from fastk.runtime.faces.quality import Limits, find_quality_failure
from fastk.runtime.media.images import ImageReader, TooLargeError, UnreadableError
from fastk.runtime.media.opening import open_capture, try_file
from fastk.runtime.media.video import VideoReader
from fastk.runtime.prediction.frame_faces import FrameFaces, TooManyFacesError, crop_frame_faces
from fastk.runtime.prediction.planes import CapturePlanes
from fastk.runtime.prediction.predictions import Box, Landmarks, ScoredFace
from fastk.runtime.prediction.sampling import CutDetector, FrameSampler
from fastk.runtime.prediction.selection import FaceSelection
from fastk.runtime.prediction.sources import CaptureSource, InvalidSource, SourceWithPlanes, Upload
from fastk.runtime.prediction.spectrum_history import SpectrumHistory

MAX_CROP_COUNT = 2048  # per file, which bounds its memory
MAX_SCORED_CUT_COUNT = 64
MAX_THREADS_PER_CLIP = 3  # cropping takes about twice as long as decoding
IN_MEMORY_PATH = Path("image")


@dataclass(frozen=True)
class Detection:
    """One face in one frame."""

    frame: int
    box: Box
    quality_failure: str | None = None  # the first of the model's limits that the face is below
    landmarks: Landmarks | None = None
    box_index: int | None = None  # into the selection's `boxes`, if it has any

    @property
    def side(self) -> int:
        """The shorter side of the box, in pixels."""
        return min(self.box[2:])


@dataclass
class Capture:
    """A photo or a clip with its detected faces.

    Attributes:
        path: None for an image in memory.
        detections: Those of one frame are consecutive, the largest first. With the selection's
            `boxes`, they are in the order of those.
        crops: One for each detection that has not been scored yet.
        timelines: Sequences of frame indices that each represent the whole capture. A frame
            occurs as many times as it weighs.
        neighborhoods: Sequences of frame indices around frames that scored far below the threshold.
        cut_frames: The index of the first frame after each cut.
        reason: Why the capture is not live at any score.
        is_low_quality: Whether `reason` is a quality failure, so that it is not spoof either.
        is_too_large: Whether `error` is that the file is over a limit.
        image: The RGB pixels of a photo, if the reader was asked to keep them.
        selection: Which faces were cropped, and which of them count.
        unmatched_faces: What to report for each of the selection's `boxes` that has no detection.
        planes: Reads the depth and infrared of each frame.
    """

    path: str | None
    detections: list[Detection] = field(default_factory=list)
    crops: list[Crop] = field(default_factory=list)
    timelines: list[list[int]] = field(default_factory=list)
    neighborhoods: list[list[int]] = field(default_factory=list)
    cut_frames: list[int] = field(default_factory=list)
    reason: str | None = None
    is_low_quality: bool = False
    error: str | None = None
    is_too_large: bool = False
    image: np.ndarray | None = None
    clip: tuple[ImageReader | VideoReader, FrameSampler] | None = None
    selection: FaceSelection = field(default_factory=FaceSelection)
    unmatched_faces: list[ScoredFace] = field(default_factory=list)
    spectra: SpectrumHistory = field(default_factory=SpectrumHistory)
    planes: CapturePlanes | None = None

    def get_shot_index(self, frame_index: int) -> int:
        return bisect_right(self.cut_frames, frame_index)

    def group_by_frame(self) -> dict[int, list[int]]:
        """Returns the indices into `detections` of each frame that shows a face."""
        indices_by_frame: dict[int, list[int]] = {}
        for index, detection in enumerate(self.detections):
            indices_by_frame.setdefault(detection.frame, []).append(index)
        return indices_by_frame


def find_majority_failure(failures: Iterable[str | None]) -> str | None:
    """Returns the most common quality failure if more than half of the entries are failures."""
    counts = Counter(failures)
    pass_count = counts.pop(None, 0)
    return counts.most_common(1)[0][0] if counts.total() > pass_count else None


def _round_landmarks(face: Face) -> Landmarks | None:
    if face.landmarks is None:
        return None
    return tuple((round(x, 2), round(y, 2)) for x, y in face.landmarks.tolist())


def _start_task[T](executor: ThreadPoolExecutor, function: Callable[[], T]) -> Callable[[], T]:
    """Returns a function that waits for the result of `function`."""
    try:
        return executor.submit(function).result
    except RuntimeError:  # an executor takes no task once the main thread has ended
        return function


def _read_ahead[T](items: Iterable[T], count: int) -> Iterator[T]:
    """Yields each item only after `count` later ones have been produced, or all of them."""
    buffer = deque[T]()
    for item in items:
        buffer.append(item)
        if len(buffer) > count:
            yield buffer.popleft()
    yield from buffer


def _compute_seed(source: Path | ImageReader | Upload) -> int:
    if isinstance(source, ImageReader):
        return 0
    file: Any
    with nullcontext(source.file) if isinstance(source, Upload) else source.open("rb") as file:
        file.seek(0)
        return int(file_digest(file, "sha256").hexdigest(), 16)


def open_media(source: Path | ImageReader | Upload) -> ImageReader | VideoReader:
    if isinstance(source, Upload):
        return open_capture(Path(source.name or IN_MEMORY_PATH), source.file, source.limits)
    return source if isinstance(source, ImageReader) else open_capture(source)


@dataclass(frozen=True)
class CaptureReader:
    """Reads sources into captures. It is thread-safe.

    Attributes:
        limits: The model's quality limits.
        selection: The default of `read_capture`.
        max_crop_count: A capture with more faces in all is `several_faces`, and is not scored.
        max_frame_crop_count: The same limit for one frame.
        plane_names: The modalities other than RGB that a source must have.
    """

    cropper: FaceCropper
    limits: Limits = None
    selection: FaceSelection = field(default_factory=FaceSelection)
    max_crop_count: int = MAX_CROP_COUNT
    max_frame_crop_count: int = MAX_CROP_COUNT
    plane_names: Sequence[str] = ()

    def read_capture(
        self,
        source: CaptureSource,
        keep_image: bool = False,
        selection: FaceSelection | None = None,
    ) -> Capture:
        """A source that cannot be read gives a capture with an `error`."""
        inputs = source if isinstance(source, SourceWithPlanes) else SourceWithPlanes(source, {})
        source = inputs.colour
        if isinstance(source, InvalidSource):
            return Capture(source.name, error=f"{source.name}: {source.cause}")
        capture = Capture(str(source) if isinstance(source, Path) else None)
        capture.selection = selection or self.selection
        if isinstance(source, Upload):
            capture.path = source.name

        def read_source() -> None:
            if isinstance(source, np.ndarray):
                capture.planes = CapturePlanes(inputs, self.plane_names, 1)
                self._read_image(capture, source, keep_image)
                return
            media = open_media(source)
            if not media.frame_durations.size:
                raise UnreadableError("it holds no frame")
            capture.planes = CapturePlanes(inputs, self.plane_names, len(media))
            if len(media) == 1:
                for frame in media.iterate_frames():
                    self._read_image(capture, frame.read_pixels(), keep_image)
            elif capture.selection.boxes is not None:
                raise UnreadableError("boxes apply to one image, and it has several frames")
            else:
                sampler = FrameSampler(media.frame_durations, _compute_seed(source))
                self._read_clip(capture, media, sampler)
            if media.is_truncated and capture.detections:
                capture.reason = "too_short"

        self._record_errors(capture, read_source, on_disk=isinstance(source, Path))
        return capture

    def read_neighbors(self, capture: Capture, frame_indices: Iterable[int]) -> None:
        """Adds to a clip the faces in the frames around each of `frame_indices`."""
        if not capture.clip:
            return
        media, sampler = capture.clip
        capture.neighborhoods = [sampler.sample_neighbors(index) for index in frame_indices]
        unread_indices = set().union(*capture.neighborhoods).difference(*capture.timelines)

        def read_frames() -> None:
            self._add_frames(capture, media.read_frames(unread_indices))

        self._record_errors(capture, read_frames, on_disk=isinstance(media.source, Path))

    @staticmethod
    def _record_errors(capture: Capture, read: Callable[[], None], on_disk: bool) -> None:
        try:
            error = try_file(lambda _: read(), Path(capture.path or IN_MEMORY_PATH), on_disk)
        except TooManyFacesError:
            capture.reason = "several_faces"
        else:
            if error is None:
                return
            capture.error, capture.is_too_large = str(error), isinstance(error, TooLargeError)
        capture.detections, capture.crops = [], []

    def _crop_faces(self, capture: Capture, image: np.ndarray) -> FrameFaces:
        max_face_count = min(self.max_crop_count, self.max_frame_crop_count)
        return crop_frame_faces(self.cropper, capture.selection, max_face_count, image)

    def _add_faces(self, capture: Capture, frame_index: int, frame: FrameFaces) -> str | None:
        """Adds the frame's faces to `capture`. Returns the retry reason of any blank one."""
        if len(capture.detections) + len(frame.faces) > self.max_crop_count:
            raise TooManyFacesError
        planes = capture.planes.read_frame(frame_index, frame.shape) if capture.planes else {}
        for item in frame.faces:
            inputs = item.inputs
            inputs |= {name: crop_plane(name, plane, item.region) for name, plane in planes.items()}
            inputs |= capture.spectra.average_spectra(
                {name: inputs[name] for name in self.cropper.spectrum_names},
                item.box,
                frame_index,
                capture.get_shot_index(frame_index),
            )
            failure = find_quality_failure(inputs[QUALITY], self.limits) if self.limits else None
            landmarks = _round_landmarks(item.face)
            capture.detections.append(
                Detection(frame_index, item.box, failure, landmarks, item.box_index)
            )
            capture.crops.append(
                Crop.from_arrays(inputs, Path(capture.path or IN_MEMORY_PATH), frame_index)
            )
        return frame.blank_reason

    def _add_frames(self, capture: Capture, frames: Iterable[tuple[int, np.ndarray]]) -> str | None:
        """Adds each frame's faces in order, while this thread decodes the next `frames`.

        Returns the last retry reason of a blank face.
        """
        thread_count = min(MAX_THREADS_PER_CLIP, cv2.getNumberOfCPUs())
        blank_reason = None
        with ThreadPoolExecutor(thread_count) as executor:
            tasks = (
                (frame_index, _start_task(executor, partial(self._crop_faces, capture, image)))
                for frame_index, image in frames
            )
            for frame_index, get_faces in _read_ahead(tasks, thread_count):
                blank_reason = self._add_faces(capture, frame_index, get_faces()) or blank_reason
        return blank_reason

    def _read_image(self, capture: Capture, image: np.ndarray, keep_image: bool) -> None:
        capture.timelines = [[0]]
        capture.image = image if keep_image else None
        capture.unmatched_faces = capture.selection.list_unmatched_faces(image)
        blank_reason = self._add_faces(capture, 0, self._crop_faces(capture, image))
        _set_retry_reason(capture, capture.timelines, blank_reason)

    def _read_clip(
        self, capture: Capture, media: ImageReader | VideoReader, sampler: FrameSampler
    ) -> None:
        by_index, by_time = sampler.sample_by_index(), sampler.sample_by_time()
        unread_indices = {*by_index, *by_time}

        def iterate_judged_frames() -> Iterator[tuple[int, np.ndarray]]:
            cut_detector = CutDetector()
            for frame_index, frame in enumerate(media.iterate_frames()):
                is_cut = cut_detector.is_cut(frame.thumbnail)
                if is_cut:
                    capture.cut_frames.append(frame_index)
                is_scored_cut = is_cut and len(capture.cut_frames) <= MAX_SCORED_CUT_COUNT
                if frame_index in unread_indices or is_scored_cut:
                    yield frame_index, frame.read_pixels()
                unread_indices.discard(frame_index)

        blank_reason = self._add_frames(capture, iterate_judged_frames())
        if unread_indices:
            raise UnreadableError(
                f"the video is damaged: frame {min(unread_indices)} cannot be decoded"
            )
        capture.clip = media, sampler
        # Both weightings must be live: a viewer sees frames by time, a program reads them by index.
        with_cuts = sorted({*by_index, *capture.cut_frames[:MAX_SCORED_CUT_COUNT]})
        capture.timelines = [with_cuts, by_time] if by_time else [with_cuts]
        _set_retry_reason(capture, [by_index, by_time], blank_reason)


def _set_retry_reason(
    capture: Capture, frame_samples: list[list[int]], blank_reason: str | None
) -> None:
    """Sets `capture.reason` if the face is absent from most of a sample, or mostly low quality."""
    largest_by_frame = {
        frame_index: capture.detections[indices[0]]
        for frame_index, indices in capture.group_by_frame().items()
    }
    for frame_indices in frame_samples:
        if 2 * sum(index in largest_by_frame for index in frame_indices) < len(frame_indices):
            capture.reason = blank_reason or ("too_short" if capture.detections else None)
            return
    for timeline in capture.timelines:
        largest = [largest_by_frame[index] for index in timeline if index in largest_by_frame]
        if failure := find_majority_failure(detection.quality_failure for detection in largest):
            capture.reason, capture.is_low_quality = failure, True
            return
