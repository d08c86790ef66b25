"""Captioning under a cgroup memory limit, and with empty captions."""

import json
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import torch

from fastk.data.captioners import CaptionFile, ImageTextCaptioner
from fastk.errors import UserError
from fastk.runtime.common import process
from support.caption_crops import make_crops
from support.training import BrightnessCaptioner, build_tiny_runner

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def write_cgroups(monkeypatch, tmp_path):
    """Mocks a host with 256 GiB free and no downloads. The process is in the cgroup /job/step."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=256 * GIB))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: "commit/config.json")
    monkeypatch.setattr(process, "CGROUP", tmp_path)
    monkeypatch.setattr(process, "PROCESS_CGROUPS", tmp_path / "self", raising=False)
    (tmp_path / "self").write_text("4:memory:/job/step\n3:cpu,cpuacct:/\n0::/job/step\n")

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 16 * GIB},
        {"memory.max": 40 * GIB, "memory.current": 24 * GIB},
        {"job/memory.max": 16 * GIB, "job/step/memory.max": "max"},
        {"memory/memory.limit_in_bytes": 40 * GIB, "memory/memory.usage_in_bytes": 24 * GIB},
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/job/step/memory.limit_in_bytes": 16 * GIB,
        },
    ],
    ids=["v2", "v2_usage", "v2_ancestor", "v1_usage", "v1_nested"],
)
def test_llava_is_refused_under_cgroup_limit(write_cgroups, files):
    write_cgroups(files)
    with pytest.raises(UserError, match=r"needs about 27\.1 GiB on cpu, and 16\.0 GiB is free"):
        ImageTextCaptioner().check()


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "max", "other_job/memory.max": GIB},
        {"memory/memory.limit_in_bytes": V1_UNLIMITED},
        {
            "memory.max": 32 * GIB,
            "memory.current": 31 * GIB,
            "memory.stat": f"anon {GIB}\nactive_file {15 * GIB}\ninactive_file {15 * GIB}",
        },
        {
            "memory/memory.limit_in_bytes": 32 * GIB,
            "memory/memory.usage_in_bytes": 31 * GIB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {30 * GIB}",
        },
    ],
    ids=["v2_unlimited", "v1_unlimited", "v2_page_cache", "v1_page_cache"],
)
def test_llava_is_accepted_when_cgroup_has_enough_memory(write_cgroups, files):
    write_cgroups(files)
    ImageTextCaptioner().check()


def test_gpu_needs_host_memory_only_to_convert_weights(write_cgroups, monkeypatch):
    write_cgroups({"memory.max": 8 * GIB})
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    ImageTextCaptioner(device="cuda").check()  # float16, like the checkpoint
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    with pytest.raises(UserError, match=r"needs about 13\.2 GiB on cpu"):
        ImageTextCaptioner(device="cuda").check()


def test_one_empty_caption_is_tolerated_and_counted(captures, monkeypatch):
    describe = BrightnessCaptioner.describe
    empty_images = []

    def describe_first_crop_as_empty(captioner, images):
        captions = describe(captioner, images)
        if len(images) > 2 and not empty_images:  # the cache's probe has two images
            empty_images.append(images[0])
            captions[0] = ""
        return captions

    monkeypatch.setattr(BrightnessCaptioner, "describe", describe_first_crop_as_empty)
    for name in ("cold_cache", "warm_cache"):
        build_tiny_runner(captures, name).train()
        notes = json.loads(Path(name, "results.json").read_text())["notes"]
        (note,) = (note for note in notes if "empty caption" in note)
        assert note.startswith("1 of ")


def test_many_empty_captions_stop_captioning_early(llava, monkeypatch):
    captioner = ImageTextCaptioner(str(llava))
    batch_sizes = []

    def describe_as_empty(images):
        batch_sizes.append(len(images))
        return [" "] * len(images)

    monkeypatch.setattr(captioner, "describe", describe_as_empty)
    for _ in range(2):
        with pytest.raises(UserError, match="empty captions for 8 of 40 crops"):
            captioner.caption(make_crops(40))
    assert batch_sizes == [8]


def test_caption_file_tolerates_only_a_few_empty_cells():
    rows = ["path,caption", "0.mp4,a face", *(f"{index}.mp4," for index in range(1, 5))]
    Path("captions.csv").write_text("\n".join(rows))
    assert CaptionFile("captions.csv").caption(make_crops(2)) == ["a face", ""]
    with pytest.raises(UserError, match="empty captions for 4 of 5 crops"):
        CaptionFile("captions.csv").caption(make_crops(5))
