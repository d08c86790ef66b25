"""Push a run to the Hugging Face Hub, as one file. A new repository is private."""

from argparse import ArgumentParser, Namespace

from fastk.cli.save import add_run
from fastk.runtime.cli.options import get_overrides


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("repository", metavar="OWNER/NAME")
    parser.add_argument("--public", action="store_true", help="create or use a public repository")


def run_command(arguments: Namespace) -> str:
    from fastk.runs.hub import push_run
    from fastk.runs.loading import open_run

    run = open_run(arguments.model, get_overrides(arguments))
    reference, notes = push_run(
        run, arguments.repository, arguments.public, arguments.self_contained
    )
    return "\n".join([*notes, f"Pushed. As MODEL, it is {reference}"])
