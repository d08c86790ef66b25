"""/v1/challenges, in this process and on a simulated clock."""

import asyncio
import weakref
from base64 import b64decode
from dataclasses import replace
from io import BytesIO
from types import SimpleNamespace

import cv2
import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from fastk import Predictor
from fastk.runtime.service import challenge_store, challenges
from fastk.runtime.service.access import AccessPolicy
from fastk.runtime.service.app import Service, build_app
from fastk.runtime.service.uploads import ServiceLimits
from support.heads import MARKER_OVERRIDES, SteeredCamera, render_head
from support.serving import wait_until

TOKEN = "0123456789abcdef"
BACKEND_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
ALLOWED_ORIGIN = "https://app.example.com"


@pytest.fixture(scope="module")
def predictor(scene_export):
    return Predictor(scene_export, overrides=MARKER_OVERRIDES)


@pytest.fixture
def server(predictor, monkeypatch):
    monkeypatch.setattr(challenge_store, "SWEEP_INTERVAL_SECONDS", 0.02)
    service = Service(predictor, ServiceLimits())
    app = build_app(service, AccessPolicy(TOKEN, "localhost", [ALLOWED_ORIGIN]))
    with TestClient(app) as client:
        server = SimpleNamespace(app=app, client=client, store=service.challenges.store, time=0.0)
        server.store.clock = lambda: server.time
        yield server


def encode_image(image, suffix=".png"):
    return cv2.imencode(suffix, image[..., ::-1])[1].tobytes()


def create_challenge(server):
    response = server.client.post("/v1/challenges", headers=BACKEND_HEADERS)
    assert response.status_code == 201
    return f"/v1/challenges/{response.json()['id']}"


def post_frame(server, path, content=None, **headers):
    content = encode_image(render_head()) if content is None else content
    headers = {"Content-Type": "image/png"} | headers
    return server.client.post(f"{path}/frames", content=content, headers=headers)


def get_result(server, path):
    return server.client.get(path, headers=BACKEND_HEADERS)


def send_frames(server, path, camera, max_frame_count=300):
    """Returns the last answer."""
    answer = {"instruction": "face_camera"}
    for index in range(max_frame_count):
        server.time += 0.2
        image = camera(0.2 * index, answer["instruction"])
        answer = post_frame(server, path, encode_image(image)).json()
        if answer["label"]:
            break
    return answer


def test_browser_completes_a_challenge_and_only_the_backend_reads_it(server, predictor):
    path = create_challenge(server)
    assert get_result(server, path).json()["label"] is None
    answer = send_frames(server, path, SteeredCamera())
    assert (answer["label"], answer["completed_turn_count"]) == ("live", 4)
    assert not answer.keys() & {"score", "reference_image"}
    for method, url in (("GET", path), ("DELETE", path), ("POST", "/v1/challenges")):
        assert server.client.request(method, url).status_code == 401

    response = get_result(server, path)
    result = response.json()
    assert (result["label"], result["model_id"]) == ("live", predictor.model_id)
    assert response.headers["cache-control"] == "no-store"
    jpeg = b64decode(result["reference_image"].removeprefix("data:image/jpeg;base64,"))
    reference = np.array(Image.open(BytesIO(jpeg)), float)
    assert abs(reference - render_head()).mean() < 10
    assert result["reference_face"]["box"] == [*predictor(render_head(), "rgb").faces[0].box]

    assert post_frame(server, path).status_code == 410
    assert get_result(server, path).json() == result
    metrics = server.client.get("/metrics", headers=BACKEND_HEADERS).text
    assert 'label="live",reason="",route="/v1/challenges/{id}/frames"' in metrics
    assert path not in metrics
    assert server.client.delete(path, headers=BACKEND_HEADERS).status_code == 204
    assert server.client.delete(path, headers=BACKEND_HEADERS).status_code == 404
    assert get_result(server, path).status_code == 404


def test_attack_is_spoof_and_has_no_reference_image(server):
    path = create_challenge(server)
    send_frames(server, path, SteeredCamera(lambda degrees: render_head(degrees, live=False)))
    result = get_result(server, path).json()
    assert (result["label"], result["reference_image"]) == ("spoof", None)


def test_unused_challenge_expires(server):
    first, second = create_challenge(server), create_challenge(server)
    server.time = 119.9
    assert post_frame(server, first).status_code == 200
    server.time = 120.1
    assert post_frame(server, first).status_code == 200
    assert post_frame(server, second).status_code == get_result(server, second).status_code == 404
    assert post_frame(server, "/v1/challenges/unknown").status_code == 404


