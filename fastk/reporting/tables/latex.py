"""Renders grids as LaTeX tables that fit a two-column paper. All user text is escaped."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from more_itertools import chunked

from fastk.evaluation.summary import MISSING_VALUE
from fastk.reporting.names import join_names
from fastk.reporting.tables.grid import Grid, GridCell, GridRow
from fastk.reporting.tables.markup import replace_control_characters

ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Without braces, LaTeX reads these as part of a preceding \\ or ligature.
    **{character: f"{{{character}}}" for character in "[]*`"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{"±": r"$\pm$", "→": r"$\to$", MISSING_VALUE: "--", "\N{MINUS SIGN}": "$-$"},
}
SUPPORTED_CHARACTER = re.compile("[ -~À-ÏÑ-Ýß-ïñ-ýÿ]")  # in every pdfLaTeX font encoding
MARK_COMMANDS = {"best": r"\textbf", "second": r"\underline"}
COLUMN_WIDTH, PAGE_WIDTH = 237, 496  # points, in CVPR's template
MAX_TABLE_WIDTH = PAGE_WIDTH / 0.88  # a table may be scaled down to 88%
CHARACTER_WIDTH, CELL_PADDING = 3.9, 6  # points, for text of 8 points
MAX_ROW_COUNT = 50


def _escape_character(character: str) -> str:
    if character in ESCAPES:
        return ESCAPES[character]
    return character if SUPPORTED_CHARACTER.match(character) else f"(U+{ord(character):04X})"


def _escape_text(text: str) -> str:
    return "".join(map(_escape_character, replace_control_characters(text)))


def _format_cell(cell: GridCell) -> str:
    """Sets the standard deviation as a subscript, which keeps a wide table legible."""
    text = _escape_text(cell.main_text.replace("-", "\N{MINUS SIGN}"))
    if cell.mark:
        text = f"{MARK_COMMANDS[cell.mark]}{{{text}}}"
    return rf"{text}$_{{\pm{cell.deviation}}}$" if cell.deviation else text


def _count_characters(row: GridRow) -> list[int]:
    counts = [*map(len, row.labels)]
    for cell in row.cells:
        subscript_length = 1 + len(cell.deviation) if cell.deviation else 0
        counts.append(len(cell.main_text) + subscript_length)
    return counts


def _estimate_width(grid: Grid) -> float:
    """Returns the width in points. A heading breaks after "@", and needs 2 more characters."""
    header = [*map(len, grid.label_headings)]
    header += [2 + max(map(len, column.heading.split("@"))) for column in grid.columns]
    columns = zip(header, *map(_count_characters, grid.all_rows), strict=True)
    return sum(CELL_PADDING + CHARACTER_WIDTH * max(counts) for counts in columns)


def _split_columns_to_fit(grid: Grid) -> list[Grid]:
    for column_count in range(len(grid.columns), 2, -1):
        parts = grid.split_columns(column_count)
        if max(map(_estimate_width, parts)) <= MAX_TABLE_WIDTH:
            return parts
    return grid.split_columns(4)


def _split_to_fit(grid: Grid) -> Iterator[Grid]:
    """Yields grids with as many headings as fit a page. A single heading is split by group."""
    if not grid.groups:
        yield from _split_columns_to_fit(grid)
        return
    remaining = grid.headings
    while remaining:
        count = len(remaining)
        part = grid.select_headings(*remaining)
        while count > 1 and _estimate_width(part) > MAX_TABLE_WIDTH:
            count -= 1
            part = grid.select_headings(*remaining[:count])
        yield from [part] if count > 1 else _split_columns_to_fit(part)
        remaining = remaining[count:]


def _join_cells(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_row(row: GridRow) -> str:
    return _join_cells([*map(_escape_text, row.labels), *map(_format_cell, row.cells)])


def _format_heading(heading: str) -> str:
    text = _escape_text(heading)
    if "@" not in text:
        return text
    return r"\shortstack[r]{" + text.replace("@", r"@\\") + "}"


def _format_header(grid: Grid) -> list[str]:
    lines, label_count = [], len(grid.label_headings)
    if groups := grid.groups:
        spans = [
            rf"\multicolumn{{{count}}}{{c}}{{{_escape_text(name)}}}"
            for name, count in groups.items()
        ]
        edges = accumulate(groups.values(), initial=label_count)
        rules = [rf"\cmidrule(lr){{{start + 1}-{end}}}" for start, end in pairwise(edges)]
        lines = [_join_cells([""] * label_count + spans), " ".join(rules)]
    headings = [_format_heading(column.heading) for column in grid.columns]
    return [*lines, _join_cells([*map(_escape_text, grid.label_headings), *headings])]


def _render_float(grid: Grid, label: str) -> str:
    body = [*map(_format_row, grid.rows)]
    if grid.published_rows:
        body += [r"\midrule", *map(_format_row, grid.published_rows)]
    if grid.caption:
        sentences = [join_names(grid.headings), grid.caption]
    else:
        sentences = [f"{grid.title}.", *grid.notes]
    caption = _escape_text(" ".join(sentences + grid.mark_notes))
    environment = "table" if _estimate_width(grid) <= COLUMN_WIDTH else "table*"
    alignment = "l" * len(grid.label_headings) + "r" * len(grid.columns)
    return "\n".join(
        [
            rf"\begin{{{environment}}}[tp]",
            r"\centering",
            rf"\caption{{\sloppy {caption}}}\label{{{label}}}",
            r"\smallskip\footnotesize\setlength{\tabcolsep}{3pt}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *_format_header(grid),
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\end{{{environment}}}",
        ]
    )


def render_latex(grids: Iterable[Grid]) -> list[str]:
    """Returns floats that need booktabs and graphicx, labelled tab:fastk-1, -2 and so on."""
    parts = []
    for grid in grids:
        for part in _split_to_fit(grid.drop_empty_headings()):
            *first_chunks, last_chunk = chunked(part.rows, MAX_ROW_COUNT)
            parts += [replace(part, rows=rows, published_rows=[]) for rows in first_chunks]
            parts.append(replace(part, rows=last_chunk))
    return [_render_float(part, f"tab:fastk-{number}") for number, part in enumerate(parts, 1)]
