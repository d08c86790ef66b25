"""Find the leaks and shortcuts in a dataset that would make its metrics misleading."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from fastk.cli import options
from fastk.errors import UserError
from fastk.runtime.cli.options import get_overrides


def add_arguments(parser: ArgumentParser) -> None:
    help = "a directory or manifest; or a config, to audit the splits of its protocol"
    parser.add_argument("config", metavar="DATA_OR_CONFIG", help=help)
    options.add_shared(parser, *options.CONFIG, "--json")


def _is_data_path(path: Path) -> bool:
    if path.suffix.lower() in (".py", ".json", ".yaml", ".yml"):
        return False
    resembles_config_name = len(path.parts) > 1 and not (path.suffix or path.is_absolute())
    return path.exists() or not resembles_config_name


def run_command(arguments: Namespace) -> str | dict:
    from fastk.audit.report import audit_config, audit_data
    from fastk.audit.text import format_audit

    path = Path(arguments.config).expanduser()
    if not _is_data_path(path):
        report = audit_config(options.load_config_argument(arguments).to_dict())
    elif arguments.data or arguments.data_root or arguments.protocol:
        raise UserError(f"--data, --data-root and --protocol need a config, but {path} is data.")
    else:
        report = audit_data(path, arguments.live_label, get_overrides(arguments))
    return asdict(report) if arguments.json else format_audit(report)
