"""The command line, with one module per command. `fastk.runtime.cli` defines their interface."""

from collections.abc import Sequence

from fastk.runtime import cli as runtime_cli

COMMAND_NAMES = (
    *("train", "test", "scan", "prepare", "caption", "audit", "score", "analyze", "benchmark"),
    *("report", "visualize", "predict", "stress", "calibrate", "adapt", "export"),
    *("save", "push", "watch", "serve", "cache", "list"),
)
COMMANDS = {name: f"fastk.cli.{name}" for name in COMMAND_NAMES}
COMMANDS |= {"list": "fastk.cli.list_components", **runtime_cli.RUNTIME_COMMANDS}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, by default the one in `sys.argv`, and returns its exit status."""
    return runtime_cli.main(argv, COMMANDS)
