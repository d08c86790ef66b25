"""Turns a live source into a stream of changes in the decisions."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fastk.runtime.live.monitor import FaceState, Monitor
from fastk.runtime.live.sources import LiveSource
from fastk.runtime.prediction.predictions import ADVICE, Box
from fastk.runtime.prediction.predictor import Predictor

STALL_TIMEOUT_SECONDS = 0.8  # without a frame, after which no face is live
MAX_EVIDENCE_AGE_SECONDS = 1.0
POLL_SECONDS = 0.05
OnFrame = Callable[[np.ndarray | None, list[FaceState]], object]


@dataclass(frozen=True)
class Event:
    """A change. It is true only if a face has become live.

    Attributes:
        event: "face" if a face's label or reason has changed; else "stalled", "resumed" or "ended".
        time: Of the frame, or of the timeout, in seconds since the source was opened.
        face: The face's number, from 1.
        label: "live", "spoof" or "retry"; or "no_face" once it has left.
        reason: Of a retry.
        message: What the person should do about a retry, or what has happened to the source.
        score: The lowest that the decision rule found in the face's recent frames.
        box: Left, top, width and height.
    """

    event: str
    time: float
    face: int | None = None
    label: str | None = None
    reason: str | None = None
    message: str | None = None
    score: float | None = None
    box: Box | None = None

    def __bool__(self) -> bool:
        return self.label == "live"

    def to_dict(self) -> dict[str, Any]:
        """What `fastk watch --json` prints."""
        return {key: value for key, value in asdict(self).items() if value is not None}


class Watcher:
    """Scores the newest frame of `source` on a worker thread, so that `live` expires meanwhile."""

    def __init__(self, predictor: Predictor, source: LiveSource, on_frame: OnFrame | None) -> None:
        predictor.check_planes((), "A watched source")
        self._batch_scorer, self._source, self._on_frame = predictor.batch_scorer, source, on_frame
        self._monitor = Monitor(predictor.threshold, MAX_EVIDENCE_AGE_SECONDS)
        self._reported: dict[int, Event] = {}  # the latest event of each face in view
        self._event_time = 0.0

    def _create_event(self, kind: str, time: float, **fields: Any) -> Event:
        self._event_time = max(self._event_time, round(time, 3))
        return Event(kind, self._event_time, **fields)

    def _find_change(self) -> FaceState | None:
        """Returns a face whose state differs from the reported one. Withdrawals come first."""
        states = {state.face: state for state in self._monitor.get_faces(self._source.get_time())}
        for number, event in self._reported.items():
            states.setdefault(number, FaceState(number, "no_face", event.box or (0, 0, 0, 0)))
        for state in sorted(states.values(), key=bool):
            state = replace(state, label=state.label or "no_face")
            previous = self._reported.get(state.face, Event("face", 0, label="no_face"))
            if (state.label, state.reason) != (previous.label, previous.reason):
                return state
        return None

    def _report_changes(self, time: float) -> Iterator[Event]:
        # The states are recomputed for each event, since the consumer may be slow to resume.
        while (state := self._find_change()) is not None:
            fields = dict(label=state.label, reason=state.reason, score=state.score, box=state.box)
            message = ADVICE.get(state.reason or "")
            event = self._create_event("face", time, face=state.face, message=message, **fields)
            self._reported[state.face] = event
            if state.label == "no_face":
                del self._reported[state.face]
            yield event

    def _withdraw_faces(self) -> Iterator[Event]:
        self._monitor.clear_evidence()
        yield from self._report_changes(self._source.get_time())

    def _call_on_frame(self, image: np.ndarray | None) -> None:
        if self._on_frame:
            self._on_frame(image, self._monitor.get_faces(self._source.get_time()))

    def _wait_for_frame(
        self, previous_time: float | None
    ) -> Generator[Event, None, tuple[float, np.ndarray]]:
        """Returns the next frame's time and pixels. `previous_time` is None before the first."""
        source, is_stalled = self._source, False
        deadline = (previous_time or 0) + STALL_TIMEOUT_SECONDS
        while not (frame := source.read_frame(POLL_SECONDS)):
            if source.get_time() < deadline:
                yield from self._report_changes(source.get_time())
                continue
            yield from self._withdraw_faces()
            if previous_time is not None and not is_stalled:
                is_stalled = True
                message = f"{source.name} has stalled. Reconnecting."
                yield self._create_event("stalled", source.get_time(), message=message)
            self._call_on_frame(None)
            deadline = source.get_time() + STALL_TIMEOUT_SECONDS
        if is_stalled:
            yield self._create_event("resumed", frame[0], message=f"{source.name} is back.")
        return frame

    def _score_frames(self, executor: ThreadPoolExecutor) -> Iterator[Event]:
        time = None
        while True:
            time, image = yield from self._wait_for_frame(time)
            future = executor.submit(self._batch_scorer.score_source, image, keep_image=True)
            while not wait([future], POLL_SECONDS).done:
                yield from self._report_changes(self._source.get_time())
            self._monitor.add_frame(future.result(), time, self._source.get_time())
            yield from self._report_changes(time)
            self._call_on_frame(image)

    def generate_events(self) -> Generator[Event]:
        """Yields events until a recording ends. However it ends, no face stays live."""
        executor = ThreadPoolExecutor(1)
        with self._source:
            try:
                yield from self._score_frames(executor)
            except (Exception, KeyboardInterrupt) as error:
                yield from self._withdraw_faces()
                if not isinstance(error, EOFError):
                    raise
                message = f"{self._source.name} has ended."
                yield self._create_event("ended", self._source.get_time(), message=message)
            finally:
                executor.shutdown(wait=False)
