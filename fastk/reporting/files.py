"""Formats a report as text, Markdown, LaTeX or CSV, and writes it to disk."""

from collections.abc import Mapping
from pathlib import Path

from fastk.errors import UserError
from fastk.evaluation.saved_evaluation import EvaluationRecord
from fastk.evaluation.score_files import read_score_table
from fastk.reporting.external_scores import EvaluatedRun, parse_evaluation
from fastk.reporting.page.evaluation import render_evaluation_page
from fastk.reporting.page.page import FaceLoader, render_page
from fastk.reporting.records import FIELDS, list_records
from fastk.reporting.report import Report
from fastk.reporting.tables import markup
from fastk.reporting.tables.latex import render_latex
from fastk.runtime.common.files import write_atomically
from fastk.runtime.datasets.tables import format_table

PAGE_FILE_NAME, PAGE_WITH_FACES = "report.html", "report-with-faces.html"
SIGNATURE_LENGTH = 78  # bytes at the start of a file, which identify an earlier report


def format_text(report: Report) -> str:
    """Returns the tables and notes of `report` for a terminal."""
    note_lines = [line for note in report.notes for line in note.splitlines()]
    notes = "\n".join(map(markup.replace_control_characters, note_lines))
    return "\n\n".join([*map(markup.render_text, report.grids), notes])


def format_markdown(report: Report) -> str:
    tables = map(markup.render_markdown, report.grids)
    notes = "\n".join(f"- {markup.escape_markdown(note)}" for note in report.notes)
    return "\n\n".join(["<!-- fastk report -->", *tables, notes]) + "\n"


def format_latex(report: Report) -> str:
    comments = [r"% fastk report. Needs \usepackage{booktabs,graphicx}"]
    comments += [f"% {markup.replace_control_characters(note)}" for note in report.notes]
    return "\n\n".join(["\n".join(comments), *render_latex(report.grids)]) + "\n"


def format_csv(report: Report) -> str:
    return format_table(FIELDS, ([*record.values()] for record in list_records(report)))


FORMATTERS = {
    "text": format_text,
    "markdown": format_markdown,
    "latex": format_latex,
    "csv": format_csv,
}


def _write_files(texts: Mapping[Path, str]) -> None:
    """Writes all files, or none if one of them exists and is not an earlier report."""
    contents = {path: text.encode(errors="backslashreplace") for path, text in texts.items()}
    for path, content in contents.items():
        signature = content.partition(b"\n")[0][:SIGNATURE_LENGTH]
        if path.exists() and not path.read_bytes().startswith(signature):
            raise UserError(f"{path} is not fastk's. Write the report elsewhere: report --out DIR")
    for path, content in contents.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


def write_page(run_directory: Path) -> Path:
    """Writes the report.html of the finished run in `run_directory`, and returns its path."""
    path = run_directory / PAGE_FILE_NAME
    _write_files({path: render_page(Report([run_directory]))})
    return path


def write_evaluation(record: EvaluationRecord, directory: Path) -> None:
    """Fills the empty `directory` with the scores, the record and the page of one test."""
    record.write_files(directory)
    file = parse_evaluation(directory)
    page = render_evaluation_page(record, EvaluatedRun(file, read_score_table(file.path)))
    _write_files({directory / PAGE_FILE_NAME: page})


def write_report(
    report: Report, output_directory: Path, load_faces: FaceLoader | None = None
) -> Path:
    """Writes the HTML, Markdown, LaTeX and CSV files, and returns the path of the HTML file.

    Args:
        report: The report to write.
        output_directory: The directory of the four files.
        load_faces: Returns the faces of the worst errors. With None, the page shows no faces.
    """
    page_path = output_directory / (PAGE_WITH_FACES if load_faces else PAGE_FILE_NAME)
    _write_files(
        {
            page_path: render_page(report, load_faces),
            output_directory / "report.md": format_markdown(report),
            output_directory / "report.tex": format_latex(report),
            output_directory / "report.csv": format_csv(report),
        }
    )
    return page_path
