"""Concurrent processes divide the missing entries of a cache among them."""

import errno
import subprocess
import sys
from contextlib import contextmanager

from fastk.cache import claims
from fastk.cache.storage import Cache

KEYS = [f"{index:02x}" for index in range(7)]
# Prints each batch that it has claimed, and stores it only after reading a line.
OTHER_PROCESS = f"""
from fastk.cache.claims import fill_missing_entries
from fastk.cache.storage import Cache
cache = Cache("captions")
def fill_batch(keys):
    print(*keys, flush=True)
    input()
    for key in keys:
        cache.put_text(key, "other")
fill_missing_entries(cache, {KEYS[:2]}, 2, fill_batch, lambda count: None)
"""


@contextmanager
def claim_first_batch():
    command = [sys.executable, "-c", OTHER_PROCESS]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1) as process:
        assert process.stdout.readline().split() == KEYS[:2]
        yield process


def fill_cache(after_last_key=lambda: None):
    """Returns the batches that this process computed, and every entry."""
    cache, batches, counts = Cache("captions"), [], []

    def fill_batch(keys):
        batches.append(keys)
        for key in keys:
            cache.put_text(key, "this")
        if KEYS[-1] in keys:
            after_last_key()

    claims.fill_missing_entries(cache, KEYS, 3, fill_batch, counts.append)
    assert sum(counts) == len(KEYS)
    return batches, [cache.get_text(key) for key in KEYS]


def test_claimed_entries_are_computed_once():
    with claim_first_batch() as process:
        batches, texts = fill_cache(lambda: process.stdin.write("\n"))
    assert batches == [KEYS[2:5], KEYS[5:]]
    assert texts == 2 * ["other"] + 5 * ["this"]


def test_claims_of_a_killed_process_are_released():
    with claim_first_batch() as process:
        batches, texts = fill_cache(process.kill)
    assert batches == [KEYS[2:5], KEYS[5:], KEYS[:2]]
    assert texts == 7 * ["this"]


def test_file_system_without_locks_computes_every_entry(monkeypatch):
    def refuse_lock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(claims.fcntl, "lockf", refuse_lock)
    assert fill_cache() == ([KEYS[:3], KEYS[3:6], KEYS[6:]], 7 * ["this"])
