"""The service's body formats, request options, allowed origins, metrics and log."""

import base64
import io
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from fastk import Predictor
from fastk.runtime.service.access import AccessPolicy
from support.browser import FLAGS
from support.scenes import draw_scene
from support.serving import start_service, start_upload, wait_until
from support.training import write_video

PERSON, PORTRAIT, ATTACK = (True, 10, 20, 60), (False, 100, 30, 40), (False, 10, 20, 60)
TOKEN = "0123456789abcdef"
PNG_TYPE, JSON_TYPE = {"content-type": "image/png"}, {"content-type": "application/json"}


def encode_scene(*faces):
    Image.fromarray(draw_scene(*faces)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encode_data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


@contextmanager
def start_site():
    """Serves an empty page on loopback. Yields its origin, and the paths that were requested."""
    paths = []

    class EmptyPageHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyPageHandler) as site:
        Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}", paths
        site.shutdown()


@pytest.fixture(scope="module")
def allowed_origin():
    with start_site() as (origin, _):
        yield origin


@pytest.fixture(scope="module")
def server(scene_export, allowed_origin, tmp_path_factory):
    options = "--allow-origin", allowed_origin, "--roi", "0,0,0.95,1", "--max-megabytes", "25"
    directory = tmp_path_factory.mktemp("server")
    with start_service(scene_export, directory, *options, FASTK_TOKEN=TOKEN) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    headers = {"authorization": f"Bearer {TOKEN}"}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60) as opened:
        yield opened


def test_every_body_format_gets_the_same_answer(client, scene_export):
    photo = encode_scene(PERSON)
    expected = Predictor(scene_export)(photo)
    for request in [
        dict(files={"file": photo}),
        dict(files={"img": photo}, data={"anti_spoofing": "true"}),
        dict(content=photo, headers=PNG_TYPE),
        dict(content=iter([photo[:99], photo[99:]]), headers=PNG_TYPE),
        dict(json={"img": encode_data_url(photo), "detector_backend": "opencv", "boxes": None}),
        dict(json={"img": base64.encodebytes(photo).decode()}),  # with line breaks
    ]:
        answer = client.post("/v1/predict", **request).json()
        assert (answer["label"], answer["model_id"]) == ("live", expected.model_id)
        assert answer["score"] == pytest.approx(expected.score)
    clip = write_video(Path("a.mp4"), [draw_scene(ATTACK)] * 5, "libx264").read_bytes()
    answer = client.post("/v1/predict", content=clip, headers={"content-type": "video/mp4"}).json()
    assert (answer["label"], len(answer["faces"])) == ("spoof", 5)


@pytest.mark.parametrize(
    ("name", "value", "label", "face_labels"),
    [
        ("face_policy", "all", "retry", ["live", "spoof"]),
        ("face_policy", "largest", "live", ["live", "spoof"]),
        ("roi", [0, 0, 0.5, 1], "live", ["live"]),
        ("boxes", [[95, 25, 50, 50], [10, 20, 60, 60]], "retry", ["spoof", "live"]),
        ("boxes", [], "no_face", []),
    ],
)
def test_option_applies_from_the_query_a_form_or_json(client, name, value, label, face_labels):
    photo = encode_scene(PERSON, PORTRAIT)
    text = ",".join(map(str, value)) if name == "roi" else json.dumps(value).strip('"')
    for request in [
        dict(content=photo, headers=PNG_TYPE, params={name: text}),
        dict(files={"file": photo}, data={name: text}),
        dict(json={"img": encode_data_url(photo), name: value}),
    ]:
        answer = client.post("/v1/predict", **request).json()
        assert (answer["label"], [face["label"] for face in answer["faces"]]) == (
            label,
            face_labels,
        )


def test_command_roi_is_the_default_and_streams_take_their_own(client):
    photo = encode_scene(PERSON, (False, 148, 0, 12))
    assert client.get("/v1/model").json()["roi"] == [0, 0, 0.95, 1]
    for route in ("/v1/predict", "/v1/streams/a"):
        for parameters, face_count in [({}, 1), ({"roi": "0,0,1,1"}, 2)]:
            answer = client.post(route, content=photo, headers=PNG_TYPE, params=parameters)
            assert len(answer.json()["faces"]) == face_count
    answer = client.post("/v1/streams/a?boxes=[]", content=photo, headers=PNG_TYPE)
    assert answer.status_code == 422


