"""Runs a sweep's jobs as one Slurm job array."""

import math
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import UncompletedJobError

from fastk.errors import UserError
from fastk.runtime.common.signals import Interrupted, handle_signals
from fastk.sweeps.job import Job

SLURM_DEFAULTS = {"gpus_per_node": 1, "cpus_per_task": 8, "time": 240, "job_name": "fastk"}


def _is_job_cancelled() -> bool:
    """Queries Slurm, because scancel and pre-emption both send SIGTERM."""
    command = ["scontrol", "show", "job", submitit.JobEnvironment().job_id]
    job_info = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    is_terminating = re.search(r"JobState=(CANCELLED|COMPLETING)", job_info)
    return bool(is_terminating) and not re.search(r"PreemptTime=(?!None)", job_info)


class _RequeueingTask(submitit.helpers.Checkpointable):
    """Runs a job. Before its time limit or on pre-emption, saves a checkpoint and requeues it."""

    def __call__(self, job: Job) -> None:
        timeout_signal = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        requeue: Any = signal.getsignal(timeout_signal)  # submitit's handler, which exits at once
        received_signals: set[int] = set()

        def handle_signal(signal_number: int, frame: object) -> None:
            if signal_number not in received_signals:
                received_signals.add(signal_number)
                if signal_number == signal.SIGTERM:
                    raise Interrupted(signal_number)
                signal.raise_signal(signal.SIGTERM)  # the training loop saves, then stops

        with handle_signals(handle_signal, timeout_signal, signal.SIGTERM):
            with suppress(Interrupted):
                return job.run()
            received_signals.add(signal.SIGTERM)  # requeueing sends another
            try:
                if timeout_signal in received_signals or not _is_job_cancelled():
                    requeue(timeout_signal, None)
            except UncompletedJobError:
                return job.record_failure(
                    "It reached its time limit too often. Increase the limit with --slurm time=."
                )
            except (OSError, subprocess.SubprocessError) as error:
                print(f"Not requeued, unless by Slurm itself: {error}", file=sys.stderr)
            sys.exit(128 + signal.SIGTERM)  # returning would mark the job as done


def _parse_time_limit(limit: object) -> float:
    """Converts a time limit in any of sbatch's formats to minutes; infinity if unlimited."""
    text = str(limit)
    if text.upper() in ("-1", "INFINITE", "UNLIMITED"):
        return math.inf
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        raise UserError(f"--slurm time is minutes, H:M:S or D-H:M:S, as for sbatch; not '{limit}'.")
    days = match[1]
    fields = [int(field) for field in match[2].split(":")]
    starts_with_hours = days or len(fields) == 3
    unit_seconds = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = int(days or 0) * 86400
    seconds += sum(value * unit for value, unit in zip(fields, unit_seconds, strict=False))
    return math.ceil(seconds / 60) or math.inf  # 0 also means unlimited


def _build_slurm_parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns submitit's parameters: `time` in minutes, and unchanged in sbatch's flags."""
    parameters = {**SLURM_DEFAULTS, **options, "nodes": 1, "ntasks_per_node": 1}
    flags = {
        "requeue": True,
        "time": parameters["time"],
        **options.get("additional_parameters", {}),
    }
    return parameters | {"time": _parse_time_limit(flags["time"]), "additional_parameters": flags}


def run_on_slurm(
    jobs: Sequence[Job], log_directory: Path, options: Mapping[str, Any]
) -> Iterator[Job]:
    """Submits one job array, and yields each job when it ends.

    Args:
        jobs: The jobs to run.
        log_directory: The directory for Slurm's logs.
        options: Parameters of submitit's SlurmExecutor, such as `partition`.
    """
    try:
        executor = submitit.SlurmExecutor(log_directory)
        executor.update_parameters(**_build_slurm_parameters(options))
        submitted = executor.map_array(_RequeueingTask(), jobs)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"The jobs could not be submitted to Slurm: {error}") from None
    jobs_by_id = {slurm_job.job_id: job for slurm_job, job in zip(submitted, jobs, strict=True)}
    for slurm_job in submitit.helpers.as_completed(submitted, poll_frequency=2):
        job = jobs_by_id[slurm_job.job_id]
        if job.state not in ("finished", "failed"):
            job.record_failure(
                f"Slurm ended it as {slurm_job.state}. See {slurm_job.paths.stderr}."
            )
        yield job
