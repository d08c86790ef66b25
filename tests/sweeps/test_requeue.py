"""Sweeps on Slurm, through the real submitit and mock commands."""

import os
import sys
from pathlib import Path

import pytest
import yaml
from submitit.core.utils import DelayedSubmission
from submitit.slurm.slurm import SlurmJob

from fastk.errors import UserError
from fastk.sweeps.job import Job
from fastk.sweeps.slurm import run_on_slurm
from support.training import get_tiny_overrides

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
VIT = "vit/ocim_leave_o"
# The mock sbatch reruns the script for as long as the job requests a requeue.
MOCK_SLURM_COMMANDS = {
    "sbatch": """cp "$1" submitted.sh
        (while rm -f requeue; SLURM_JOB_ID=7 bash submitted.sh; [ -e requeue ]; do
            echo >> restarts
        done; touch ended) > log 2>&1 &
        echo Submitted batch job 7""",
    "srun": 'while [[ $1 != /*python* ]]; do shift; done; exec "$@"',
    "sacct": r"[ ! -e ended ] || printf 'JobID|State|NodeList\n7|CANCELLED|here\n'",
    "scontrol": """case "$*" in
        "requeue 7") touch requeue; kill -TERM $PPID;;
        "show job 7") echo "JobId=7 $JOB_INFO";;
        esac""",
}
# Sends the next signal of a list: in every third step, or before the data is prepared.
PLUGIN = """
import signal
from pathlib import Path
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

def send_signal(phase):
    first, *rest = Path("signals").read_text().split() or [""]
    if first.startswith(phase):
        Path("signals").write_text(" ".join(rest))
        signal.raise_signal(signal.Signals[first.partition(":")[2]])

@HOOKS.register_module()
class SignalHook(Hook):
    def __init__(self):
        send_signal("preparing")

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if batch_idx % 3 == 2:
            send_signal("step")
"""


@pytest.fixture(autouse=True)
def slurm(monkeypatch):
    for name, script in MOCK_SLURM_COMMANDS.items():
        Path(name).write_text(f"#!/bin/bash\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("JOB_INFO", "JobState=RUNNING")
    monkeypatch.setattr(SlurmJob, "watcher", type(SlurmJob.watcher)(delay_s=0))


@pytest.fixture
def benchmark(fastk, captures, monkeypatch):
    def run_benchmark(signals, *slurm_options):
        Path("signals").write_text(signals)
        Path("signal_hook.py").write_text(PLUGIN)
        Path("method.py").write_text(
            f"_base_ = ['fastk::{VIT}.py']\n"
            "custom_imports = dict(imports=['signal_hook'])\n"
            "custom_hooks = [dict(type='SignalHook')]\n"
        )
        monkeypatch.syspath_prepend(Path.cwd())
        options = {
            key: value for key, value in get_tiny_overrides(VIT).items() if key != "captioner"
        }
        options |= {"protocol.target": "c", "train_cfg.stages.main.steps": 8}
        Path("mine.yaml").write_text(yaml.safe_dump(dict(methods=["method.py"], options=options)))
        return fastk("benchmark", "mine.yaml", "--data", captures, "--slurm", *slurm_options)

    return run_benchmark


def test_job_is_requeued_on_time_limit_and_preemption(benchmark):
    result = benchmark("preparing:SIGTERM step:SIGUSR2 step:SIGTERM", "time=10:00:00")
    assert result.code == 0, result.err + Path("log").read_text()
    assert Path("restarts").read_text() == "\n" * 3
    log = next(Path("work_dirs").rglob("train.log")).read_text()
    assert "Resuming after step 3" in log
    assert "Resuming after step 6" in log


def test_cancelled_job_is_saved_and_not_requeued(benchmark, monkeypatch):
    monkeypatch.setenv("JOB_INFO", "JobState=COMPLETING Reason=None PreemptTime=None")
    assert "Slurm ended it as CANCELLED" in benchmark("step:SIGTERM").err
    assert any(Path("work_dirs").rglob("checkpoint.safetensors"))
    assert not Path("restarts").exists()


def submit_job(options):
    """Submits one job with the Slurm `options`, and returns submitit's timeout in minutes."""
    Path("sbatch").write_text('#!/bin/bash\ncp "$1" submitted.sh; touch ended; echo job 7\n')
    [*run_on_slurm([Job(Path("run"), VIT, None, {})], Path("logs"), options)]
    return DelayedSubmission.load("logs/7_submitted.pkl")._timeout_min


@pytest.mark.parametrize(
    ("limit", "minutes"),
    {
        600: 600,
        "90:30": 91,
        "10:00:00": 600,
        "1-12": 2160,
        "1-00:30": 1470,
        "2-01:00:01": 2941,
        0: float("inf"),
        "UNLIMITED": float("inf"),
    }.items(),
)
def test_time_limit_formats_are_passed_to_slurm(limit, minutes):
    assert submit_job({"time": limit}) == minutes
    assert f"#SBATCH --time={limit}\n" in Path("submitted.sh").read_text()
    assert submit_job({"additional_parameters": {"time": limit}}) == minutes


@pytest.mark.parametrize("limit", ["10h", 1.5, "1:2:3:4"])
def test_malformed_time_limit_is_rejected(limit):
    with pytest.raises(UserError, match="as for sbatch"):
        submit_job({"time": limit})
