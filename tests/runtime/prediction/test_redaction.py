"""No output holds a source's password, or image data."""

import base64
import socket
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastk import Predictor
from fastk.runtime.prediction.redaction import redact_url
from support.scenes import draw_scene
from support.training import write_image

URL_TEMPLATES = [
    "http://{host}/cam?user=ann@example.com&password=hunter2",
    "rtsp://{host}/user=a&password=hunter2",
    " rtsp://ann:hunter2@{host}/a\n",
    "RTSP://ann:hunter2@{host}/a",
    "rtmp://{host}/live/hunter2",
    "rtsp://ann:a@hunter2@{host}/a",
    "rtsp://ann:hunter2/x@{host}/a",
    "rtsp://ann:hunter2#x@{host}/a",
    "'rtsp://ann:hunter2@{host}/a'",
    "rtsp:/ann:hunter2@{host}/a",
    "ann:hunter2@{host}/a",
    "{host}/cam?password=hunter2",
    "ftp://ann:hunter2@{host}/a",
]


@pytest.mark.parametrize("template", URL_TEMPLATES)
def test_password_is_not_printed(fastk, scene_export, template):
    photo = write_image(Path("a.png"), draw_scene((True, 10, 20, 60)))
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        url = template.format(host=f"127.0.0.1:{closed_socket.getsockname()[1]}")
        for command, arguments in [("watch", [url]), ("predict", [url]), ("predict", [photo, url])]:
            result = fastk(command, scene_export, *arguments, "--json")
            assert result.code in (1, 2)
            assert "hunter2" not in result.out + result.err


@given(st.text("abc123/?#@:&=[] %", max_size=8), st.text("abc123/?#@:&=[] %", max_size=8))
def test_redacted_url_omits_any_password(prefix, suffix):
    password = f"{prefix}hunter2{suffix}"
    assert "hunter2" not in redact_url(f"rtsp://ann:{password}@camera.test:554/stream")
    assert "hunter2" not in redact_url(f"rtsp://camera.test:554/stream?password={password}")


@pytest.mark.parametrize(
    "url",
    ["http://cam&user=a&password=hunter2", "rtsp://cam;pw=hunter2", "rtsp://a:p@hunter2?w=d@cam/"],
)
def test_malformed_host_is_not_printed(url):
    assert "hunter2" not in redact_url(url)


@pytest.mark.parametrize("prefix", ["data:image/png;base64,", " DATA:image/png;base64,", ""])
def test_image_data_is_not_echoed(scene_export, prefix):
    content = write_image(Path("a.png"), draw_scene((True, 10, 20, 60))).read_bytes()
    source = prefix + base64.b64encode(content).decode()
    predictor = Predictor(scene_export)
    for prediction in (predictor(source), predictor(Path(source)), *predictor([source])):
        assert prediction.label == "error"
        assert len(str(prediction.to_dict())) < 300
