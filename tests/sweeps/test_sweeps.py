"""Sweep definitions, local and Slurm launchers, and shared frozen weights."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from copy import deepcopy
from functools import cache, cached_property
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from fastk.config.loading import _read_config
from fastk.data.splits.protocol import Protocol
from fastk.engine.checkpoint import read_state
from fastk.models.clip import load_clip
from fastk.runs.saved_run import SavedRun
from fastk.runtime.common.construction import construct_from_options
from fastk.sweeps import local
from fastk.sweeps.definition import SweepOverrides, list_shipped_sweeps, load_sweep
from support.training import TINY_CLIP, build_tiny_runner, get_tiny_overrides

VIT = "vit/ocim_leave_o"
TINY_OVERRIDES = {
    key: value for key, value in get_tiny_overrides(VIT).items() if key != "captioner"
}
# Counted in the papers: rows x targets, of the methods that ship.
EXPECTED_JOB_COUNTS = {
    **{f"ccpe_table{n}": jobs for n, jobs in enumerate([40, 27, 8, 10, 6, 16], 1)},
    **{f"vitaf_table{n}": jobs for n, jobs in enumerate([6, 28, 16, 4, 7, 28, 16, 12], 1)},
    "vitaf_figure2": 42,
    "demo": 32,
    "every_demo": 72,
    "mmdg_fixed": 16,
    "mmdg_missing": 16,
    "mmdg_limited": 8,
    "flexible_modal": 12,
    "target_access": 15,
    "ccpe_captions": 21,
    "later_methods": 32,
}
read_config_cached = cache(_read_config)


def write_sweep(options=None, **fields):
    sweep = (
        dict(methods=[VIT], options=TINY_OVERRIDES | {"protocol.target": "c"} | (options or {}))
        | fields
    )
    Path("mine.yaml").write_text(yaml.safe_dump(sweep))
    return "mine.yaml"


def get_finished_run_times():
    """Returns the modification time of each finished run's results, by run directory."""
    result_files = Path("work_dirs").rglob("results.json")
    return {file.parent: file.stat().st_mtime_ns for file in result_files}


@pytest.mark.parametrize("name", list_shipped_sweeps())
def test_shipped_sweep_jobs_load_and_are_distinct(name, monkeypatch):
    monkeypatch.setattr(
        "fastk.config.loading._read_config", lambda path: deepcopy(read_config_cached(path))
    )
    configs = [job.load().to_dict() for job in load_sweep(name).create_jobs(Path("sweep"))]
    for config in configs:
        construct_from_options(Protocol, config["protocol"])
    distinct = {
        json.dumps(config | {"work_dir": None, "name": None}, sort_keys=True) for config in configs
    }
    assert len(distinct) == len(configs) == EXPECTED_JOB_COUNTS[name]


def test_dry_run_lists_jobs_without_writing(fastk):
    result = fastk(
        *("benchmark", "--methods", VIT, "vit/frozen", "--protocols", "wcs_leave_?"),
        *("--seeds", 3, 4, "--grid", "train_cfg.optimizer.lr=1e-3,1e-4", "--dry-run"),
    )
    assert "24 jobs: 24 new" in result.out
    assert "vit_frozen/wcs_leave_s/lr_0.0001/seed_4" in result.out
    assert not Path("work_dirs").exists()


def test_missing_dataset_is_reported_before_launch(fastk):
    for name in ("OULU-NPU", "casia", "replay", "msu"):
        Path("data", name).mkdir(parents=True)
    result = fastk("benchmark", "ccpe_table1", "--dry-run")
    assert result.err == "CelebA-Spoof is not under --data-root, and 12 jobs need it.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a sweep"),
        (["ccpe_tabel1"], "Did you mean 'ccpe_table1'"),
        (["ccpe_table6", "--grid", "model.prompts.learnable.dept=1,2"], "Did you mean 'depth'"),
        (["ccpe_table6", "--grid", "seed=1,2"], "Use --seeds"),
        (["ccpe_table6", "--protocols", "ocim_leave_x"], "nor a shipped protocol"),
        (["ccpe_table6", "--grid", "protocol.shots=-1"], "a whole number"),
        (["ccpe_table6", "--protocols", "own_leave_domain"], "Give it some with --data"),
        (["ccpe_table6", "--jobs", "0"], "at least 1"),
    ],
)
def test_invalid_argument_is_rejected_before_launch(fastk, arguments, message):
    result = fastk("benchmark", *arguments)
    assert result.code == 2
    assert message in result.err
    assert not Path("work_dirs").exists()


