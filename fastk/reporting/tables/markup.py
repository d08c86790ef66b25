"""Renders a grid for the terminal and as Markdown, with all user text escaped."""

import re

from fastk.evaluation.summary import format_text_table
from fastk.reporting.tables.grid import Grid, GridRow

MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
MARK_TEMPLATES = {"best": "**{}**", "second": "<ins>{}</ins>", None: "{}"}


def replace_control_characters(text: str) -> str:
    """Replaces each unprintable character, such as a line break, with a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def render_text(grid: Grid) -> str:
    """Renders one block for each metric, since all of them together are too wide for a window."""
    paragraphs = [replace_control_characters(grid.title)]
    for name, block in grid.split_by_heading().items():
        headings = [*grid.label_headings, *(column.heading for column in block.columns)]
        headings[0] = name or headings[0]
        lines = [headings, *(row.texts for row in block.all_rows)]
        header, *body = ([*map(replace_control_characters, line)] for line in lines)
        paragraphs.append(format_text_table(body, header, len(grid.label_headings)))
    paragraphs.append("\n".join(map(replace_control_characters, grid.notes)))
    return "\n\n".join(filter(None, paragraphs))


def escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIAL.sub(r"\\\g<0>", replace_control_characters(text))


def _format_markdown_row(row: GridRow) -> list[str]:
    cells = [MARK_TEMPLATES[cell.mark].format(escape_markdown(cell.text)) for cell in row.cells]
    return [*map(escape_markdown, row.labels), *cells]


def render_markdown(grid: Grid) -> str:
    """Renders the title, a pipe table and the notes."""
    headings = [*grid.label_headings, *(" ".join(column).strip() for column in grid.columns)]
    rows = map(_format_markdown_row, grid.all_rows)
    table = format_text_table(
        rows, [*map(escape_markdown, headings)], len(grid.label_headings), "pipe"
    )
    notes = map(escape_markdown, grid.notes + grid.mark_notes)
    return "\n\n".join([f"**{escape_markdown(grid.title)}**", table, *notes])
