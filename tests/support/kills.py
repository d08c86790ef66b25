"""Kills runs at random times and resumes them. It forks, so that torch is imported once."""

import contextlib
import hashlib
import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import torch._dynamo  # noqa: F401  (which an optimizer would import in every child)

from fastk.engine.runner import AlreadyFinishedError
from fastk.runs.code import describe_code
from support.training import build_tiny_runner, get_tiny_overrides

CONFIG = "vitaf/demo"  # two stages, with crops and features to cache
OPTIONS = {"train_cfg.checkpoint_seconds": 0, "protocol.shots": 1, "resume": True}


def train_run(name):
    os.environ["FASTK_CACHE"] = f"cache_{name}"
    with contextlib.suppress(AlreadyFinishedError):
        build_tiny_runner(Path(sys.argv[1]), f"run_{name}", OPTIONS, CONFIG).train()


def train_with_timeout(name, timeout_seconds):
    """Returns True if the run finished, or False if it was killed after `timeout_seconds`."""
    process = multiprocessing.get_context("fork").Process(target=train_run, args=[name])
    process.start()
    process.join(timeout_seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9)
    return process.exitcode == 0


def hash_weights(name):
    return hashlib.sha256(Path(f"run_{name}/model.safetensors").read_bytes()).hexdigest()


if __name__ == "__main__":
    get_tiny_overrides(CONFIG)
    describe_code({})  # memoised, so that no child parses the source again
    start_time = time.monotonic()
    train_with_timeout("reference", None)
    run_seconds = time.monotonic() - start_time
    generator = random.Random(0)
    kill_count = 0
    digests = []
    while kill_count < 20:
        name = len(digests)
        for _ in range(min(3, 20 - kill_count)):
            if not train_with_timeout(name, generator.uniform(0.1, 0.9) * run_seconds):
                kill_count += 1
        train_with_timeout(name, None)
        digests.append(hash_weights(name))
    result = {"kill_count": kill_count, "digests": digests, "expected": hash_weights("reference")}
    print(json.dumps(result))
