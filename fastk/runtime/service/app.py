"""The service's routes."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from fastk.runtime import VERSION
from fastk.runtime.challenge.states import CHALLENGE_ADVICE
from fastk.runtime.live.monitor import FaceState, Monitor
from fastk.runtime.prediction.decision import CaptureScores
from fastk.runtime.prediction.predictions import ADVICE, Prediction
from fastk.runtime.prediction.predictor import Predictor
from fastk.runtime.prediction.selection import FaceSelection
from fastk.runtime.prediction.sources import Upload
from fastk.runtime.service.access import AccessPolicy
from fastk.runtime.service.bodies import DEEPFACE_FIELD, FILE_FIELD, FORM_TYPE, JSON_TYPE
from fastk.runtime.service.challenges import ChallengeHandlers, ChallengeProgress
from fastk.runtime.service.jpeg import encode_data_url
from fastk.runtime.service.monitoring import (
    REQUEST_ID_HEADER,
    MonitoringMiddleware,
    ServiceMonitor,
    record_decision,
)
from fastk.runtime.service.options import OPTION_SCHEMAS, read_selection
from fastk.runtime.service.scheduling import Cancellation, RequestCancelled, RequestScheduler
from fastk.runtime.service.uploads import RequestUpload, RouteLimits, ServiceLimits, UploadReceiver

MAX_STREAM_COUNT = 256  # the least recently used stream is evicted
MAX_EVIDENCE_AGE_SECONDS = 2.0  # from the arrival of a frame to the answer to the next one
PREVIEW_SIDE = 960  # pixels
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/common.js": ("common.js", "text/javascript"),
    "/challenge.js": ("challenge.js", "text/javascript"),
}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; media-src blob:; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
ERROR_DESCRIPTIONS = {
    400: "The form or JSON is malformed, or the form has several files",
    401: "The token is missing or wrong",
    403: "The request comes from another site, or through a proxy with no token",
    408: "The upload took too long",
    413: "The file is over a limit of size, pixels or length",
    415: "The body is not a form, JSON, an image or a video",
    422: "There is no file, it cannot be read, or an option is invalid",
    503: "The queue is full",
}
CHALLENGE_ERROR_DESCRIPTIONS = {
    404: "The challenge does not exist, or has expired",
    409: "Another frame of the challenge is in progress",
    410: "The challenge has ended",
    422: "turn_count is invalid, or the face detector gives no landmarks",
    503: "The service holds too many challenges",
}
FILE_SCHEMA = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
BASE64_SCHEMA = {"type": "string", "description": "The file in base64, alone or as a data URL"}


@dataclass(frozen=True)
class ErrorBody:
    """The body of every error."""

    error: str
    label: Literal["error"] = "error"


@dataclass(frozen=True)
class StreamState:
    """The running decisions after a frame."""

    faces: list[FaceState]
    reason: str | None  # why no face can be seen, as from a covered lens
    threshold: float
    model: str
    model_id: str


def _describe_upload_route(
    response_type: type, option_names: Iterable[str] = (), plane_names: Sequence[str] = ()
) -> dict[str, Any]:
    """FastAPI would read a declared file before any limit is checked, so it is only in OpenAPI."""
    options = {name: OPTION_SCHEMAS[name] for name in option_names}
    form_options = {name: {"type": "string", "description": "As in JSON"} for name in options}

    def describe_object(field: str, properties: dict[str, Any]) -> dict[str, Any]:
        properties |= dict.fromkeys(plane_names, properties[field])
        required = [field, *plane_names]
        return {"schema": {"type": "object", "required": required, "properties": properties}}

    content = {
        FORM_TYPE: describe_object(FILE_FIELD, {FILE_FIELD: FILE_SCHEMA} | form_options),
        JSON_TYPE: describe_object(DEEPFACE_FIELD, {DEEPFACE_FIELD: BASE64_SCHEMA} | options),
        "application/octet-stream": {"schema": FILE_SCHEMA},
    }
    body = {"required": True, "content": content}
    error_responses = {
        code: {"model": ErrorBody, "description": text} for code, text in ERROR_DESCRIPTIONS.items()
    }
    return {
        "responses": {200: {"model": response_type}} | error_responses,
        "openapi_extra": {"requestBody": body},
    }


async def _build_error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse(asdict(ErrorBody(error.detail)), error.status_code, error.headers)
    status = 400 if isinstance(error, ClientDisconnect) else 500
    return JSONResponse(
        asdict(ErrorBody("The request failed. The service's log says why.")), status
    )


def _get_status_code(scores: CaptureScores) -> int:
    if scores.capture.is_too_large:
        return 413
    return 422 if scores.error else 200


def _encode_preview(image: np.ndarray) -> dict[str, Any]:
    """Returns the image as it was judged. A browser may orient it differently, or not decode it."""
    thumbnail = Image.fromarray(image)
    thumbnail.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    url = encode_data_url(thumbnail, quality=85)
    return {"url": url, "width": image.shape[1], "height": image.shape[0]}


class Service:
    """The request handlers."""

    def __init__(self, predictor: Predictor, limits: ServiceLimits) -> None:
        self._predictor, self._limits = predictor, limits
        self.plane_names = predictor.modalities[1:]
        self._uploads, self._scheduler = (
            UploadReceiver(limits, self.plane_names),
            RequestScheduler(predictor.batch_scorer),
        )
        self._executor = ThreadPoolExecutor(self._uploads.max_request_count)
        self._monitors = OrderedDict[str, Monitor]()
        self.service_monitor = ServiceMonitor(predictor.model_id, self._uploads.count_requests)
        self.challenges = ChallengeHandlers(predictor, self)

    async def process_upload[T](
        self,
        request: Request,
        process: Callable[[RequestUpload, Cancellation], T],
        route_limits: RouteLimits | None = None,
    ) -> T:
        """Runs `process` on a thread, and cancels it if the client disconnects."""
        async with self._uploads.receive_upload(request, route_limits or RouteLimits()) as upload:
            cancellation = Cancellation()
            result = asyncio.wrap_future(self._executor.submit(process, upload, cancellation))
            disconnect = asyncio.ensure_future(request.receive())
            futures: list[asyncio.Future[Any]] = [result, disconnect]
            try:
                await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            finally:
                cancellation.set()
                disconnect.cancel()
            try:
                return await result  # the upload stays open, and counted, until the thread stops
            except RequestCancelled:
                raise ClientDisconnect from None

    async def predict_upload(self, request: Request) -> Response:
        """Judges one photo or video. Accept it only if `label` is `live`."""
        has_preview = request.query_params.get("preview") == "true"

        def build_response(upload: RequestUpload, cancellation: Cancellation) -> Response:
            selection = read_selection(request, upload.fields, self._predictor)
            scores = self._scheduler.score_upload(upload, cancellation, has_preview, selection)
            prediction = self._predictor.build_prediction(scores)
            record_decision(request, prediction.label, prediction.reason, prediction.score)
            body = prediction.to_dict()
            if scores.capture.image is not None:
                body["preview"] = _encode_preview(scores.capture.image)
            return JSONResponse(body, _get_status_code(scores))

        return await self.process_upload(request, build_response)

    def score_frame(
        self, upload: Upload, cancellation: Cancellation, selection: FaceSelection | None = None
    ) -> CaptureScores:
        """Scores one image, and keeps its pixels. The default `selection` is the predictor's."""
        upload = replace(upload, limits=replace(upload.limits, frames=1))
        return self._scheduler.score_upload(
            upload, cancellation, keep_image=True, selection=selection
        )

    async def post_frame(self, request: Request, name: str) -> Response:
        """Takes a camera's next frame. Choose a random `name`, and send one frame at a time."""
        arrival_time, threshold = time.monotonic(), self._predictor.threshold

        def score_with_options(upload: RequestUpload, cancellation: Cancellation) -> CaptureScores:
            selection = read_selection(request, upload.fields, self._predictor)
            if selection.boxes is not None:
                raise HTTPException(422, "boxes apply to /v1/predict. A stream takes roi.")
            return self.score_frame(upload, cancellation, selection)

        scores = await self.process_upload(request, score_with_options)
        monitor = self._monitors.pop(name, None) or Monitor(threshold, MAX_EVIDENCE_AGE_SECONDS)
        self._monitors[name] = monitor
        if len(self._monitors) > MAX_STREAM_COUNT:
            self._monitors.popitem(last=False)
        monitor.add_frame(scores, arrival_time, now := time.monotonic())
        if scores.error:
            raise HTTPException(_get_status_code(scores), scores.error)
        faces = [face for face in monitor.get_faces(now) if face.label != "no_face"]
        reason = None if faces else scores.capture.reason
        if faces:
            largest = max(faces, key=lambda face: face.box[2] * face.box[3])
            record_decision(request, largest.label, largest.reason, largest.score)
        else:
            record_decision(request, "retry" if reason else "no_face", reason)
        model = self._predictor.model
        state = StreamState(faces, reason, threshold, model.name, model.model_id)
        return JSONResponse(asdict(state))

    async def describe_model(self) -> dict[str, Any]:
        """The model and its options, the limits of an upload, and advice for each `reason`."""
        media = self._limits.media
        return {
            "name": self._predictor.model.name,
            "model_id": self._predictor.model_id,
            "threshold": self._predictor.threshold,
            "modalities": self._predictor.modalities,
            "roi": self._predictor.face_selection.roi,
            "face_policy": self._predictor.face_selection.face_policy,
            "fastk": VERSION,
            "limits": {
                "bytes": self._limits.bytes,
                "pixels": media.pixels,
                "video_pixels": media.video_pixels,
                "frames": media.frames,
                "seconds": media.seconds,
                "queue": self._limits.queue,
            },
            "advice": ADVICE | CHALLENGE_ADVICE,
        }