def test_invalid_sweep_file_is_rejected(fastk):
    assert "Did you mean 'seeds'" in fastk("benchmark", write_sweep(seed=[1])).err
    conflicting_methods = [
        {"name": "A", "config": VIT},
        {"name": "a", "config": "vit/ocim_leave_o.py"},
    ]
    assert "would share" in fastk("benchmark", write_sweep(methods=conflicting_methods)).err
    assert "list of values" in fastk("benchmark", write_sweep(grid={"protocol.shots": 5})).err


def test_failed_job_does_not_stop_other_jobs(fastk, captures, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # as under torchrun
    sweep = write_sweep(grid={"protocol.target": ["nowhere", "c", "b"]}, title="Mine")
    result = fastk("benchmark", sweep, "--data", captures, "--jobs", 2)
    assert result.code == 2
    assert "target_nowhere/seed_0 failed: No domain is named 'nowhere'" in result.err
    assert {run.parent.name for run in get_finished_run_times()} == {"target_b", "target_c"}
    table = Path("work_dirs/mine/report.csv").read_text()
    assert re.search(r"Selection +c +b ", fastk("report", "work_dirs/mine").out)
    assert Path("work_dirs/mine/report.csv").read_text() == table
    assert "<title>Mine" in Path("work_dirs/mine/report.html").read_text()

    changed = fastk("benchmark", sweep, "--data", captures, "--cfg-options", "protocol.shots=1")
    assert "protocol.shots: was None, now 1" in changed.err


def test_killed_sweep_resumes(fastk, captures):
    options = {"train_cfg.stages.main.steps": 30, "train_cfg.checkpoint_seconds": 0}
    options |= {"train_cfg.val_interval": 10}
    command = ["benchmark", write_sweep(options, seeds=[0, 1]), "--data", captures]
    second_job = Path("work_dirs/mine/vit/ocim_leave_o/seed_1")
    with psutil.Popen(
        [sys.executable, "-m", "fastk", *command], stderr=subprocess.DEVNULL
    ) as sweep:
        while not (second_job / "checkpoint.safetensors").exists():
            assert sweep.poll() is None
            time.sleep(0.01)
        children = sweep.children(recursive=True)
        sweep.kill()
    psutil.wait_procs(children, timeout=1)
    before = get_finished_run_times()
    assert [run.name for run in before] == ["seed_0"]

    result = fastk(*command)
    assert result.code == 0
    assert "over seeds: 2 runs a cell" in result.out
    assert result.out.endswith("Report: work_dirs/mine/report.html\n")
    assert (second_job / "report.html").exists()
    assert before.items() < get_finished_run_times().items()
    assert "Resuming after step" in (second_job / "train.log").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
@pytest.mark.parametrize("send_signal", [os.kill, getattr(os, "killpg", None)])
def test_sigterm_checkpoints_running_job(captures, send_signal):
    sweep = write_sweep({"train_cfg.stages.main.steps": 10_000})
    job = Path("work_dirs/mine/vit/ocim_leave_o/seed_0")
    command = [sys.executable, "-m", "fastk", "benchmark", sweep, "--data", captures]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        log = job / "train.log"
        while not (log.exists() and "Step 6/" in log.read_text()):
            assert process.poll() is None
            time.sleep(0.01)
        send_signal(process.pid, signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert read_state(job / "checkpoint.safetensors")["iter"] >= 6
    assert not (job / "failure.txt").exists()


def test_job_runs_protocol_folds(fastk, captures):
    sweep = write_sweep({"protocol.target": None}, protocols=["own_leave_domain"])
    result = fastk("benchmark", sweep, "--data", captures)
    assert result.code == 0
    assert re.search(r"HTER +Selection +a +b +c +Mean", result.out)
    assert {run.name for run in get_finished_run_times()} == {
        "seed_0",
        "target_a",
        "target_b",
        "target_c",
    }


def test_spawned_workers_start_before_their_jobs(captures, monkeypatch):
    monkeypatch.setattr(local, "list_visible_gpus", lambda: ["0"])
    sweep = load_sweep(str(write_sweep({"device": "cpu"}, seeds=[0, 1])))
    dataset = {"type": "folder", "root": str(captures)}
    jobs = sweep.create_jobs(Path("sweep"), SweepOverrides(dataset=dataset))
    worker_counts = [len(multiprocessing.active_children()) for _ in local.run_locally(jobs)]
    assert worker_counts == [1, 0]
    assert [job.state for job in jobs] == ["finished", "finished"]


def test_each_gpu_runs_one_job_at_a_time(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assigned_gpus = []

    class MockProcess:
        exitcode = -9

        def __init__(self, target, args):
            self.gpu = args[1]["CUDA_VISIBLE_DEVICES"]

        start = join = terminate = lambda self: None

        @cached_property
        def sentinel(self):
            assigned_gpus.append(self.gpu)  # it is read when the process receives a job
            return len(assigned_gpus)

    monkeypatch.setattr("multiprocessing.context.SpawnContext.Process", MockProcess)
    monkeypatch.setattr(local, "wait", lambda running: [max(running)])  # the first is slow
    jobs = load_sweep("ccpe_table3").create_jobs(Path("sweep"))[:4]
    assert len([*local.run_locally(jobs)]) == 4
    assert assigned_gpus == ["5", "7", "7", "7"]
    assert "ended with code -9" in jobs[0].failure_file.read_text()


MOCK_SLURM_COMMANDS = {
    "sbatch": """cp "$1" submitted.sh
        (SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2 bash submitted.sh; touch ended) > log 2>&1 &
        echo Submitted batch job 7""",
    "srun": 'while [[ $1 != /*python* ]]; do shift; done; exec "$@"',
    "sacct": r"[ ! -e ended ] || printf 'JobID|State|NodeList\n7|FAILED|here\n'",
}


def test_slurm_options_are_forwarded(fastk, captures, monkeypatch):
    for name, script in MOCK_SLURM_COMMANDS.items():
        Path(name).write_text(f"#!/bin/bash\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    command = "benchmark", write_sweep(), "--data", captures, "--slurm"
    assert "could not be submitted to Slurm" in fastk(*command, "partiton=short").err
    assert fastk(*command, "partition=short").code == 0
    assert len(get_finished_run_times()) == 1
    assert "#SBATCH --partition=short" in Path("submitted.sh").read_text()


def test_shared_weights_are_linked_and_runs_stay_independent(fastk, captures):
    def train_and_copy_weights(name, seed, **options):
        options |= {"seed": seed, "model.backbone.pretrained": "clip.pt"}
        runner = build_tiny_runner(captures, name, options, "coop/frozen")
        return {key: tensor.clone() for key, tensor in runner.train().state_dict().items()}

    clip, _ = load_clip("ViT-B-16-quickgelu", None, TINY_CLIP)
    torch.save(clip.state_dict(), "clip.pt")
    states = [train_and_copy_weights(f"{seed}", seed, share_weights="store") for seed in (0, 1)]
    for name in ("backbone", "text_encoder"):
        assert Path(f"0/frozen/{name}.safetensors").samefile(f"1/frozen/{name}.safetensors")
    assert "prompts.classes.context" in load_file("0/model.safetensors")
    assert_close(train_and_copy_weights("whole", 1), states[1], atol=0, rtol=0)
    shutil.copytree("1", "copy")

    with Path("0/frozen/backbone.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    assert "backbone.safetensors is damaged" in fastk("test", "1").err
    train_and_copy_weights(
        "later", 1, share_weights="store"
    )  # which must not link to the damaged file
    for name in ("store", "0", "1"):
        shutil.rmtree(name)
    for name in ("copy", "later"):
        assert_close(SavedRun(name).model.state_dict(), states[1], atol=0, rtol=0)
    started = build_tiny_runner(captures, "next", {"load_from": "copy"}, "coop/frozen")
    assert_close(started.model.state_dict(), states[1], atol=0, rtol=0)
