"""Runs a sweep's unfinished jobs, and reports their progress and results."""

import sys
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from more_itertools import map_reduce
from tabulate import tabulate

from fastk.errors import UserError, format_list
from fastk.reporting.files import format_text, write_report
from fastk.reporting.outline import SweepMetadata
from fastk.reporting.report import Report
from fastk.sweeps.job import Job
from fastk.sweeps.local import run_locally


def _get_state(job: Job, outdated: Collection[Path]) -> str:
    return "outdated" if job.directory in outdated else job.state


def _summarize_states(jobs: Sequence[Job], outdated: Collection[Path] = ()) -> str:
    states = Counter(_get_state(job, outdated) for job in jobs)
    return f"{len(jobs)} jobs: " + ", ".join(f"{count} {state}" for state, count in states.items())


def check_jobs(jobs: Sequence[Job]) -> None:
    """Validates each job. Missing data only warns, as a cluster's nodes may have other mounts."""
    job_counts = Counter(
        name for job in jobs for name in job.find_missing_datasets() if job.state != "finished"
    )
    for name, count in job_counts.items():
        print(f"{name} is not under --data-root, and {count} jobs need it.", file=sys.stderr)


def list_jobs(jobs: Sequence[Job], directory: Path, outdated: Collection[Path] = ()) -> str:
    """Returns a table of the jobs under `directory`. `outdated` holds job directories."""
    rows = [
        (job.directory.relative_to(directory).as_posix(), job.config, _get_state(job, outdated))
        for job in jobs
    ]
    table = tabulate(rows, ["Job", "Config", "State"])
    return f"{table}\n\n{_summarize_states(jobs, outdated)}; in {directory}"


def run_jobs(
    jobs: Sequence[Job], directory: Path, concurrency: int | None, slurm: Mapping[str, Any] | None
) -> None:
    """Starts, resumes or retries every job that is not finished.

    Args:
        jobs: All the sweep's jobs.
        directory: The sweep's directory.
        concurrency: The maximum number of simultaneous jobs, or None for the default.
        slurm: Options for `run_on_slurm`, or None to run on this machine.
    """
    print(f"{_summarize_states(jobs)}; in {directory}", file=sys.stderr)
    pending_jobs = [job for job in jobs if job.state != "finished"]
    if not pending_jobs:
        return
    for job in pending_jobs:
        job.failure_file.unlink(missing_ok=True)
    if slurm is None:
        ended_jobs = run_locally(pending_jobs, concurrency)
    else:
        from fastk.sweeps.slurm import run_on_slurm

        limit = {"array_parallelism": concurrency} if concurrency else {}
        ended_jobs = run_on_slurm(pending_jobs, directory / "slurm", {**limit, **slurm})
    job_count = len(pending_jobs)
    start_time = time.monotonic()
    printed_causes = set()
    for ended_count, job in enumerate(ended_jobs, 1):
        seconds_per_job = (time.monotonic() - start_time) / ended_count
        remaining_time = timedelta(seconds=round(seconds_per_job * (job_count - ended_count)))
        name = job.directory.relative_to(directory).as_posix()
        line = f"[{ended_count}/{job_count}] {name} {job.state}, {remaining_time} left"
        print(line, file=sys.stderr)
        if job.state == "failed" and (cause := _read_failure(job)) not in printed_causes:
            printed_causes.add(cause)
            print(cause, file=sys.stderr)


def _read_failure(job: Job) -> str:
    return job.failure_file.read_text(encoding="utf-8").strip()


def _describe_failures(jobs: Sequence[Job]) -> list[str]:
    """Returns one line per distinct error message, with the jobs that failed with it."""
    failed_jobs = (job for job in jobs if job.state == "failed")
    lines = []
    for cause, (first_job, *other_jobs) in map_reduce(failed_jobs, _read_failure).items():
        suffix = f" and {len(other_jobs)} more" if other_jobs else ""
        lines.append(f"{first_job.directory}{suffix} failed: {cause}")
    return lines


def report_jobs(jobs: Sequence[Job], directory: Path, title: str, metrics: Sequence[str]) -> str:
    """Writes the finished jobs' report and returns its text.

    Args:
        jobs: All the sweep's jobs.
        directory: The sweep's directory, where the report is written.
        title: The report's title.
        metrics: The names of the table's metrics, or empty for the defaults.

    Raises:
        UserError: If a job failed. The message includes the report.
    """
    failures = _describe_failures(jobs)
    run_directories = [job.directory for job in jobs if job.state == "finished"]
    text = "No job finished."
    if run_directories:
        names = [run.relative_to(directory).as_posix() for run in run_directories]
        SweepMetadata(title, metrics, names).write_file(directory)
        report = Report(run_directories, title, metrics, notes=failures)
        text = f"{format_text(report)}\nReport: {write_report(report, directory)}"
    if failures:
        advice = "The same command retries the failed jobs."
        raise UserError(f"the sweep is incomplete.\n\n{text}\n\n{advice}{format_list(failures)}")
    return text
