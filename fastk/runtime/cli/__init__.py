"""The commands that run an export, and the code that runs any command.

A command's module has `add_arguments(parser)` and `run_command(arguments)`, which returns what to
print: text, a dict or list to print as JSON, or an iterator of lines. Slow imports belong inside
`run_command`, so that `fastk --help` stays quick.
"""

import argparse
import json
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from importlib import import_module

from fastk.errors import UserError
from fastk.runtime import VERSION
from fastk.runtime.cli.options import import_plugins
from fastk.runtime.common.process import tune_process
from fastk.runtime.common.signals import handle_signals, raise_interrupted

RUNTIME_COMMANDS = {
    name: f"fastk.runtime.cli.{name}" for name in ("predict", "calibrate", "watch", "serve")
}
MISSING_SYSTEM_LIBRARY = re.compile(r"\blib\S+\.so[.\d]*: ")  # in the dynamic loader's message


def build_parser(commands: Mapping[str, str]) -> argparse.ArgumentParser:
    """`commands` maps each command's name to its module's."""
    parser = argparse.ArgumentParser("fastk", description="A toolkit for face anti-spoofing.")
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module_name in commands.items():
        module = import_module(module_name)
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run_command)
    return parser


def _report_failure(message: object, status: int = 2) -> int:
    print(f"fastk: {message}", file=sys.stderr)
    return status


def main(argv: Sequence[str] | None = None, commands: Mapping[str, str] = RUNTIME_COMMANDS) -> int:
    """Runs a command, by default the one in `sys.argv`, and returns its exit status."""
    arguments = build_parser(commands).parse_args(argv)
    tune_process()
    if "" not in sys.path:
        sys.path.append("")  # plugins in the working directory, as under `python -m`
    stdout, output = sys.stdout, ""
    stdout.flush()  # what a calling program has printed comes first
    try:
        # Whatever a library prints, stdout holds only the result.
        with redirect_stdout(sys.stderr), handle_signals(raise_interrupted, signal.SIGTERM):
            import_plugins(arguments)
            output = arguments.run_command(arguments)
            if isinstance(output, dict | list):
                output = json.dumps(output, indent=2)
            for text in filter(None, [output] if isinstance(output, str) else output):
                # UTF-8 in any locale, since a printed manifest is read back as UTF-8.
                stdout.buffer.write(f"{text.rstrip()}\n".encode(errors="backslashreplace"))
                stdout.flush()
    except SystemExit as stop:
        return int(stop.code or 0)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())
        return 0 if isinstance(output, str) else 141  # a stream's exit status is not known yet
    except MemoryError:
        return _report_failure("out of memory. Close other programs, or use smaller batches.")
    except (UserError, OSError) as error:
        return _report_failure(error)
    except ImportError as error:
        if not MISSING_SYSTEM_LIBRARY.search(str(error)):
            raise
        fix = "pip install --force-reinstall --no-deps opencv-python-headless"
        return _report_failure(f"{error}. If OpenCV needs that library, run: {fix}")
    except KeyboardInterrupt as stop:
        if "runs_until_stopped" in arguments:
            return 0
        advice = "To go on, run the same command again; `train` needs --resume"
        status = 128 + getattr(stop, "number", signal.SIGINT)
        return _report_failure(f"interrupted. Finished work is kept. {advice}.", status)
    return 0
