"""Resuming after signals, a full disk and a non-finite loss; and concurrent runs."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from safetensors.torch import load_file
from torch.testing import assert_close

from fastk.engine.checkpoint import read_state, write_state
from fastk.engine.distributed import ranks
from fastk.engine.interrupts import InterruptHandler
from fastk.errors import UserError
from fastk.runtime.common.files import write_atomically
from support.paths import TESTS_DIRECTORY
from support.processes import start_python, wait_for_success
from support.training import (
    FROZEN_CCPE_CONFIG,
    build_tiny_runner,
    format_cfg_options,
    get_tiny_overrides,
    touch_files,
    write_image,
)

VITAF = "vitaf/ocim_leave_o"
STAGES = {"train_cfg.stages.head.steps": 4}  # the main stage has 6 more
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A shell starts a background job with SIGINT ignored, and fastk would keep ignoring it."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(scope="module")
def reference_run(captures, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTK_CACHE", str(tmp_path_factory.mktemp("cache")))
        runner = build_tiny_runner(captures, tmp_path_factory.mktemp("reference"), STAGES, VITAF)
        runner.train()
    return runner.folder


def assert_resume_matches(reference_run, captures, step, overrides=STAGES):
    runner = build_tiny_runner(captures, "run", overrides | {"resume": True}, VITAF)
    runner.train()
    assert f"Resuming after step {step}\n" in runner.folder.log.read_text()
    assert runner.folder.weights.read_bytes() == reference_run.weights.read_bytes()
    assert runner.folder.read_results() == reference_run.read_results()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("training", "step", "saved_step"),
    [(True, 2, 3), (True, 3, 4), (True, 4, 5), (False, 4, 4), (False, 6, 6)],
)
def test_signal_saves_checkpoint_and_resume_is_exact(
    captures, reference_run, number, training, step, saved_step
):
    runner = build_tiny_runner(captures, "run", STAGES, VITAF)
    previous_handler = signal.getsignal(number)

    def send_signal(head, *_):
        if (head.training or runner.model.training, runner.iter) == (training, step):
            signal.raise_signal(number)

    runner.model.head.register_forward_hook(send_signal)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        runner.train()
    assert interrupt.value.number == number
    assert signal.getsignal(number) == previous_handler
    assert_resume_matches(reference_run, captures, saved_step)


def test_second_sigint_stops_without_saving_partial_step(captures):
    runner = build_tiny_runner(captures, "run", STAGES, VITAF)

    class DoubleInterruptHook(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            if batch_idx == 2:
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)

    runner.register_hook(DoubleInterruptHook())
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    assert not runner.folder.checkpoint.exists()


def test_sigterm_after_sigint_is_ignored():
    saves = []

    def send_both_signals():
        with InterruptHandler().save_on_interrupt(lambda: saves.append("saved")):
            try:
                signal.raise_signal(signal.SIGINT)
            finally:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt) as interrupt:
        send_both_signals()
    assert interrupt.value.number == signal.SIGINT
    assert saves == ["saved"]


def test_exit_code_reports_signal(fastk, captures, monkeypatch):
    # all_reduce is called during a step.
    monkeypatch.setattr(ranks, "all_reduce", lambda _: signal.raise_signal(signal.SIGTERM))
    result = fastk(
        "train",
        VITAF,
        "--data",
        captures,
        "--work-dir",
        "run",
        *format_cfg_options(get_tiny_overrides(VITAF)),
    )
    assert result.code == 128 + signal.SIGTERM
    assert "--resume" in result.err
    assert Path("run/checkpoint.safetensors").exists()


@requires_posix
@pytest.mark.parametrize(("full_after_step", "kept_step"), [(5, 4), (10, 9)])
def test_full_disk_keeps_last_checkpoint(captures, reference_run, full_after_step, kept_step):
    import resource

    options = STAGES | {"train_cfg.checkpoint_seconds": 0}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FileSizeLimitHook(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            if batch_idx + 1 == full_after_step:
                resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    runner = build_tiny_runner(captures, "run", options, VITAF)
    runner.register_hook(FileSizeLimitHook())
    try:
        with pytest.raises(
            UserError, match=rf"(?s)File too large.*step {kept_step} is kept.*--resume"
        ):
            runner.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [name for name in os.listdir("run") if "partial" in name]  # noqa: PTH208
    assert_resume_matches(reference_run, captures, kept_step, options)


def test_failed_atomic_write_keeps_previous_file():
    def write_text(text, should_fail):
        with write_atomically(Path("directory/file")) as temporary_path:
            temporary_path.write_text(text)
            if should_fail:
                raise OSError

    write_text("complete", should_fail=False)
    with pytest.raises(OSError):  # noqa: PT011
        write_text("trunc", should_fail=True)
    assert [file.read_text() for file in Path("directory").iterdir()] == ["complete"]


def test_non_finite_loss_is_reported_and_never_saved(captures):
    options = {"train_cfg.log_interval": 50, "train_cfg.val_interval": 50}
    for name, seconds in ("late", 300), ("saving", 0):
        runner = build_tiny_runner(
            captures, name, options | {"train_cfg.checkpoint_seconds": seconds}
        )
        runner.model.head.register_forward_hook(
            lambda _, __, logits, runner=runner: logits * (torch.nan if runner.iter == 2 else 1)
        )
        with pytest.raises(UserError, match="The loss is not finite at step 3"):
            runner.train()
    state = read_state(Path("saving/checkpoint.safetensors"))
    assert state["iter"] == 2
    assert all(tensor.isfinite().all() for tensor in state["weights"].values())


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut", None])
def test_corrupt_or_pickled_checkpoint_is_rejected(captures, content):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("made",)

    runner = build_tiny_runner(captures, "run", {"resume": True})
    runner.folder.write_json(runner.folder.config, runner.experiment.config)
    if content is None:
        torch.save(Payload(), runner.folder.checkpoint)
    else:
        runner.folder.checkpoint.write_bytes(content)
    with pytest.raises(UserError, match="is damaged"):
        runner.train()
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda file: file.unlink(), "target.files: was 16, now 15"),
        (lambda file: write_image(file, np.zeros((32, 32, 3), "B")), "target.fingerprint: was"),
    ],
)
def test_resume_rejects_changed_data(captures, change, difference):
    data = Path(shutil.copytree(captures, "data"))
    runner = build_tiny_runner(data, "run")
    runner.model.head.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    change(data / "c/live/c0/0.png")
    with pytest.raises(UserError, match=rf"(?s)its data differs.*{difference}"):
        build_tiny_runner(data, "run", {"resume": True}).train()
    assert runner.folder.checkpoint.exists()


def test_newer_checkpoint_format_is_rejected(captures):
    runner = build_tiny_runner(captures, "run", {"resume": True})
    runner.folder.write_json(runner.folder.config, runner.experiment.config)
    write_state({"format": 99}, runner.folder.checkpoint)
    with pytest.raises(UserError, match="has format 99"):
        runner.train()


@pytest.mark.parametrize(
    "scheduler",
    [
        dict(type="MultiStepLR", milestones=[1, 4]),
        dict(type="OneCycleLR", max_lr=1e-3),
        dict(type="CyclicLR", base_lr=1e-4, max_lr=1e-3, step_size_up=2),
        dict(type="CosineAnnealingWarmRestarts", T_0=2),
    ],
)
def test_scheduler_state_is_restored(captures, scheduler):
    options = {"train_cfg.scheduler": scheduler}
    reference = build_tiny_runner(captures, "reference", options)
    interrupted = build_tiny_runner(captures, "interrupted", options)
    reference.train()
    interrupted.model.head.register_forward_hook(
        lambda *_: signal.raise_signal(signal.SIGTERM) if interrupted.iter == 1 else None
    )
    with pytest.raises(KeyboardInterrupt):
        interrupted.train()
    build_tiny_runner(captures, "interrupted", options | {"resume": True}).train()
    assert interrupted.folder.read_results() == reference.folder.read_results()


def test_resume_removes_only_temporary_files(captures):
    runner = build_tiny_runner(captures, "run", {"resume": True})
    runner.folder.write_json(runner.folder.config, runner.experiment.config)
    temporary_files = {".0a.partial", ".tmpAb12cd"}
    user_files = {"mine/.0a.partial", ".tmp"}
    all_files = temporary_files | user_files
    touch_files(Path("run"), *all_files)
    runner.train()
    assert {name for name in all_files if Path("run", name).exists()} == user_files


@requires_posix
def test_random_kills_resume_to_identical_weights(captures):
    script = TESTS_DIRECTORY / "support/kills.py"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = json.loads(
        subprocess.check_output([sys.executable, script, captures], env=environment)
    )
    assert result["kill_count"] == 20
    assert len(result["digests"]) > 3
    assert set(result["digests"]) == {result["expected"]}
    assert not [*Path().glob("run_*/**/.*.partial")]


def test_concurrent_runs_cannot_share_directory(captures):
    first, concurrent, later = (
        build_tiny_runner(captures, "run", {"seed": seed}) for seed in range(3)
    )

    class ConcurrentRunHook(Hook):
        def before_train(self, runner):
            with pytest.raises(UserError, match="Another process is training"):
                concurrent.train()

    first.register_hook(ConcurrentRunHook())
    first.train()
    with pytest.raises(UserError, match="already holds a run"):
        later.train()
    assert first.folder.read_results()["seed"] == 0


def test_concurrent_runs_share_cache(captures):
    script = TESTS_DIRECTORY / "support/two_ranks.py"
    runs = []
    for name in "ab":
        Path(name).mkdir()
        with chdir(name):
            runs.append(start_python(script, captures, FROZEN_CCPE_CONFIG, "{}"))
    wait_for_success(*runs)
    assert_close(*(load_file(f"{name}/run/model.safetensors") for name in "ab"), atol=1e-3, rtol=0)
