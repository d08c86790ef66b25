"""Eviction enforces the size limit, and skips directories that are in use."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from fastk.cache.eviction import evict_to_limit
from fastk.cache.storage import Cache, get_cache_root
from fastk.errors import UserError
from fastk.runtime.common.hashing import hash_values
from support.scenes import read_written_scores, train_run

MEGABYTE = np.zeros(10**6, np.uint8)
READER = """
from fastk.cache.storage import Cache
cache = Cache("features", "locked")
print(len(cache.require("aa", "x")), flush=True)
input()
print(len(cache.require("aa", "x")))
"""


def write_entry(kind, name, used_at):
    cache = Cache(kind, name)
    cache.put("aa", x=MEGABYTE)
    for file in cache.directory.rglob("*"):
        os.utime(file, (used_at, used_at))
    return cache.directory


def measure_cache_bytes():
    return sum(file.stat().st_size for file in get_cache_root().rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("megabytes", "remaining"),
    [
        (9, {"old", "read", "new", "crops", "captions"}),
        (4.5, {"read", "new", "crops", "captions"}),
        (3.5, {"read", "crops", "captions"}),
        (2.5, {"crops", "captions"}),
        (0.5, {"captions"}),
    ],
)
def test_eviction_order_is_by_kind_then_last_use(monkeypatch, megabytes, remaining):
    directories = {name: write_entry(name, name, 1) for name in ("captions", "crops")}
    directories |= {
        name: write_entry("features", name, 9 + n) for n, name in enumerate(["read", "old", "new"])
    }
    Cache("features", "read").get("aa")
    monkeypatch.setenv("FASTK_CACHE_GB", str(megabytes / 1000))
    evict_to_limit(get_cache_root())
    assert {name for name, directory in directories.items() if directory.exists()} == remaining


def test_writes_enforce_size_limit(monkeypatch):
    monkeypatch.setenv("FASTK_CACHE_GB", "0.005")
    sizes = []
    for job in range(20):
        cache = Cache("features", job)
        for entry in range(20):
            cache.put(hash_values(job, entry), x=MEGABYTE[:50_000])
        assert all(cache.get(hash_values(job, entry)) for entry in range(20))
        sizes.append(measure_cache_bytes())
    assert 4e6 < max(sizes) < 6.5e6  # of the 20 MB written


def test_directory_locked_by_other_process_is_not_evicted(fastk):
    locked = write_entry("features", "locked", 1)
    unused = write_entry("features", "unused", 2)
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", READER], **pipes) as reader:
        assert reader.stdout.readline() == "1000000\n"
        assert "Kept 1 " in fastk("cache", "--clear").out
        assert (locked.exists(), unused.exists()) == (True, False)
        assert reader.communicate("\n")[0] == "1000000\n"
    assert fastk("cache", "--clear").code == measure_cache_bytes() == 0


def test_run_larger_than_limit_gives_same_scores(captures, monkeypatch):
    frozen = {"train_cfg.stages.main.trainable": ["head"], "augment.fixed_views": 2}
    monkeypatch.setenv("FASTK_CACHE_GB", "1e-6")
    limited_scores = read_written_scores(train_run(captures, "limited", frozen))
    monkeypatch.setenv("FASTK_CACHE_GB", "inf")
    monkeypatch.setenv("FASTK_CACHE", "unlimited_cache")
    assert read_written_scores(train_run(captures, "run", frozen)) == limited_scores


def test_cache_command_lists_and_clears_kinds(fastk):
    assert json.loads(fastk("cache", "--json").out)["bytes"] == {}
    for kind, name in (("features", 1), ("features", 2), ("captions", 3)):
        write_entry(kind, name, 1)
    sizes = json.loads(fastk("cache", "--json").out)["bytes"]
    assert sizes == pytest.approx({"features": 2e6, "captions": 1e6}, rel=0.001)
    assert "Did you mean 'features'" in fastk("cache", "--clear", "feature").err
    remaining = json.loads(fastk("cache", "--clear", "features", "--json").out)["bytes"]
    assert remaining == {"captions": measure_cache_bytes()} == {"captions": sizes["captions"]}


@pytest.mark.parametrize("value", ["0", "-1", "20GB", "nan"])
def test_invalid_limit_is_rejected(monkeypatch, value):
    monkeypatch.setenv("FASTK_CACHE_GB", value)
    with pytest.raises(UserError, match=f"FASTK_CACHE_GB .* not '{value}'"):
        Cache("features").put("aa", x=MEGABYTE)
