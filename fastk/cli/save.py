"""Write a run as one file, which refers to the public weights that it did not change."""

from argparse import ArgumentParser, Namespace

from fastk.runtime.cli.options import add_model, add_path, get_overrides


def add_run(parser: ArgumentParser) -> None:
    """Adds MODEL and --self-contained."""
    add_model(parser, "a run")
    parser.add_argument("--self-contained", action="store_true", help="copy public weights too")


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    add_path(parser, "--out", "a new file, such as detector.fastk", "FILE", required=True)


def run_command(arguments: Namespace) -> str:
    from fastk.runs.loading import open_run
    from fastk.runs.run_file import write_run_file

    run = open_run(arguments.model, get_overrides(arguments))
    notes = write_run_file(run, arguments.out, arguments.self_contained)
    megabytes = arguments.out.expanduser().stat().st_size / 1e6
    return "\n".join([*notes, f"Saved {arguments.out}: {megabytes:.2f} MB."])
