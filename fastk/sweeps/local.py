"""Runs each job of a sweep in a separate process on this machine."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from threading import Thread
from typing import Any

from fastk.runtime.common.process import tune_process
from fastk.sweeps.job import Job

LOG_FILE = "job.log"
PRELOADED_MODULES = [
    "fastk.engine.protocol_folds",
    "fastk.models.backbones",
    "fastk.models.prompts",
    "fastk.reporting.chart_drawing",
    "fastk.reporting.files",
    __name__,
]


def _terminate_on_parent_exit() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _run_worker(connection: Connection, environment: Mapping[str, str], thread_count: int) -> None:
    """Imports the training code, and then runs the one job that `connection` delivers."""
    Thread(target=_terminate_on_parent_exit, daemon=True).start()
    os.environ.update(environment)
    tune_process()
    with suppress(KeyboardInterrupt, EOFError):
        for module_name in PRELOADED_MODULES:
            import_module(module_name)
        import_module("torch").set_num_threads(thread_count)
        job: Job = connection.recv()
        job.directory.mkdir(parents=True, exist_ok=True)
        with (job.directory / LOG_FILE).open("ab") as log:
            for descriptor in (1, 2):  # stdout and stderr
                os.dup2(log.fileno(), descriptor)
        job.run()


class _Worker:
    """A process for one job. It starts early, so that its imports overlap with the previous job."""

    def __init__(self, context: Any, gpu: str | None, thread_count: int) -> None:
        environment = {**os.environ, **({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})}
        receiver, self._sender = context.Pipe(duplex=False)
        with receiver:
            arguments = (receiver, environment, thread_count)
            self.process = context.Process(target=_run_worker, args=arguments)
            self.process.start()

    def submit_job(self, job: Job) -> None:
        with self._sender, suppress(BrokenPipeError):  # the exit code is reported instead
            self._sender.send(job)


def list_visible_gpus() -> list[str]:
    """Returns the visible GPUs, as CUDA_VISIBLE_DEVICES names them."""
    import torch

    gpu_count = torch.cuda.device_count()
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible_devices.split(",")[:gpu_count]
    return [str(index) for index in range(gpu_count)]


def run_locally(jobs: Sequence[Job], concurrency: int | None = None) -> Iterator[Job]:
    """Runs `concurrency` jobs at a time, by default one per GPU, and yields each when it ends."""
    import torch

    gpus = list_visible_gpus()
    # Forking avoids seconds of imports per job, but CUDA and Apple's libraries are not fork-safe.
    context: Any = multiprocessing.get_context(
        "forkserver" if sys.platform == "linux" and not gpus else "spawn"
    )
    context.set_forkserver_preload(PRELOADED_MODULES)
    slot_count = min(concurrency or len(gpus) or 1, len(jobs))
    thread_count = max(1, torch.get_num_threads() // max(1, slot_count))

    def start_worker(slot: int) -> _Worker:
        return _Worker(context, gpus[slot % len(gpus)] if gpus else None, thread_count)

    free_slots = deque(range(slot_count))
    pending = deque(jobs)
    idle_workers: dict[int, _Worker] = {}  # by slot
    running: dict[Any, tuple[Any, Job, int]] = {}  # by process sentinel
    try:
        while pending or running:
            while pending and free_slots:
                job, slot = pending.popleft(), free_slots.popleft()
                worker = idle_workers.pop(slot, None) or start_worker(slot)
                running[worker.process.sentinel] = worker.process, job, slot
                worker.submit_job(job)
                if len(pending) > len(free_slots):
                    idle_workers[slot] = start_worker(slot)
            for sentinel in wait([*running]):
                process, job, slot = running.pop(sentinel)
                process.join()
                free_slots.append(slot)
                if job.state not in ("finished", "failed"):
                    job.record_failure(
                        f"Its process ended with code {process.exitcode}. See its {LOG_FILE}."
                    )
                yield job
    finally:
        processes = [process for process, *_ in running.values()]
        processes += [worker.process for worker in idle_workers.values()]
        for process in processes:
            process.terminate()  # SIGTERM makes a running job save a checkpoint
        for process in processes:
            process.join()
