"""The handlers of /v1/challenges."""

import re
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from threading import Semaphore
from typing import Any, Protocol

import cv2
import numpy as np
from fastapi import Request, Response
from PIL import Image
from starlette.exceptions import HTTPException

from fastk.errors import UserError
from fastk.runtime.challenge.session import MIN_TURN_COUNT, ChallengeSession
from fastk.runtime.challenge.states import ChallengeState
from fastk.runtime.media.images import ImageReader, TooLargeError, UnreadableError
from fastk.runtime.prediction.decision import CaptureScores
from fastk.runtime.prediction.predictions import Prediction, ScoredFace
from fastk.runtime.prediction.predictor import Predictor
from fastk.runtime.prediction.sources import Upload
from fastk.runtime.service.challenge_store import (
    START_TIMEOUT_SECONDS,
    ChallengeStore,
    StoredChallenge,
)
from fastk.runtime.service.jpeg import encode_data_url
from fastk.runtime.service.monitoring import record_decision
from fastk.runtime.service.scheduling import Cancellation
from fastk.runtime.service.uploads import RouteLimits

# The route needs no token, and each upload holds one slot of the service's queue.
FRAME_LIMITS = RouteLimits(max_file_bytes=10_000_000, timeout_seconds=10)
FRAMES_PER_CPU = 2  # in progress at once; each holds its pixels in memory
REFERENCE_JPEG_QUALITY = 95


class FrameService(Protocol):
    """What a challenge uses of `Service`."""

    def process_upload[T](
        self,
        request: Request,
        process: Callable[[Upload, Cancellation], T],
        route_limits: RouteLimits,
    ) -> Awaitable[T]: ...

    def score_frame(self, upload: Upload, cancellation: Cancellation) -> CaptureScores: ...


@dataclass(frozen=True)
class ChallengeProgress:
    """What the person's browser may know. `label` is null until the end."""

    instruction: str
    completed_turn_count: int
    turn_count: int
    label: str | None
    reason: str | None


@dataclass(frozen=True)
class NewChallenge(ChallengeProgress):
    id: str  # a secret; whoever has it can send the frames
    expires_in: int  # seconds within which the first frame must arrive


@dataclass(frozen=True)
class ChallengeResult(ChallengeProgress):
    score: float | None
    threshold: float
    model: str
    model_id: str
    reference_image: str | None  # if live, a JPEG as a data URL
    reference_face: ScoredFace | None


def _get_progress_fields(state: ChallengeState) -> dict[str, Any]:
    return {name: getattr(state, name) for name in ChallengeProgress.__dataclass_fields__}


def _decode_frame(upload: Upload) -> np.ndarray:
    """Returns the RGB pixels. A frame has the same limit of pixels as a video's."""
    limits = replace(upload.limits, pixels=upload.limits.video_pixels, frames=1)
    try:
        ((_, image),) = ImageReader(upload.file, limits).read_frames([0])
    except UnreadableError as error:
        status = 413 if isinstance(error, TooLargeError) else 422
        raise HTTPException(status, f"Send one image as the frame: {error}.") from None
    return image


class ChallengeHandlers:
    def __init__(self, predictor: Predictor, service: FrameService) -> None:
        self._predictor, self._service, self.store = predictor, service, ChallengeStore()
        self._frame_slots = Semaphore(FRAMES_PER_CPU * cv2.getNumberOfCPUs())

    async def create_challenge(self, turn_count: str = str(MIN_TURN_COUNT)) -> NewChallenge:
        """Call it from your backend, and give the `id` to the person's browser."""
        count: Any = int(turn_count) if re.fullmatch("[0-9]{1,9}", turn_count) else turn_count
        try:
            session = ChallengeSession(self._predictor, secrets.SystemRandom(), count)
        except UserError as error:
            raise HTTPException(422, str(error)) from None
        return NewChallenge(
            **_get_progress_fields(session.state),
            id=self.store.add_challenge(session),
            expires_in=START_TIMEOUT_SECONDS,
        )

    async def post_challenge_frame(self, request: Request, id: str) -> ChallengeProgress:
        """Takes the camera's next frame, unmirrored, and answers with the instruction to show.

        It needs no token. Send one frame at a time, and at least 5 each second.
        """
        challenge = self.store.get_challenge(id)
        if challenge.session.state.label:
            raise HTTPException(410, "The challenge has ended, and takes no more frames.")
        if challenge.is_receiving:
            raise HTTPException(409, "Another frame is in progress. Send one frame at a time.")
        challenge.is_receiving = True
        try:
            state = await self._service.process_upload(
                request, lambda upload, _: self._add_frame(challenge, upload), FRAME_LIMITS
            )
        finally:
            challenge.is_receiving = False
        record_decision(request, state.label, state.reason, state.score)
        return ChallengeProgress(**_get_progress_fields(state))

    def _add_frame(self, challenge: StoredChallenge, upload: Upload) -> ChallengeState:
        def predict_frame(_: np.ndarray) -> Prediction:
            # It is never cancelled: a client could disconnect to hide a frame from the model.
            scores = self._service.score_frame(upload, Cancellation())
            return self._predictor.build_prediction(scores)

        with challenge.lock:
            timestamp = self.store.clock()  # after the upload, so that no frame can be backdated
            if challenge.has_expired(timestamp):
                raise HTTPException(404, "The challenge expired during the upload.")
            with self._frame_slots:
                image = _decode_frame(upload)
                try:
                    is_reference = challenge.session.add_frame(image, timestamp, predict_frame)
                except UserError as error:
                    raise HTTPException(422, str(error)) from None
                if is_reference:
                    challenge.reference_url = encode_data_url(
                        Image.fromarray(image), REFERENCE_JPEG_QUALITY
                    )
            challenge.update_expiry(timestamp)
            return challenge.session.state

    async def get_challenge_result(self, response: Response, id: str) -> ChallengeResult:
        """Call it from your backend. Accept only the `label` `live`, and only once for each id."""
        challenge, model = self.store.get_challenge(id), self._predictor.model
        state = challenge.session.state
        response.headers["Cache-Control"] = "no-store"
        return ChallengeResult(
            **_get_progress_fields(state),
            score=state.score,
            threshold=model.threshold,
            model=model.name,
            model_id=model.model_id,
            reference_image=challenge.reference_url if state else None,
            reference_face=state.reference_face,
        )

    async def delete_challenge(self, id: str) -> None:
        """Drops the challenge and its image. It succeeds once, so use a result only if it did."""
        self.store.remove_challenge(id)
