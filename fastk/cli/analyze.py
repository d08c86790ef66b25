"""Count parameters and FLOPs, with no data and no download."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import partial

from fastk.cli import options
from fastk.runtime.cli.options import get_overrides

DEFAULT_CONFIG_SUFFIXES = ("/ocim_leave_o", "/wcps_leave_w")  # they match one config per method


def add_arguments(parser: ArgumentParser) -> None:
    add_flag = partial(parser.add_argument, action="store_true")
    parser.add_argument(
        "configs", nargs="*", metavar="CONFIG", help="default: every shipped method"
    )
    add_flag("--flops", help="report parameters and FLOPs (the default)")
    add_flag("--modules", help="break them down by module, as for a single config")
    add_flag("--latency", help="also time a training step and inference on this machine")
    add_flag("--markdown", help="print the tables as Markdown")
    options.add_shared(parser, "--cfg-options", "--json")


def run_command(arguments: Namespace) -> str | list:
    from fastk.config.loading import list_shipped_configs, load_config

    names = arguments.configs or [
        name for name in list_shipped_configs() if name.endswith(DEFAULT_CONFIG_SUFFIXES)
    ]
    configs = [load_config(name, get_overrides(arguments)) for name in names]

    from fastk.profiling.complexity import measure_complexity
    from fastk.profiling.complexity_tables import format_complexity_tables
    from fastk.runtime.common.progress import create_progress_bar

    rows = []
    with create_progress_bar("Measuring", len(configs), "config", delay=5) as bar:
        for config in configs:
            rows.append(measure_complexity(config, arguments.latency))
            bar.update()
    if arguments.json:
        return [asdict(row) for row in rows]
    show_modules = arguments.modules or len(rows) == 1
    return format_complexity_tables(rows, show_modules, arguments.markdown)
