"""Prepare uncached data, train, evaluate, and write a run directory."""

from argparse import ArgumentParser, Namespace

from fastk.cli import options
from fastk.runtime.cli.options import add_path, get_overrides


def add_arguments(parser: ArgumentParser) -> None:
    options.add_shared(parser, "config", *options.CONFIG)
    add_path(parser, "--work-dir", "the run directory (default: a new one in work_dirs)")
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument(
        "--resume", action="store_true", default=None, help="continue an unfinished run"
    )


def run_command(arguments: Namespace) -> str:
    from fastk.apis import train
    from fastk.evaluation.summary import summarize_run

    run = train(
        arguments.config,
        arguments.data,
        arguments.protocol,
        overrides=get_overrides(arguments),
        live_label=arguments.live_label,
    )

    from fastk.engine.distributed import ranks
    from fastk.reporting.files import PAGE_FILE_NAME

    if ranks.get_rank() != 0:
        return ""
    locations = f"Run folder: {run.path}\nReport: {run.path / PAGE_FILE_NAME}"
    return f"{summarize_run(run.results)}\n{locations}"
