"""A Hugging Face Hub on loopback, with the routes that a push and a download use."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

TOKEN = "hf_mock"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # by repository and then by commit, in order: the files' contents
        self.private_repositories = set()

    def add_commit(self, repository, files):
        commits = self.commits.setdefault(repository, {})
        commit = hashlib.sha1(f"{repository} {len(commits)}".encode()).hexdigest()
        commits[commit] = self.get_files(repository) | files
        return commit

    def get_files(self, repository):
        return next(reversed(self.commits[repository].values()), {})


class HubHandler(BaseHTTPRequestHandler):
    def send_content(self, status, content=b"", **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    @property
    def is_authorized(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def do_GET(self):
        hub = self.server
        repository = "/".join(self.path.removeprefix("/api/models").split("/")[1:3])
        is_private = repository in hub.private_repositories
        if repository not in hub.commits or (is_private and not self.is_authorized):
            return self.send_content(404, X_Error_Code="RepoNotFound")
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.get_files(repository)]
            return self.send_content(
                200, dict(id=repository, private=is_private, siblings=siblings)
            )
        commit, name = re.search("/resolve/([^/]+)/(.+)", self.path).groups()
        if commit == "main":
            commit = next(reversed(hub.commits[repository]))
        if (content := hub.commits[repository].get(commit, {}).get(name)) is None:
            return self.send_content(404, X_Error_Code="EntryNotFound")
        etag = hashlib.sha256(content).hexdigest()
        return self.send_content(200, content, ETag=etag, X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        repository = "/".join(self.path.split("/")[3:5])
        if not self.is_authorized:
            return self.send_content(401, {"error": "Invalid credentials"})
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repository = f"{request['organization']}/{request['name']}"
            status = 409 if repository in hub.commits else 200
            if status == 200 and (request.get("private") or request.get("visibility") == "private"):
                hub.private_repositories.add(repository)
            hub.commits.setdefault(repository, {})
            return self.send_content(status, {"url": f"{hub.url}/{repository}"})
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            files = [{"path": file["path"], **mode} for file in json.loads(body)["files"]]
            return self.send_content(200, {"files": files})
        if "/commit/" in self.path:
            entries = (line["value"] for line in map(json.loads, body.splitlines()))
            files = {e["path"]: base64.b64decode(e["content"]) for e in entries if "content" in e}
            commit = hub.add_commit(repository, files)
            url = f"{hub.url}/{repository}/commit/{commit}"
            return self.send_content(200, {"commitUrl": url, "commitOid": commit})
        return self.send_content(200, {})  # the validation of a model card

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(cache_directory):
    """Points huggingface_hub at a new mock, with an empty cache and the mock's token."""
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            huggingface_hub.close_session()
