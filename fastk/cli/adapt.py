"""Adapt a run to a new camera, from a few live and spoof captures."""

from argparse import ArgumentParser, Namespace

import fastk
from fastk.cli import options
from fastk.errors import UserError
from fastk.runtime.cli.options import add_model, add_path, open_model


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, "a run directory")
    add_path(parser, "--work-dir", "the new run's directory", dest="out", required=True)
    options.add_shared(parser, *options.DATA, "--json")


def run_command(arguments: Namespace) -> str | dict:
    from fastk.evaluation.summary import summarize_metrics
    from fastk.reporting.files import PAGE_FILE_NAME

    if not arguments.data:
        raise UserError("Specify the new camera's captures with --data.")
    model = open_model(fastk.load, arguments)
    results = model.adapt(arguments.data, arguments.out, arguments.live_label).results
    locations = f"Run folder: {arguments.out}\nReport: {arguments.out / PAGE_FILE_NAME}"
    if results["kind"] == "live_only":
        notes = results["live_only"]
        if arguments.json:
            return {"threshold": results["threshold"], "notes": notes}
        return "\n".join([*notes, locations])
    adapted = results["adapted"]
    if arguments.json:
        return adapted | {key: results[key] for key in ("threshold", "validation_kind", "notes")}
    metrics_by_data = {
        adapted["name"]: adapted["new"],
        "source validation": adapted["source"] or {},
    }
    rows = [
        (f"{data_name} {phase}", metrics)
        for data_name, metrics_by_phase in metrics_by_data.items()
        for phase, metrics in metrics_by_phase.items()
    ]
    notes = [f"The new camera's metrics are from {results['validation_kind']}.", *results["notes"]]
    return f"{summarize_metrics(rows, notes)}\n{locations}"
