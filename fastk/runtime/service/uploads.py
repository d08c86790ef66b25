"""Receives one uploaded file, within the service's limits."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, fields
from math import inf
from typing import IO, Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from fastk.errors import UserError
from fastk.runtime.media.images import MediaLimits
from fastk.runtime.prediction.sources import Upload
from fastk.runtime.service.bodies import FILE_FIELD, JSON_TYPE, get_media_type, parse_body

BODY_OVERHEAD_BYTES = 16_384  # allowed for what surrounds the file in a request
MAX_JSON_FILE_BYTES = 20_000_000  # JSON is parsed in memory
MAX_BASE64_EXPANSION = 1.5  # 4/3, plus escaped slashes and line breaks
MAX_NAME_LENGTH = 1024  # a longer file name is not echoed
IDLE_TIMEOUT_SECONDS, UPLOAD_TIMEOUT_SECONDS = 20, 300  # per chunk, and in total
MAX_VIDEO_PIXELS, MAX_FRAME_RATE = 9_000_000, 120  # 4K is 8.8 megapixels


@dataclass(frozen=True)
class ServiceLimits:
    """The limits for one file, and `queue`, the limit on requests in progress."""

    megabytes: float = 200
    megapixels: float = 50
    seconds: float = 60
    queue: int = 64

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 < (value := getattr(self, field.name)) < 1e9:
                raise UserError(f"--max-{field.name} is a number above 0, not {value:g}.")

    @property
    def bytes(self) -> int:
        return round(1e6 * self.megabytes)

    @property
    def media(self) -> MediaLimits:
        pixels, frames = round(1e6 * self.megapixels), round(MAX_FRAME_RATE * self.seconds)
        return MediaLimits(pixels, min(pixels, MAX_VIDEO_PIXELS), frames, self.seconds)


@dataclass(frozen=True)
class RouteLimits:
    """Stricter limits on the uploads of one route. The service's own limits apply too."""

    max_file_bytes: float = inf
    timeout_seconds: float = inf


@dataclass(frozen=True)
class RequestUpload(Upload):
    """An upload, with the other `fields` of its form or JSON object, and its depth and infrared."""

    fields: Mapping[str, Any]
    planes: Mapping[str, IO[bytes]]


@dataclass(frozen=True)
class SizeLimit:
    """The limit on the file in a body of `media_type`."""

    max_file_bytes: float
    media_type: str

    def require_file_size(self, size: float) -> None:
        max_size, advice = self.max_file_bytes, ""
        if self.media_type == JSON_TYPE and max_size > MAX_JSON_FILE_BYTES:
            max_size, advice = MAX_JSON_FILE_BYTES, " Send it as a form, or as the body."
        if size > max_size:
            raise HTTPException(413, f"The file is over {max_size / 1e6:g} MB.{advice}")

    def require_body_size(self, size: int) -> None:
        expansion = MAX_BASE64_EXPANSION if self.media_type == JSON_TYPE else 1
        self.require_file_size((size - BODY_OVERHEAD_BYTES) / expansion)


async def _iterate_body(request: Request, size_limit: SizeLimit) -> AsyncGenerator[bytes]:
    size, chunks = 0, request.stream()
    while chunk := await asyncio.wait_for(anext(chunks), IDLE_TIMEOUT_SECONDS):
        size_limit.require_body_size(size := size + len(chunk))
        yield chunk


class UploadReceiver:
    """Receives uploads and counts the requests in progress. Use it on one event loop."""

    def __init__(self, limits: ServiceLimits, plane_names: Sequence[str] = ()) -> None:
        self.limits, self.plane_names = limits, plane_names
        self._request_counts = Counter[str]()  # by client address

    @property
    def max_request_count(self) -> int:
        return 2 * self.limits.queue

    def count_requests(self) -> int:
        return self._request_counts.total()

    def _has_capacity(self, client: str) -> bool:
        """A client's first request may exceed `limits.queue`, which another client can fill."""
        limit = self.limits.queue if self._request_counts[client] else self.max_request_count
        return self.count_requests() < limit

    @asynccontextmanager
    async def receive_upload(
        self, request: Request, route_limits: RouteLimits
    ) -> AsyncIterator[RequestUpload]:
        """Yields the body's file. Above 1 MB it is in a temporary file with no name on the disk."""
        max_file_bytes = min(self.limits.bytes, route_limits.max_file_bytes)
        timeout_seconds = min(UPLOAD_TIMEOUT_SECONDS, route_limits.timeout_seconds)
        size_limit = SizeLimit(max_file_bytes, get_media_type(request))
        size_limit.require_body_size(int(request.headers.get("content-length", 0)))
        client = request.client.host if request.client else ""
        if not self._has_capacity(client):
            raise HTTPException(503, "The service is busy. Try again.", {"Retry-After": "1"})
        self._request_counts += Counter([client])
        try:
            async with AsyncExitStack() as stack:
                try:
                    async with asyncio.timeout(timeout_seconds):
                        chunks = _iterate_body(request, size_limit)
                        body = await parse_body(request, chunks, stack, self.plane_names)
                except TimeoutError:
                    raise HTTPException(408, "The upload took too long.") from None
                size_limit.require_file_size(body.file.size or 0)
                name = body.file.filename or FILE_FIELD
                name = name if len(name) <= MAX_NAME_LENGTH else FILE_FIELD
                planes = {key: plane.file for key, plane in body.planes.items()}
                yield RequestUpload(name, body.file.file, self.limits.media, body.fields, planes)
        finally:
            self._request_counts -= Counter([client])
