"""Options that several commands share."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from fastk.runtime.cli.options import MODEL_OPTIONS, get_overrides, parse_path

if TYPE_CHECKING:
    from mmengine.config import Config


SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "config": dict(metavar="CONFIG", help="a file, or a shipped name such as ccpe/demo"),
    "--data-root": dict(
        type=parse_path, metavar="DIR", help="contains the public datasets (default: data)"
    ),
    "--data": dict(type=parse_path, help="your directory or manifest"),
    "--live-label": dict(metavar="N", help="the number that means live, if labels are numbers"),
    "--protocol": dict(metavar="NAME", help="replaces the config's protocol"),
    **MODEL_OPTIONS,
    "--json": dict(action="store_true", help="print only JSON, with rates as fractions"),
}
DATA = ("--data-root", "--data", "--live-label")
CONFIG = (*DATA, "--protocol", "--cfg-options", "--import")


def add_shared(parser: ArgumentParser, *names: str) -> None:
    """Adds the options with these `names`, which are keys of SHARED_OPTIONS, to `parser`."""
    for name in names:
        parser.add_argument(name, **SHARED_OPTIONS[name])


def get_dataset_config(arguments: Namespace) -> dict[str, Any] | None:
    """Returns the dataset config for --data, or None without that option."""
    from fastk.runtime.datasets.configs import make_dataset_config

    return make_dataset_config(arguments.data, arguments.live_label)


def load_config_argument(arguments: Namespace) -> Config:
    """Loads CONFIG, and applies --cfg-options, --protocol and --data."""
    from fastk.config.loading import load_config

    overrides = get_overrides(arguments)
    dataset = get_dataset_config(arguments)
    return load_config(arguments.config, overrides, arguments.protocol, dataset)
