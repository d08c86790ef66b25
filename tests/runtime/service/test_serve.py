"""The service, as its clients meet it."""

import io
import json
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from fastk import Predictor, load
from fastk.runtime.media.images import MediaLimits
from fastk.runtime.prediction.scoring import BatchScorer
from fastk.runtime.prediction.sources import Upload
from fastk.runtime.service.scheduling import Cancellation, RequestScheduler
from support.scenes import draw_scene, parse_predictions, train_run
from support.serving import encode_form, start_service, start_upload, wait_until
from support.training import FROZEN_CCPE_CONFIG, draw_image, write_image, write_video

LIVE, SPOOF, BESIDE = (True, 10, 20, 60), (False, 10, 20, 60), (False, 100, 30, 50)
LIMITS = "--max-megabytes", "3", "--max-megapixels", "1", "--max-seconds", "3", "--max-queue", "20"
TOKEN = "0123456789abcdef"
MULTIPART = {"content-type": "multipart/form-data; boundary=x"}


@pytest.fixture(scope="module")
def server(scene_export, tmp_path_factory):
    with start_service(scene_export, tmp_path_factory.mktemp("server"), *LIMITS) as started:
        yield started
        assert not [*started.scratch.rglob("*")]
        for line in started.log.read_text().splitlines()[1:]:  # no traceback, and no upload's text
            assert json.loads(line)["status"] != 500


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as opened:
        yield opened


def encode_png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def post_file(client, file, **options):
    return client.post("/v1/predict", files={"file": (str(file), file.read_bytes())}, **options)


def test_concurrent_answers_are_those_of_predict(fastk, scene_export, client):
    for i, faces in enumerate([[LIVE], [SPOOF], [LIVE, BESIDE], []] * 6):
        write_image(Path(f"in/{i:02}.png"), draw_scene(*faces, seed=i))
    for name, codec in (("a.avi", "mjpeg"), ("b.mp4", "libx264"), ("c.webm", "libvpx")):
        write_video(Path("in", name), [draw_scene(LIVE, seed=i) for i in range(60)], codec)
    Path("in/broken.jpg").write_text("not an image")
    rows = parse_predictions(fastk("predict", scene_export, "in", "--json"), code=1)
    assert {row["label"] for row in rows} == {"live", "spoof", "retry", "no_face", "error"}
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda row: post_file(client, Path(row["path"])), rows)

    def parse_approximately(text):
        return json.loads(text, parse_float=lambda x: pytest.approx(float(x), abs=1e-4))

    for row, answer in zip(rows, answers, strict=True):
        assert answer.status_code == (422 if row["label"] == "error" else 200)
        assert parse_approximately(answer.text) == row


def test_waiting_requests_are_batched_and_fail_alone(scene_export, monkeypatch):
    batch_sizes, gate = [], threading.Event()

    def score_crops(batch_scorer, crops, score=BatchScorer.score_crops):
        gate.wait()
        batch_sizes.append(len(crops))
        if any(crop.path.name == "5" for crop in crops):
            raise RuntimeError("this file breaks the model")
        return score(batch_scorer, crops)

    monkeypatch.setattr(BatchScorer, "score_crops", score_crops)
    scheduler = RequestScheduler(Predictor(scene_export).batch_scorer)
    uploads = [
        Upload(str(i), io.BytesIO(encode_png(draw_scene(LIVE))), MediaLimits()) for i in range(7)
    ]
    with ThreadPoolExecutor(7) as executor:
        futures = [executor.submit(scheduler.score_upload, u, Cancellation()) for u in uploads]
        try:
            wait_until(lambda: all(upload.file.tell() for upload in uploads))
            time.sleep(0.5)
        finally:
            gate.set()
    assert [bool(future.exception()) for future in futures] == [i == 5 for i in range(7)]
    assert max(batch_sizes) > 1


