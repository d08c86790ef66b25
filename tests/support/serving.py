"""Runs `fastk serve` in a process of its own, on loopback."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

from support.paths import TESTS_DIRECTORY


def wait_until(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return found


@contextmanager
def start_service(model, directory, *options, python=sys.executable, **variables):
    """`directory` gets its log, and is its home for temporary files and the cache."""
    (scratch := Path(directory, "scratch").absolute()).mkdir(parents=True)
    command = [python, "-m", "fastk", "serve", model]
    command += ["--port", "0", "--import", "support.patch_detector", *options]
    variables = dict(TMPDIR=scratch, FASTK_CACHE=scratch, PYTHONPATH=TESTS_DIRECTORY) | variables
    environment = os.environ | {"FASTK_TOKEN": ""} | {k: str(v) for k, v in variables.items()}
    with (log := Path(directory, "log")).open("w") as file:
        process = psutil.Popen(command, stderr=file, stdout=subprocess.DEVNULL, env=environment)
    try:
        wait_until(lambda: process.poll() is not None or "Ctrl-C" in log.read_text(), 120)
        assert process.poll() is None, log.read_text()
        port = int(re.search(r":(\d+) until", log.read_text())[1])
        url = f"http://127.0.0.1:{port}"
        yield SimpleNamespace(url=url, port=port, process=process, scratch=scratch, log=log)
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()


def encode_form(content, name="a.png"):
    head = f'--x\r\nContent-Disposition: form-data; name="file"; filename="{name}"\r\n\r\n'
    return head.encode() + content + b"\r\n--x--\r\n"


def start_upload(server, length, headers=""):
    """A connection that has sent only a request's headers."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(
        f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n{headers}"
        "Content-Type: multipart/form-data; boundary=x\r\n\r\n".encode()
    )
    return connection
