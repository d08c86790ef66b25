"""Draw a figure from run directories, or a config's augmentation, as PNG and PDF."""

from argparse import ArgumentParser, Namespace

from fastk.cli import options
from fastk.errors import UserError
from fastk.reporting.figures import KINDS
from fastk.runtime.cli.options import add_path, get_overrides


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("kind", choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="as for report; for augment, a CONFIG"
    )
    add_path(parser, "--out", "default: work_dirs/figures/KIND", "NAME")
    parser.add_argument("--samples", type=int, metavar="N", help="the number of faces")
    parser.add_argument(
        "--size", nargs="+", default=["column"], help="column (default), page, or inches: W [H]"
    )
    parser.add_argument(
        "--steps", type=int, metavar="N", help="points per axis of a landscape (default: 15)"
    )
    parser.add_argument(
        "--protocol", metavar="NAME", help="for augment: replaces the config's protocol"
    )
    options.add_shared(parser, *options.DATA, "--cfg-options", "--import")


def run_command(arguments: Namespace) -> str:
    from fastk.reporting.figures.drawing import write_figure

    source = arguments.runs
    if arguments.kind == "augment":
        if len(source) > 1:
            raise UserError(f"augment takes one config, not {len(source)}.")
        arguments.config = source[0]
        source = options.load_config_argument(arguments)
    elif arguments.data or arguments.protocol:
        raise UserError("--data and --protocol are for augment. A run records its data.")
    paths = write_figure(
        arguments.kind,
        source,
        arguments.out,
        sample_count=arguments.samples,
        step_count=arguments.steps,
        overrides=get_overrides(arguments),
        size=arguments.size,
        live_label=arguments.live_label,
    )
    return "\n".join(map(str, paths))