def test_each_refusal_has_its_status_and_is_never_live(server, client):
    long = write_video(Path("long.avi"), [draw_scene(LIVE)] * 90).read_bytes()
    wide = write_video(Path("wide.avi"), [np.zeros((1000, 1200, 3), np.uint8)]).read_bytes()
    photo, list_of_urls = (
        encode_png(draw_scene(LIVE)),
        f"#EXTM3U\n#EXTINF:1,\n{server.url}/health\n".encode(),
    )
    for status, cause, request in [
        (413, "over 3 MB", dict(files={"file": ("a.png", bytes(3_000_001))})),
        (413, "over 3 MB", dict(content=iter([encode_form(bytes(4_000_000))]), headers=MULTIPART)),
        (
            413,
            "1,000,000 pixels",
            dict(files={"file": encode_png(np.zeros((999, 1002, 3), np.uint8))}),
        ),
        (413, "1,000,000 pixels", dict(files={"file": ("a.avi", wide)})),
        (413, "3 seconds", dict(files={"file": ("a.avi", long)})),
        (415, "multipart", dict(data={"file": server.url})),
        (422, "field 'file'", dict(files={"image": photo})),
        (422, "field 'file'", dict(files={"file": (None, server.url)})),
        (422, "damaged", dict(files={"file": ("a.png", b"")})),
        (422, "truncated", dict(files={"file": ("a.png", photo[:-999])})),
        (422, "a.m3u8", dict(files={"file": ("a.m3u8", list_of_urls)})),
        (422, "whole file", dict(content=encode_form(photo)[:-9], headers=MULTIPART)),
        (422, "not an image or video", dict(files={"file": ("a.txt", b"Some notes.")})),
        (403, "proxy", dict(files={"file": photo}, headers={"x-forwarded-for": "192.0.2.1"})),
        (403, "proxy", dict(files={"file": photo}, headers={"forwarded": "for=192.0.2.1"})),
        (400, "one file", dict(files=[("file", photo), ("file", encode_png(draw_scene(SPOOF)))])),
        (400, "one file", dict(content=photo, headers=MULTIPART)),
        (403, "other sites", dict(files={"file": photo}, headers={"origin": "http://a.example"})),
        (403, "other sites", dict(files={"file": photo}, headers={"sec-fetch-site": "same-site"})),
        (403, "localhost", dict(files={"file": photo}, headers={"host": "a.example"})),
    ]:
        answer = client.post("/v1/predict", **request)
        assert (answer.status_code, answer.json()["label"]) == (status, "error"), answer.text
        assert cause in answer.json()["error"]


def post_frame(client, stream_name, content):
    faces = client.post(f"/v1/streams/{stream_name}", files={"file": content}).json()["faces"]
    time.sleep(0.15)
    return faces[0]["label"], faces[0]["reason"]


def test_stream_of_one_reencoded_frame_is_never_live(client):
    image = Image.fromarray(draw_scene(LIVE))
    states = []
    for quality in range(95, 45, -5):
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        states.append(post_frame(client, "repeated", file.getvalue()))
    assert {*states} == {(None, None), ("retry", "frozen")}


def test_stream_needs_new_evidence_after_a_pause(client):
    labels = [
        post_frame(client, "paused", encode_png(draw_scene(LIVE, seed=i)))[0] for i in range(4)
    ]
    time.sleep(2.2)
    labels += [
        post_frame(client, "paused", encode_png(draw_scene(LIVE, seed=i)))[0] for i in range(4, 8)
    ]
    assert labels == [None, None, "live", "live"] * 2


def test_files_name_is_never_opened(client):
    live = write_image(Path("live.png"), draw_scene(LIVE)).absolute()
    answer = client.post("/v1/predict", files={"file": (str(live), encode_png(draw_scene(SPOOF)))})
    assert answer.json()["label"] == "spoof"


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 400), st.integers(0, 60), st.binary(max_size=8))
def test_damaged_request_with_an_attack_is_answered_and_never_live(client, at, length, noise):
    body = encode_form(encode_png(draw_scene(SPOOF)))
    answer = client.post(
        "/v1/predict", content=body[:at] + noise + body[at + length :], headers=MULTIPART
    )
    assert answer.status_code in (200, 400, 413, 422)
    assert answer.json()["label"] != "live"


