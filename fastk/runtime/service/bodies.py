"""Parses a request's body, which is a form, a file itself, or JSON with the file in base64."""

import json
import re
from base64 import b64decode
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

FORM_TYPE, JSON_TYPE = "multipart/form-data", "application/json"
FILE_TYPE_PREFIXES = ("image/", "video/", "application/octet-stream")
FILE_FIELD, DEEPFACE_FIELD = "file", "img"
MAX_FORM_FIELD_COUNT = 16
MAX_JSON_ITEM_COUNT = 4096  # a parsed item takes many times the memory of its text
DATA_URL_PREFIX = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
Chunks = AsyncGenerator[bytes]


@dataclass(frozen=True)
class RequestBody:
    """One file, its depth and infrared files by name, and the other fields."""

    file: UploadFile
    fields: Mapping[str, Any] = field(default_factory=dict)
    planes: Mapping[str, UploadFile] = field(default_factory=dict)


def get_media_type(request: Request) -> str:
    """Returns the body's media type. Raises if it is not one that `parse_body` takes."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type in (FORM_TYPE, JSON_TYPE) or media_type.startswith(FILE_TYPE_PREFIXES):
        return media_type
    raise HTTPException(
        415,
        f"Send {FORM_TYPE} with the field '{FILE_FIELD}', {JSON_TYPE} with base64 in "
        f"'{DEEPFACE_FIELD}', or the file itself with a Content-Type such as image/jpeg.",
    )


async def _parse_form(
    request: Request, chunks: Chunks, stack: AsyncExitStack, plane_names: Sequence[str]
) -> RequestBody:
    file_count = 1 + len(plane_names)
    parser = MultiPartParser(
        request.headers, chunks, max_files=file_count, max_fields=MAX_FORM_FIELD_COUNT
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        expected = " and ".join(["one file", *map(repr, plane_names)])
        raise HTTPException(400, f"Send a form with {expected}. {error.message}") from None
    stack.push_async_callback(form.close)
    if not isinstance(file := form.get(FILE_FIELD, form.get(DEEPFACE_FIELD)), UploadFile):
        raise HTTPException(422, f"The form has no whole file in the field '{FILE_FIELD}'.")
    for name in form:
        if (count := len(form.getlist(name))) > 1:
            raise HTTPException(422, f"{name[:40]} is given {count} times; expected once.")
    fields = {key: value for key, value in form.items() if isinstance(value, str)}
    planes = {
        name: plane for name in plane_names if isinstance(plane := form.get(name), UploadFile)
    }
    return RequestBody(file, fields, planes)


def _create_spooled_file(stack: AsyncExitStack) -> UploadFile:
    file: Any = SpooledTemporaryFile(MultiPartParser.spool_max_size)  # noqa: SIM115
    stack.callback(file.close)
    return UploadFile(file, size=0)


async def _spool_chunks(chunks: Chunks, stack: AsyncExitStack) -> UploadFile:
    file = _create_spooled_file(stack)
    async for chunk in chunks:
        await file.write(chunk)
    await file.seek(0)
    return file


def _parse_json_object(content: bytes) -> dict[str, Any]:
    if sum(map(content.count, b",[{")) > MAX_JSON_ITEM_COUNT:
        raise HTTPException(413, f"The JSON has over {MAX_JSON_ITEM_COUNT} items.")
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body is not a valid JSON object: {error}") from None
    if not isinstance(fields, dict):
        raise HTTPException(400, f"The body is a {type(fields).__name__}; expected a JSON object.")
    return fields


def _decode_base64(text: object, field_name: str) -> bytes:
    """Decodes base64, alone or as a data URL. DeepFace also takes a URL or a path there."""
    if isinstance(text, str) and text:
        prefix = DATA_URL_PREFIX.match(text)
        try:
            return b64decode("".join(text[prefix.end() if prefix else 0 :].split()), validate=True)
        except ValueError:
            pass
    raise HTTPException(
        422,
        f"'{field_name}' is missing or is not base64; expected \"data:image/jpeg;base64,...\". "
        "The service opens no URL and no path.",
    )


def _decode_json(
    spooled_json: UploadFile, stack: AsyncExitStack, plane_names: Sequence[str]
) -> RequestBody:
    """It does not yield to the event loop, so only one body is in memory at a time."""
    fields = _parse_json_object(spooled_json.file.read())
    files = {}
    for name in (DEEPFACE_FIELD, *plane_names):
        files[name] = file = _create_spooled_file(stack)
        file.size = file.file.write(_decode_base64(fields.pop(name, None), name))
        file.file.seek(0)
    return RequestBody(files.pop(DEEPFACE_FIELD), fields, files)


async def parse_body(
    request: Request, chunks: Chunks, stack: AsyncExitStack, plane_names: Sequence[str] = ()
) -> RequestBody:
    """Reads `chunks`, the body of `request`. `stack` closes the temporary files.

    `plane_names` are the fields of a form or JSON object that hold further files.
    """
    media_type = get_media_type(request)
    if media_type == FORM_TYPE:
        return await _parse_form(request, chunks, stack, plane_names)
    file = await _spool_chunks(chunks, stack)
    return _decode_json(file, stack, plane_names) if media_type == JSON_TYPE else RequestBody(file)
