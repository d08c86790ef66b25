"""Runs a Python script or module in a process that is forked with torch already imported."""

import multiprocessing
import os
import runpy
import sys

import torch

from fastk.sweeps.local import PRELOADED_MODULES


def _run_python(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    sys.dont_write_bytecode = True
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def start_python(*arguments, **variables):
    """`arguments` are a script, or -m and a module, and then its own arguments."""
    is_fork_safe = sys.platform == "linux" and not torch.cuda.is_available()
    context = multiprocessing.get_context("forkserver" if is_fork_safe else "spawn")
    context.set_forkserver_preload(PRELOADED_MODULES)  # sweeps use the same server
    process_arguments = [*map(str, arguments)], os.environ | variables
    process = context.Process(target=_run_python, args=process_arguments, daemon=True)
    process.start()
    return process


def wait_for_success(*processes, timeout_seconds=300):
    for process in processes:
        process.join(timeout_seconds)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * len(processes)