def test_too_large_a_file_is_refused_before_it_is_sent(server):
    with start_upload(server, 10**12) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_full_queue_refuses_and_abandoned_uploads_leave_nothing(server, client):
    photo = write_image(Path("a.png"), draw_scene(LIVE))

    def count_spooled_files():
        links = []
        for item in Path(f"/proc/{server.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed meanwhile
                links.append(str(item.readlink()))
        return sum(str(server.scratch) in link for link in links)

    stalled = [start_upload(server, 2_900_000) for _ in range(20)]
    for connection in stalled:
        connection.sendall(encode_form(bytes(2_000_000))[:-20])
    wait_until(lambda: count_spooled_files() == 20)
    busy = post_file(client, photo)
    assert (busy.status_code, busy.headers["retry-after"]) == (503, "1")
    assert client.get("/health").json() == {"status": "ok"}
    transport = httpx.HTTPTransport(local_address="127.0.0.2")
    with httpx.Client(base_url=server.url, transport=transport) as other_client:
        assert post_file(other_client, photo).status_code == 200
    assert not [*server.scratch.iterdir()]  # so not even a kill would leave them
    for connection in stalled:
        connection.close()
    wait_until(lambda: count_spooled_files() == 0)
    for _ in range(40):  # and these leave before their answers
        with start_upload(server, len(body := encode_form(photo.read_bytes()))) as connection:
            connection.sendall(body)
    wait_until(lambda: post_file(client, photo).status_code == 200)


def test_model_route_and_openapi_schema(client, scene_export):
    model = client.get("/v1/model").json()
    assert (model["name"], model["threshold"]) == ("scenes", load(scene_export).threshold)
    assert model["limits"].items() >= dict(bytes=3e6, pixels=1e6, seconds=3, queue=20).items()
    api = client.get("/openapi.json").json()
    assert api["paths"].keys() >= {"/v1/predict", "/v1/streams/{name}", "/v1/model", "/health"}
    body = api["paths"]["/v1/predict"]["post"]["requestBody"]["content"]["multipart/form-data"]
    assert body["schema"]["required"] == ["file"]
    answer = post_file(client, write_image(Path("a.png"), draw_scene(LIVE, BESIDE))).json()
    assert answer.keys() <= api["components"]["schemas"]["Prediction"]["properties"].keys()


def test_default_host_is_loopback(server):
    assert {item.laddr.ip for item in server.process.net_connections()} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("options", "token", "cause"),
    [
        (["--host", "0.0.0.0"], "", "FASTK_TOKEN"),
        (["--host", "0.0.0.0"], "short", "at least 16"),
        (["--port", "70000"], "", "--port"),
        (["--max-queue", "0"], "", "--max-queue"),
    ],
)
def test_invalid_option_exits_2_before_listening(fastk, monkeypatch, options, token, cause):
    monkeypatch.setenv("FASTK_TOKEN", token)
    result = fastk("serve", "nowhere", *options)
    assert (result.code, cause in result.err) == (2, True)


def test_port_in_use_is_reported(fastk, server):
    assert f"port {server.port}" in fastk("serve", "nowhere", "--port", server.port).err


def test_token_is_required_and_sigterm_drains_requests(scene_export):
    with start_service(scene_export, ".", FASTK_TOKEN=TOKEN) as server:
        client = httpx.Client(base_url=server.url, trust_env=False)
        wrong = [{}, {"authorization": f"Bearer {TOKEN}x"}, {"authorization": "Basic ="}]
        for path in ("/", "/page.js", "/openapi.json", "/v1/model", "/metrics"):
            assert {client.get(path, headers=item).status_code for item in wrong} == {401}
            assert client.get(path, auth=("", TOKEN)).status_code == 200
        for path in ("/v1/predict", "/v1/streams/a"):
            assert client.post(path, files={"file": b""}).status_code == 401
        assert client.get("/health").status_code == 200

        body = encode_form(encode_png(draw_scene(LIVE)))
        connection = start_upload(server, len(body), f"Authorization: Bearer {TOKEN}\r\n")
        connection.sendall(body[:99])
        client.get("/health")  # by when it has seen the other request
        server.process.terminate()
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", server.port)))
        connection.sendall(body[99:])
        assert b'"label":"live"' in connection.makefile("rb").read()
        assert server.process.wait(30) == 0
        assert TOKEN not in server.log.read_text()


def test_no_caption_of_a_judged_face_is_stored(captures, monkeypatch):
    run = train_run(captures, "run", config=FROZEN_CCPE_CONFIG)
    monkeypatch.setenv("FASTK_CACHE", "later")
    assert Predictor(run)(draw_image(True, np.random.default_rng(7)), "rgb").faces
    assert not [*Path("later").rglob("*.*")]
