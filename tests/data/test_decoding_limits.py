"""Oversized or corrupt input is rejected with its file name, in bounded memory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from fastk.data.file_cropper import Frames
from fastk.data.readers import Manifest
from fastk.errors import UserError
from support.training import create_cropper, touch_files, write_video

MEMORY_LIMITED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30, 2 * 2**30))
from pathlib import Path
from fastk.runtime.media import video
from fastk.data.file_cropper import FileCropper, Frames
limits = video.MediaLimits(frames=30)
video.MediaLimits = lambda: limits
frames_by_path = {Path(name): Frames(8) for name in sys.argv[1:]}
config = {"protocol": {"crop": {"detector": {"type": "WholeImage"}}}}
for file in FileCropper.from_config(config, 224).crop_files(frames_by_path).values():
    print(file.error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limit")
def test_oversized_files_are_rejected_within_2_gb():
    Image.new("1", (30_000, 30_000)).save("huge.png")  # 2.7 GB as RGB
    write_video(Path("long.avi"), [np.zeros((16, 16, 3), np.uint8)] * 31)
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, "huge.png", "long.avi"]
    image, video = subprocess.check_output(command, text=True).splitlines()
    assert "huge.png: it has over 178,956,970 pixels" in image
    assert "long.avi: it has over 30 frames" in video


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 60), st.integers(0, 4), st.binary(max_size=6))
def test_corrupt_manifest_is_parsed_or_rejected(offset, deleted_count, noise):
    touch_files(Path(), "a.png", "b.png")
    clean = b"path,label,subject\r\na.png,live,ann\r\nb.png,spoof,bob\r\n"
    Path("list.csv").write_bytes(clean[:offset] + noise + clean[offset + deleted_count :])
    try:
        labels = {sample.path.name: sample.live for sample in Manifest(Path("list.csv")).read()}
    except UserError as error:
        assert "list.csv" in str(error)  # noqa: PT017
    else:
        assert (labels.get("a.png", True), labels.get("b.png", False)) == (True, False)


def test_memory_error_names_file(monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    Image.new("RGB", (8, 8)).save("a.png")
    monkeypatch.setattr(Image.Image, "tobytes", raise_memory_error)
    (file,) = (
        create_cropper(8, dict(type="WholeImage")).crop_files({Path("a.png"): Frames(1)}).values()
    )
    assert "a.png: there is too little memory" in file.error
