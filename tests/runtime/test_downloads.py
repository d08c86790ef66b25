"""Every kind of model download, against a failing server on loopback."""

import hashlib
import subprocess
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch

from fastk.data.captioners import ImageTextCaptioner
from fastk.errors import UserError
from fastk.models.backbones import MiniFASNet, TimmModel
from fastk.models.clip import load_clip
from fastk.models.weights import read_weights
from fastk.runtime import model_files
from fastk.runtime.faces.detectors import find_yunet_file

LOADERS = {
    "timm": lambda: TimmModel("resnet18.a1_in1k", pretrained=True),
    "yunet": find_yunet_file,
    "minifasnet": lambda: MiniFASNet("V2", "2.7_80x80_MiniFASNetV2.pth"),
    "pinned_clip": lambda: load_clip("ViT-B-32-quickgelu", "clip_vit_b32.safetensors"),
    "clip_tag": lambda: load_clip("ViT-B-32-quickgelu", "openai"),
    "hub_weights": lambda: read_weights("owner/model"),
    "captioner": lambda: ImageTextCaptioner("owner/model").check(),
}


class MockHandler(BaseHTTPRequestHandler):
    """Serves `server.content` at every path, and refuses every tunnel as a proxy."""

    def do_CONNECT(self):
        self.send_error(407)

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.send_header("ETag", hashlib.sha256(self.server.content).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        # A resumed download gets no bytes, so that the client's retries are finite.
        size = 0 if "Range" in self.headers else self.server.max_response_bytes
        self.wfile.write(self.server.content[:size])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A mock server, with empty download caches under `tmp_path / "caches"`."""
    for name in ("FASTK_MODELS", "FASTK_YUNET"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "caches/torch"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "caches/hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the hub client's delay between retries
    monkeypatch.setattr(urllib.request, "_opener", None)  # it caches the proxy variables
    huggingface_hub.close_session()
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.content, server.max_response_bytes = bytes(1000), None
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        redirect_downloads(monkeypatch, f"http://{server.host}")
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def redirect_downloads(monkeypatch, base_url):
    template = base_url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", base_url)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(model_files, "SILENT_FACE_URL", f"{base_url}/")


@pytest.mark.parametrize("loader", [*LOADERS, "url_weights"])
def test_proxy_error_reports_status_without_password(server, monkeypatch, loader):
    redirect_downloads(monkeypatch, f"https://{server.host}")
    monkeypatch.setenv("https_proxy", f"http://user:secret@{server.host}")
    with pytest.raises(UserError, match=r"(?s)could not be downloaded.*407 Proxy Auth") as caught:
        LOADERS.get(loader, lambda: read_weights(f"https://{server.host}/model.pth"))()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("loader", LOADERS)
def test_truncated_response_reports_closed_connection(server, loader):
    server.max_response_bytes = 100
    with pytest.raises(UserError, match=r"(?s)could not be downloaded.*closed"):
        LOADERS[loader]()


@pytest.mark.parametrize("loader", LOADERS)
def test_unwritable_cache_reports_path(server, tmp_path, loader):
    (tmp_path / "caches").touch()  # unlike permission bits, a file also stops root
    with pytest.raises(UserError, match=f"cache is not writable.*{tmp_path / 'caches'}"):
        LOADERS[loader]()


def test_truncated_url_weights_are_not_cached(server, monkeypatch):
    torch.save({"weight": torch.ones(500)}, "model.pth")
    server.content, server.max_response_bytes = Path("model.pth").read_bytes(), 100

    class PlaintextHandler(urllib.request.HTTPSHandler):
        def https_open(self, request):
            return urllib.request.HTTPHandler().http_open(request)

    urllib.request.install_opener(urllib.request.build_opener(PlaintextHandler))
    url = f"https://{server.host}/model.pth"
    with pytest.raises(UserError, match="closed after 100 of"):
        read_weights(url)
    server.max_response_bytes = None
    assert read_weights(url)["weight"].sum() == 500


@pytest.mark.parametrize(("seconds", "expected"), [("30", "30"), ("1500000000", "86400")])
def test_hub_timeout_is_limited_to_what_poll_accepts(monkeypatch, seconds, expected):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", seconds)
    code = "import fastk, huggingface_hub.constants as c; print(c.HF_HUB_ETAG_TIMEOUT)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == expected