def test_abandoned_challenge_ends_and_is_freed_with_no_further_request(server):
    path = create_challenge(server)
    send_frames(server, path, SteeredCamera(), max_frame_count=4)
    challenge = weakref.ref(server.store.get_challenge(path.rpartition("/")[2]))
    assert challenge().reference_url
    assert get_result(server, path).json()["reference_image"] is None
    server.time += 2
    wait_until(lambda: challenge().reference_url is None)
    result = get_result(server, path).json()
    assert (result["label"], result["reason"]) == ("retry", "low_frame_rate")
    assert post_frame(server, path).status_code == 410
    server.time += 61
    wait_until(lambda: challenge() is None)
    assert get_result(server, path).status_code == 404


def test_live_result_expires(server):
    path = create_challenge(server)
    assert send_frames(server, path, SteeredCamera())["label"] == "live"
    server.time += 59
    assert get_result(server, path).json()["label"] == "live"
    server.time += 2
    assert get_result(server, path).status_code == 404


def test_challenge_count_is_bounded(server, monkeypatch):
    monkeypatch.setattr(challenge_store, "MAX_CHALLENGE_COUNT", 2)
    first, _ = create_challenge(server), create_challenge(server)
    response = server.client.post("/v1/challenges", headers=BACKEND_HEADERS)
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")
    assert post_frame(server, first).status_code == 200
    server.client.delete(first, headers=BACKEND_HEADERS)
    create_challenge(server)


@pytest.mark.parametrize(("text", "status"), [("6", 201), ("3", 422), ("six", 422), ("", 422)])
def test_turn_count_option(server, text, status):
    response = server.client.post(f"/v1/challenges?turn_count={text}", headers=BACKEND_HEADERS)
    assert response.status_code == status
    body = response.json()
    assert body["turn_count"] == 6 if status == 201 else "from 4 to 8" in body["error"]


def test_invalid_frame_is_refused_and_the_challenge_continues(server):
    path, animation = create_challenge(server), BytesIO()
    frames = [Image.fromarray(render_head(degrees)) for degrees in (0, 20)]
    frames[0].save(animation, "GIF", save_all=True, append_images=frames[1:])
    for content, status in [
        (b"not an image", 422),
        (encode_image(render_head(), ".jpg")[:2000], 422),
        (animation.getvalue(), 413),
        (encode_image(np.zeros((3001, 3000, 3), np.uint8)), 413),
        (bytes(10_000_001), 413),
        (iter([bytes(10_000_001)]), 413),
    ]:
        response = post_frame(server, path, content)
        assert (response.status_code, response.json()["label"]) == (status, "error")
    assert send_frames(server, path, SteeredCamera())["label"] == "live"


def test_frames_come_only_from_allowed_origins(server):
    path = create_challenge(server)
    response = post_frame(server, path, Origin=ALLOWED_ORIGIN)
    assert response.headers["access-control-allow-origin"] == ALLOWED_ORIGIN
    assert post_frame(server, path, Origin="https://other.example.com").status_code == 403


def test_slow_upload_excludes_other_frames_and_is_timed_at_its_end(server):
    path = create_challenge(server)
    send_frames(server, path, SteeredCamera(), max_frame_count=2)
    content, headers, statuses = encode_image(render_head()), {"Content-Type": "image/png"}, []

    async def upload_slowly():
        transport = httpx.ASGITransport(server.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:

            async def generate_chunks():
                yield content[:99]
                other = await client.post(f"{path}/frames", content=content, headers=headers)
                statuses.append(other.status_code)
                server.time += 2
                await asyncio.sleep(0)
                yield content[99:]

            return await client.post(f"{path}/frames", content=generate_chunks(), headers=headers)

    answer = server.client.portal.call(upload_slowly).json()
    assert (statuses, answer["label"], answer["reason"]) == ([409], "retry", "low_frame_rate")


def post_chunks(server, path, chunks):
    """Returns the status of a frame that is sent with no Content-Length."""

    async def upload():
        transport = httpx.ASGITransport(server.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            headers = {"Content-Type": "image/png"}
            return await client.post(f"{path}/frames", content=chunks, headers=headers)

    return server.client.portal.call(upload).status_code


def test_chunked_frame_is_not_read_beyond_the_size_limit(server):
    sent_megabytes = []

    async def generate_chunks():
        for _ in range(30):
            sent_megabytes.append(1)
            yield bytes(1_000_000)

    assert post_chunks(server, create_challenge(server), generate_chunks()) == 413
    assert sum(sent_megabytes) == 11


def test_slow_frame_releases_its_queue_slot(server, monkeypatch):
    limits = replace(challenges.FRAME_LIMITS, timeout_seconds=0.05)
    monkeypatch.setattr(challenges, "FRAME_LIMITS", limits)

    async def generate_chunks():
        for _ in range(100):
            await asyncio.sleep(0.02)
            yield b"0"

    path = create_challenge(server)
    assert post_chunks(server, path, generate_chunks()) == 408
    assert "fastk_queue_depth 0.0" in server.client.get("/metrics", headers=BACKEND_HEADERS).text
    assert post_frame(server, path).status_code == 200