async def get_health() -> dict[str, str]:
    """Answers once the model is loaded. It needs no token."""
    return {"status": "ok"}


def _create_file_handler(name: str, media_type: str) -> Any:
    content = (files(__package__) / "page" / name).read_bytes()

    async def send_file() -> Response:
        return Response(content, headers=PAGE_HEADERS, media_type=media_type)

    return send_file


def _build_challenge_routes(handlers: ChallengeHandlers, access: AccessPolicy) -> APIRouter:
    """The backend's routes need the token. For the frames, the challenge's id is the credential."""

    def describe_errors(*codes: int) -> dict[int | str, dict[str, Any]]:
        return {
            code: {"model": ErrorBody, "description": CHALLENGE_ERROR_DESCRIPTIONS[code]}
            for code in codes
        }

    routes, dependencies = APIRouter(), [Depends(access)]
    routes.post(
        "/v1/challenges",
        status_code=201,
        dependencies=dependencies,
        responses=describe_errors(422, 503),
    )(handlers.create_challenge)
    path, responses = "/v1/challenges/{id}", describe_errors(404)
    routes.get(path, dependencies=dependencies, responses=responses)(handlers.get_challenge_result)
    routes.delete(path, status_code=204, dependencies=dependencies, responses=responses)(
        handlers.delete_challenge
    )
    description = _describe_upload_route(ChallengeProgress)
    description["responses"] |= describe_errors(404, 409, 410)
    del description["responses"][401]
    routes.post(
        f"{path}/frames", dependencies=[Depends(access.require_allowed_origin)], **description
    )(handlers.post_challenge_frame)
    return routes


