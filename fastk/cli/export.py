"""Write a run as ONNX, with the files that it needs to run offline and without torch."""

import json
from argparse import ArgumentParser, Namespace

import fastk
from fastk.cli import options
from fastk.runtime.cli.options import add_model, add_path, add_threshold, open_model


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, "a run directory")
    add_path(parser, "--out", "a new or empty directory", required=True)
    help = "8-bit, calibrated on the run's source data or on --data"
    parser.add_argument("--int8", action="store_true", help=help)
    add_threshold(parser)
    options.add_shared(parser, *options.DATA, "--json")


def run_command(arguments: Namespace) -> str:
    from fastk.export.agreement import Agreement
    from fastk.runtime.export import SETTINGS_FILE

    model = open_model(fastk.load, arguments)
    exported = model.export(arguments.out, arguments.int8, arguments.data, arguments.live_label)
    settings = json.loads((exported.path / SETTINGS_FILE).read_bytes())
    if arguments.json:
        keys = "threshold", "selection", "threshold_notes", "layers", "agreement"
        return json.dumps({key: settings[key] for key in keys})
    layers = settings["layers"]
    precision = f"{layers['int8']} of {layers['of']} layers in int8" if layers else "float"
    lines = [
        f"Exported to {arguments.out}: {precision}, threshold {settings['threshold']:.4g}.",
        *settings["threshold_notes"],
        f"Against the run, {Agreement(**settings['agreement'])}.",
    ]
    return "\n".join(lines)
