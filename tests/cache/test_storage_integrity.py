"""Corrupt or missing stored files, cache permissions, and a full disk."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch

from fastk.cache.storage import get_cache_root
from fastk.errors import UserError
from support.scenes import LONGER_TRAINING, read_written_scores, train_run
from support.training import (
    FROZEN_CCPE_CONFIG,
    build_tiny_runner,
    format_cfg_options,
    get_tiny_overrides,
)


def corrupt_file(file):
    data = bytearray(file.read_bytes())
    start, stop = len(data) * 3 // 5, len(data) * 4 // 5
    data[start:stop] = bytes(stop - start)
    file.write_bytes(data)


def test_corrupt_entries_are_rebuilt(captures):
    expected = read_written_scores(train_run(captures, "first", config=FROZEN_CCPE_CONFIG))
    for file in get_cache_root().rglob("*.safetensors"):
        corrupt_file(file)
    assert read_written_scores(train_run(captures, "second", config=FROZEN_CCPE_CONFIG)) == expected


def test_corrupt_run_or_export_is_rejected(fastk, captures):
    train_run(captures, "run", LONGER_TRAINING)
    assert fastk("export", "run", "--out", "export").code == 0
    for name in ("run/model.safetensors", "export/model.onnx", "run/scores/validation.csv"):
        shutil.copy(name, "backup")
        corrupt_file(Path(name))
        result = fastk("predict", Path(name).parts[0], captures / "c", "--bpcer", 0.5)
        assert (result.code, result.out) == (2, "")
        assert f"{name} is damaged" in result.err
        shutil.copy("backup", name)


def test_corrupt_checkpoint_is_rejected(captures):
    runner = build_tiny_runner(captures, "run")
    state = {"weights": {"a": torch.ones(9000)}}
    runner.checkpoint.save(1, state)
    corrupt_file(runner.folder.checkpoint)
    with pytest.raises(UserError, match=r"checkpoint\.safetensors is damaged"):
        runner.checkpoint.load()


@pytest.mark.parametrize(("root_mode", "expected_bits"), [(0o755, 0), (0o777, 0), (0o2770, 0o060)])
def test_entries_are_private_unless_group_shared(captures, root_mode, expected_bits):
    root = Path(os.environ["FASTK_CACHE"])
    root.chmod(root_mode)
    train_run(captures, "run", config=FROZEN_CCPE_CONFIG)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o066 for path in root.rglob("*")} == {
        expected_bits
    }


def test_full_disk_error_names_cache(fastk, captures, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    result = fastk(
        "prepare",
        FROZEN_CCPE_CONFIG,
        "--data",
        captures,
        *format_cfg_options(get_tiny_overrides(FROZEN_CCPE_CONFIG)),
    )
    assert result.code == 2
    assert f"{os.environ['FASTK_CACHE']} cannot be written: No space left" in result.err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("results.json", {"format": 1}, "results.json is damaged"),
        ("config.json", {}, "config.json is damaged"),
        ("trained_on.json", None, "trained_on.json is missing"),
        ("scores/validation.csv", None, "validation.csv is missing"),
    ],
)
def test_incomplete_run_is_rejected(fastk, captures, name, content, cause):
    file = train_run(captures, "run", LONGER_TRAINING) / name
    if content is None:
        file.unlink()
    else:
        file.write_text(json.dumps(content))
    result = fastk("test", "run", "--bpcer", 0.5)
    assert (result.code, cause in result.err) == (2, True)