def build_app(service: Service, access: AccessPolicy) -> ASGIApp:
    # FastAPI's own pages of documentation load their scripts from other sites.
    app = FastAPI(
        title="fastk",
        version=VERSION,
        openapi_url=None,
        redirect_slashes=False,
        servers=[{"url": "."}],
    )
    protected_routes = APIRouter(dependencies=[Depends(access)])
    protected_routes.post(
        "/v1/predict", **_describe_upload_route(Prediction, OPTION_SCHEMAS, service.plane_names)
    )(service.predict_upload)
    protected_routes.post(
        "/v1/streams/{name}",
        **_describe_upload_route(StreamState, ["roi", "face_policy"], service.plane_names),
    )(service.post_frame)
    protected_routes.get("/v1/model")(service.describe_model)
    protected_routes.get("/metrics", response_class=PlainTextResponse)(
        service.service_monitor.get_metrics
    )
    protected_routes.get("/openapi.json", include_in_schema=False)(lambda: app.openapi())
    for path, (name, media_type) in PAGE_FILES.items():
        protected_routes.get(path, include_in_schema=False)(_create_file_handler(name, media_type))
    app.include_router(protected_routes)
    app.include_router(_build_challenge_routes(service.challenges, access))
    app.get("/health")(get_health)
    for error_type in (HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _build_error_response)
    # Both wrap the whole app, so that the response to an unexpected error gets their headers too.
    app_with_cors = CORSMiddleware(
        app,
        allow_origins=access.allowed_origins,
        allow_methods=("GET", "POST"),
        allow_headers=("Authorization", "X-Requested-With"),
        allow_private_network=True,
        expose_headers=(REQUEST_ID_HEADER, "Retry-After"),
    )
    return MonitoringMiddleware(app_with_cors, service.service_monitor)
