"""Evaluate a run or an export at its stored threshold."""

import re
from argparse import ArgumentParser, Namespace

import fastk
from fastk.cli import options
from fastk.runtime.cli.options import (
    add_face_selection,
    add_model,
    add_path,
    add_threshold,
    open_model,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_threshold(parser)
    add_face_selection(parser)
    parser.add_argument("--protocol", metavar="NAME", help="test on that protocol's target")
    add_path(parser, "--out", "a new directory, for each file's score and report.html")
    options.add_shared(parser, *options.DATA, "--json")


def run_command(arguments: Namespace) -> str | dict:
    from fastk.evaluation.summary import summarize_metrics
    from fastk.runtime.overrides import parse_overrides

    # `protocol.crop` configures the model. The other `protocol` keys configure --protocol.
    model_options: list[str] = []
    protocol_options: list[str] = []
    for option in arguments.cfg_options or ():
        if arguments.protocol and re.match(r"protocol\.(?!crop)", option):
            protocol_options.append(option)
        else:
            model_options.append(option)
    arguments.cfg_options = model_options
    result = open_model(fastk.load, arguments).evaluate(
        arguments.data,
        arguments.live_label,
        protocol=arguments.protocol,
        overrides=parse_overrides(protocol_options),
        out=arguments.out,
        roi=arguments.roi,
        face_policy=arguments.face_policy,
    )
    if arguments.json:
        return result.metrics | {"data": result.name, "notes": result.notes}
    summary = summarize_metrics([(result.name, result.metrics)], result.notes)
    if not arguments.out:
        return summary

    from fastk.reporting.files import PAGE_FILE_NAME

    return f"{summary}\nReport: {arguments.out / PAGE_FILE_NAME}"
