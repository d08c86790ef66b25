"""Build a results table from run directories, and an HTML report."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fastk.cli import options
from fastk.runtime.cli.options import add_path


def add_arguments(parser: ArgumentParser) -> None:
    sources_help = "a run, a directory of runs, a test's --out, or NAME=SCORES.csv[,DEV.csv]"
    add_path(parser, "runs", sources_help, "RUN", nargs="+")
    add_path(parser, "--out", "default: RUN if there is only one, else a directory in work_dirs")
    parser.add_argument(
        "--selection", metavar="NAME", help="show only source_selected, oracle or last_ten"
    )
    parser.add_argument(
        "--format",
        choices=["text", "markdown", "latex", "csv"],
        default="text",
        help="of the printed table",
    )
    parser.add_argument(
        "--metrics", nargs="+", default=(), metavar="NAME", help="default: hter auc tpr_at_fpr1"
    )
    parser.add_argument(
        "--compare", nargs=2, default=(), metavar="ROW", help="compare two rows, by their names"
    )
    parser.add_argument("--title", default="")
    parser.add_argument("--faces", action="store_true", help="show the faces of the worst errors")
    parser.add_argument(
        "--data-root", metavar="DIR", help="for --faces, if the public datasets have moved"
    )
    options.add_shared(parser, "--live-label", "--import", "--json")


def _get_output_directory(arguments: Namespace) -> Path:
    from fastk.evaluation.saved_evaluation import is_saved_evaluation
    from fastk.runs.directory import RunDirectory

    if arguments.out:
        return arguments.out.expanduser()
    first_path = arguments.runs[0].expanduser()
    if len(arguments.runs) == 1 and first_path.is_dir() and not is_saved_evaluation(first_path):
        return first_path
    return RunDirectory.create_numbered("report").path


def run_command(arguments: Namespace) -> str | dict:
    from fastk.reporting.files import FORMATTERS, write_report
    from fastk.reporting.outline import expand_sweeps
    from fastk.reporting.records import to_json
    from fastk.reporting.report import Report

    paths, outline = expand_sweeps(arguments.runs)
    report = Report(
        paths,
        title=arguments.title or outline.title,
        metrics=arguments.metrics or outline.metrics,
        compared_labels=arguments.compare,
        selection=arguments.selection,
        live_label=arguments.live_label,
    )
    load_faces = None
    if arguments.faces:
        from fastk.reporting.page.faces import FaceReader

        load_faces = FaceReader(arguments.data_root).load_faces
    location = f"Report: {write_report(report, _get_output_directory(arguments), load_faces)}"
    if arguments.format == "text" and not arguments.json:
        return f"{FORMATTERS['text'](report)}\n{location}"
    print(location, file=sys.stderr)
    return to_json(report) if arguments.json else FORMATTERS[arguments.format](report)
