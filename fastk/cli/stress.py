"""Measure a model's error rates under blur, darkness, compression, distance and so on."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import fastk
from fastk.cli import options
from fastk.runtime.cli.options import add_model, add_path, add_threshold, open_model

RATE_HEADINGS = {"apcer": "APCER", "bpcer": "BPCER", "hter": "HTER", "retry": "Live as retry"}
LEGEND = (
    "In percent. APCER: attacks accepted. BPCER: live faces that get any label but live. "
    "HTER: their mean."
)


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_threshold(parser)
    add_path(parser, "--out", "the plot's path (default: work_dirs/figures/stress)", "NAME")
    options.add_shared(parser, *options.DATA, "--json")


def run_command(arguments: Namespace) -> str | dict:
    from tabulate import tabulate

    model = open_model(fastk.load, arguments)
    results, notes = model.stress(arguments.data, arguments.live_label)
    rows = [asdict(result) for result in results]
    from fastk.reporting.figures.drawing import resolve_output_stem
    from fastk.reporting.figures.stress import write_stress_figure

    output_stem = resolve_output_stem("stress", arguments.out)
    files = [str(path) for path in write_stress_figure(rows, output_stem)]
    if arguments.json:
        return {"conditions": rows, "notes": notes, "plot": files}
    cells = []
    for row in rows:
        level = f"{row['level']:g} {row['unit']}" if row["level"] else None
        percentages = [100 * row[key] for key in RATE_HEADINGS]
        cells.append([row["condition"], level, *percentages])
    table = tabulate(cells, ["Condition", "Level", *RATE_HEADINGS.values()], floatfmt=".1f")
    return "\n".join([table, "", LEGEND, *notes, *(f"Plot: {file}" for file in files[:1])])
