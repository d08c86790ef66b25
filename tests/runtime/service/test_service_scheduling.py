"""One client cannot starve the service. Waiting is counted in crops, not in seconds."""

import time
from pathlib import Path

import httpx
import pytest

from support.scenes import draw_scene
from support.serving import encode_form, start_service, start_upload, wait_until
from support.training import write_image, write_video


@pytest.fixture
def server(scene_export):
    Path("crops").touch()
    with start_service(
        scene_export, ".", "--import", "support.slow_scoring", CROP_LOG="crops"
    ) as server:
        yield server


def get_scored_count():
    return Path("crops").stat().st_size


def encode_crowd_clip(face_count):
    faces = [(True, 20 * (i % 8), 24 * (i // 8), 16) for i in range(face_count)]
    return write_video(Path("a.avi"), [draw_scene(*faces)] * 50).read_bytes()


def post_file(server, content):
    url = f"{server.url}/v1/predict"
    return httpx.post(url, files={"file": content}, timeout=20, trust_env=False).json()


def test_photo_overtakes_clips_and_disconnect_cancels_them(server):
    body = encode_form(encode_crowd_clip(16), "a.avi")
    connections = [start_upload(server, len(body)) for _ in range(12)]
    for connection in connections:
        connection.sendall(body)
    start_count = wait_until(get_scored_count)
    photo = write_image(Path("a.png"), draw_scene((True, 10, 20, 60))).read_bytes()
    assert post_file(server, photo)["label"] == "live"
    assert get_scored_count() - start_count <= 20  # of 12 clips with 400 crops each

    for connection in connections:
        connection.close()
    count_at_disconnect = get_scored_count()
    time.sleep(2)
    assert get_scored_count() - count_at_disconnect <= 8
    server.process.terminate()
    assert server.process.wait(20) == 0


def test_request_over_the_crop_limit_is_not_scored(server):
    prediction = post_file(server, encode_crowd_clip(32))
    assert (prediction["label"], prediction["reason"]) == ("retry", "several_faces")
    assert get_scored_count() == 0