def test_invalid_request_is_refused_and_no_path_or_url_is_opened(client):
    (path := Path("live.png").absolute()).write_bytes(photo := encode_scene(PERSON))
    body = {"img": encode_data_url(photo)}
    with start_site() as (origin, requested_paths):
        for status, cause, request in [
            (422, "opens no URL", dict(json={"img": f"{origin}/live.png"})),
            (422, "opens no URL", dict(json={"img": str(path)})),
            (422, "'img' is missing", dict(json={"img1": body["img"]})),
            (422, "not base64", dict(json={"img": ["é"]})),
            (422, "not an image", dict(content=b"", headers=PNG_TYPE)),
            (400, "JSON object", dict(json=[body])),
            (400, "JSON object", dict(content=photo, headers=JSON_TYPE)),
            (413, "items", dict(content=b"[" * 99_999, headers=JSON_TYPE)),
            (413, "over 20 MB. Send it as", dict(json={"img": "A" * 27_000_000})),
            (413, "over 25 MB", dict(content=iter([bytes(25_000_001)]), headers=PNG_TYPE)),
            (422, "given 2 times", dict(files={"file": photo}, data={"roi": ["0,0,1,1"] * 2})),
            (422, "roi is", dict(json=body, params={"roi": "left"})),
            (422, "boxes is", dict(json=body, params={"boxes": ""})),
            (422, "face_policy is", dict(json=body | {"face_policy": ["all"]})),
            (422, "2 times", dict(json=body | {"roi": None}, params={"roi": "0,0,1,1"})),
        ]:
            answer = client.post("/v1/predict", **request)
            assert (answer.status_code, answer.json()["label"]) == (status, "error"), cause
            assert cause in answer.json()["error"]
        assert requested_paths == []


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.text(max_size=2), values),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(["img", "roi", "face_policy", "boxes"]), JSON_VALUES))
def test_any_json_with_an_attack_is_answered_and_never_live(client, fields):
    content = json.dumps({"img": encode_data_url(encode_scene(ATTACK))} | fields)
    answer = client.post("/v1/predict", content=content, headers=JSON_TYPE)
    assert answer.status_code in (200, 422)
    assert answer.json()["label"] != "live"


def test_only_an_allowed_origin_can_call_from_a_browser(chromium, server, client, allowed_origin):
    script = """([url, token, img]) => fetch(url, {
        method: "POST",
        headers: {authorization: `Bearer ${token}`, "content-type": "application/json"},
        body: JSON.stringify({img}),
    }).then(async (response) => (await response.json()).label, () => "blocked")"""
    photo, labels = encode_scene(PERSON), []
    with start_site() as (other_origin, _), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=FLAGS).new_page()
        for origin, token in [(allowed_origin, TOKEN), (allowed_origin, ""), (other_origin, TOKEN)]:
            page.goto(origin)
            arguments = [f"{server.url}/v1/predict", token, encode_data_url(photo)]
            labels.append(page.evaluate(script, arguments))
    assert labels == ["live", "error", "blocked"]
    headers = {"origin": other_origin}  # a form needs no preflight
    assert client.post("/v1/predict", files={"file": photo}, headers=headers).status_code == 403


def test_origins_are_normalized_as_browsers_send_them():
    origins = ["HTTPS://App.Example:443/", "http://[::1]:8080", "capacitor://localhost"]
    expected = {"https://app.example", "http://[::1]:8080", "capacitor://localhost"}
    assert AccessPolicy(None, "localhost", origins).allowed_origins == expected


@pytest.mark.parametrize("origin", ["*", "null", "a.example", "https://*.example", "https://a/b"])
def test_invalid_origin_exits_2(fastk, origin):
    result = fastk("serve", "nowhere", "--allow-origin", origin)
    assert (result.code, "--allow-origin" in result.err) == (2, True)


def read_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if sample.labels.items() >= labels.items())


def test_metrics_count_requests_by_label_and_reason(client):
    def read_counts():
        route = {"route": "/v1/predict"}
        return [
            read_metric(client, "fastk_requests_total", **route, label="live", status="200"),
            read_metric(client, "fastk_requests_total", **route, reason="several_faces"),
            read_metric(client, "fastk_requests_total", **route, label="error", status="422"),
            read_metric(client, "fastk_request_duration_seconds_count", **route),
        ]

    counts_before = read_counts()
    for content in [*[encode_scene(PERSON)] * 3, *[encode_scene(PERSON, PORTRAIT)] * 2, b"text"]:
        client.post("/v1/predict", content=content, headers=PNG_TYPE)
    increases = [after - before for before, after in zip(counts_before, read_counts(), strict=True)]
    assert increases == [3, 2, 1, 6]


def test_queue_depth_counts_uploads_in_progress(server, client):
    with start_upload(server, 999, f"Authorization: Bearer {TOKEN}\r\n"):
        wait_until(lambda: read_metric(client, "fastk_queue_depth") == 1)
    wait_until(lambda: read_metric(client, "fastk_queue_depth") == 0)


def test_each_request_has_one_log_line_with_no_client_text(server, client):
    photo = ("secret.png", encode_scene(PERSON, PORTRAIT))
    answers = [
        client.post("/v1/predict?secret", files={"file": photo}),
        client.post("/v1/streams/secret", files={"file": photo}),
        client.post("/v1/streams/secret", headers={"authorization": "Bearer secret"}),
        client.get("/secret"),
    ]
    request_ids = [answer.headers["x-request-id"] for answer in answers]
    wait_until(lambda: request_ids[-1] in server.log.read_text())
    entries = map(json.loads, server.log.read_text().splitlines()[1:])
    entries = [entry for entry in entries if entry["id"] in request_ids]
    assert [(entry["route"], entry["status"], entry.get("label")) for entry in entries] == [
        ("/v1/predict", 200, "retry"),
        ("/v1/streams/{name}", 200, None),
        ("/v1/streams/{name}", 401, "error"),
        ("unmatched", 404, "error"),
    ]
    for key in ("reason", "score", "model_id"):
        assert entries[0][key] == answers[0].json()[key]
    assert "secret" not in server.log.read_text() + client.get("/metrics").text
