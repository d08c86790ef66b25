"""The service, its page and a camera behind a real nginx, on loopback."""

import socket
import ssl
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from fastk import watch
from support.browser import open_page, write_fake_webcam
from support.cameras import serve_camera
from support.scenes import draw_scene
from support.serving import start_service, wait_until
from support.training import write_image, write_video

LIVE = (True, 10, 20, 60)
TOKEN = "0123456789abcdef"
CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log error.log; events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server {{
        listen 127.0.0.1:{http_port};
        listen 127.0.0.1:{https_port} ssl;
        ssl_certificate {certificate.file};
        ssl_certificate_key {certificate.key};
        location /liveness/files/ {{ alias ./; }}
        location /liveness/ {{ proxy_pass http://127.0.0.1:{upstream_port}/; proxy_buffering off; }}
    }}
}}
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def start_proxy(nginx, certificate):
    @contextmanager
    def start_nginx(upstream_port):
        """Yields the plain and the TLS URL of the upstream's root."""
        http_port, https_port = find_free_port(), find_free_port()
        ports = dict(http_port=http_port, https_port=https_port, upstream_port=upstream_port)
        Path("nginx.conf").write_text(CONFIG.format(certificate=certificate, **ports))
        with subprocess.Popen(
            [nginx, "-p", Path.cwd(), "-c", "nginx.conf", "-e", "log"]
        ) as process:
            try:
                wait_until(lambda: is_listening(https_port))
                yield (
                    f"http://127.0.0.1:{http_port}/liveness/",
                    f"https://127.0.0.1:{https_port}/liveness/",
                )
            finally:
                process.kill()

    return start_nginx


def test_proxied_request_is_refused_if_the_service_has_no_token(start_proxy, scene_export):
    photo = write_image(Path("a.png"), draw_scene(LIVE)).read_bytes()
    with start_service(scene_export, ".") as server, start_proxy(server.port) as (url, _):
        response = httpx.post(f"{url}v1/predict", files={"file": photo}, trust_env=False)
    assert (response.status_code, "FASTK_TOKEN" in response.json()["error"]) == (403, True)


def test_api_and_page_work_under_a_path_prefix(start_proxy, certificate, chromium, scene_export):
    photo, login = write_image(Path("a.png"), draw_scene(LIVE)), dict(username="", password=TOKEN)
    with (
        start_service(scene_export, ".", FASTK_TOKEN=TOKEN) as server,
        start_proxy(server.port) as (http_url, https_url),
    ):
        context = ssl.create_default_context(cafile=certificate.file)
        with httpx.Client(base_url=https_url, verify=context, trust_env=False) as client:
            files = {"file": photo.read_bytes()}
            assert client.post("v1/predict", files=files).status_code == 401
            client.auth = "", TOKEN
            assert client.post("v1/predict", files=files).json()["label"] == "live"
            cross_site = client.post("v1/predict", files=files, headers={"origin": "http://a.test"})
            assert cross_site.status_code == 403

        settings = dict(http_credentials=login, ignore_https_errors=True)
        with open_page(chromium, https_url, write_fake_webcam([LIVE]), **settings) as page:
            page.get_by_role("button", name="Start the camera").click()
            expect(page.locator("#verdict")).to_have_text("Live")
        # A name other than loopback makes the origin insecure, so no Sec-Fetch-Site is sent.
        with open_page(chromium, http_url.replace("127.0.0.1", "proxy.test"), **settings) as page:
            page.locator("#files").set_input_files(photo)
            expect(page.locator("article .verdict")).to_have_text("Live")


def test_watch_verifies_and_reads_a_tls_stream(
    fastk, start_proxy, certificate, scene_export, monkeypatch
):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.delenv("no_proxy", raising=False)
    with serve_camera() as (camera_url, _), start_proxy(urlsplit(camera_url).port) as (_, url):
        result = fastk("watch", scene_export, url)
        assert (result.code, "certificate" in result.err) == (2, True), result.err
        with closing(watch(scene_export, url, ca_file=certificate.file)) as events:
            assert next(events).label == "live"
        wrong_name = url.replace("127.0.0.1", "localhost")
        assert (
            "mismatch"
            in fastk("watch", scene_export, wrong_name, "--ca-file", certificate.file).err
        )

        monkeypatch.setenv("SSL_CERT_FILE", str(certificate.file))  # as the system's roots
        with closing(watch(scene_export, url)) as events:
            assert next(events).label == "live"


def test_watch_reads_hls_over_tls(start_proxy, certificate, scene_export):
    write_video(Path("0.ts"), [draw_scene(LIVE, seed=index) for index in range(50)], "libx264")
    Path("a.m3u8").write_text(
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n0.ts\n#EXT-X-ENDLIST\n"
    )
    with start_proxy(find_free_port()) as (_, url):
        events = watch(scene_export, f"{url}files/a.m3u8", ca_file=certificate.file)
        assert [event.label for event in events] == ["live", "no_face", None]
