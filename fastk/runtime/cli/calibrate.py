"""Copy a model, with a threshold that is set on your own captures."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from fastk.runtime.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser)
    options.add_path(parser, "--data", "your directory or manifest", "DATA", required=True)
    rates = parser.add_mutually_exclusive_group(required=True)
    for name, rate in options.ERROR_RATES.items():
        rates.add_argument(name, type=float, metavar="RATE", help=f"the {rate}, such as 0.05")
    options.add_path(parser, "--out", "a new or empty directory", required=True)
    options.add_face_selection(parser)
    add("--live-label", metavar="N", help="the number that means live, if labels are numbers")
    add("--json", action="store_true", help="print only JSON")


def run_command(arguments: Namespace) -> str | dict:
    from fastk.runtime.calibration.calibrate import calibrate_model
    from fastk.runtime.datasets.configs import make_dataset_config
    from fastk.runtime.prediction.selection import FaceSelection
    from fastk.runtime.thresholds import OperatingPoint

    result = calibrate_model(
        arguments.model,
        make_dataset_config(arguments.data, arguments.live_label) or {},
        OperatingPoint(apcer=arguments.apcer, bpcer=arguments.bpcer),
        arguments.out,
        options.get_overrides(arguments),
        FaceSelection().replace_options(arguments.roi, arguments.face_policy),
    )
    if arguments.json:
        return asdict(result)
    lines = [f"APCER of {name!r}: {count}" for name, count in result.apcer_by_species.items()]
    if result.bpcer:
        lines.append(f"BPCER: {result.bpcer}")
    return "\n".join([*lines, "", *result.notes, f"Calibrated model: {arguments.out}"])
