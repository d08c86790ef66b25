"""Reads and writes the CSV files of manifests, scores and captions, as spreadsheets save them."""

import csv
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from fastk.errors import UserError
from fastk.runtime.datasets.normalization import PathResolver
from fastk.runtime.datasets.samples import Sample

MANIFEST_COLUMNS = ("path", "label", "attack", "domain", "subject", "video", "split")
MAX_HEADER_LINE = 50
# A spreadsheet evaluates such a cell as a formula, unless it starts with an apostrophe.
FORMULA_PREFIX = re.compile(r"'*[=+\-@]")


@dataclass(frozen=True)
class CsvTable:
    """Columns of text by lower-case name, and the line of the file on which each row ends."""

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]

    def describe_row(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def create_error(self, row: int, message: str) -> UserError:
        """Returns an error that names the file and the line of this row."""
        return UserError(f"{self.describe_row(row)}: {message}.")

    def get_column(self, name: str) -> list[str]:
        """Returns the cells of the column `name`, or empty strings if there is no such column."""
        return self.columns.get(name) or [""] * len(self.lines)

    def parse_column[T](self, name: str, parser: Callable[[str], T]) -> list[T]:
        """Applies `parser` to the column `name`. Its ValueError is reported with the line."""
        cells = self.get_column(name)
        values = {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = parser(cell)
            except ValueError as error:
                raise self.create_error(cells.index(cell), f"{name} {cell!r} {error}") from None
        return [values[cell] for cell in cells]

    def resolve_paths(self) -> list[Path]:
        """Returns the `path` column as absolute paths. Its cells are relative to the file."""
        return self.parse_column("path", PathResolver(self.path.absolute().parent))

    def drop_rows(self, rows: Iterable[int]) -> CsvTable:
        """Returns the table without the rows at these indices."""
        if not (dropped := set(rows)):
            return self
        kept = [row for row in range(len(self.lines)) if row not in dropped]
        columns = {name: [cells[row] for row in kept] for name, cells in self.columns.items()}
        return CsvTable(self.path, columns, [self.lines[row] for row in kept])


def _normalize_column_name(cell: str) -> str:
    return "_".join(cell.casefold().split())


def _find_header(head: Sequence[str], layouts: Sequence[Sequence[str]]) -> tuple[int, str] | None:
    """Returns the number of title lines above the header, and the delimiter."""
    for title_line_count, line in enumerate(head):
        for delimiter in ",;\t|":
            names = {
                _normalize_column_name(cell.strip().strip('"')) for cell in line.split(delimiter)
            }
            if any(names.issuperset(layout) for layout in layouts):
                return title_line_count, delimiter
    return None


def _clean_cells(cells: Iterable[str]) -> list[str]:
    cleaned = list(map(str.strip, cells))
    if "'" in "".join(cleaned):
        return [cell.removeprefix("'") if FORMULA_PREFIX.match(cell) else cell for cell in cleaned]
    return cleaned


def read_table(path: Path, *layouts: Sequence[str]) -> CsvTable:
    """Reads a CSV file whose header has all the column names of at least one of `layouts`.

    The delimiter may be a comma, semicolon, tab or bar, and title lines may precede the header.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            return _read_lines(path, file, layouts)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _read_lines(path: Path, file: Iterator[str], layouts: Sequence[Sequence[str]]) -> CsvTable:
    head = list(islice(file, MAX_HEADER_LINE))
    if (header := _find_header(head, layouts)) is None:
        expected = " or ".join(",".join(layout) for layout in layouts)
        raise UserError(f"{path} needs a UTF-8 header row with the columns {expected}.")
    title_line_count, delimiter = header
    body = chain(head[title_line_count:], file)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    cells: list[str] = []
    lines = []
    try:
        names = [_normalize_column_name(cell) for cell in _clean_cells(next(reader))]
        width = len(names)
        required_names = set(chain(*layouts))
        last_required_index = max(i for i, name in enumerate(names) if name in required_names)
        for row in reader:
            if not "".join(row).strip():
                continue
            if len(row) != width:
                if len(row) <= last_required_index or "".join(row[width:]).strip():
                    raise csv.Error(
                        f"{len(row)} cells under a header of {width}. "
                        f"Fill every column, and quote a cell that holds '{delimiter}'"
                    )
                row = (row + [""] * width)[:width]
            cells += map(sys.intern, row)  # most cells repeat
            lines.append(title_line_count + reader.line_num)
    except csv.Error as error:
        raise UserError(f"{path}, line {title_line_count + reader.line_num}: {error}.") from None
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path} has two columns named '{repeated[0]}'. Remove one.")
    if not lines:
        raise UserError(f"{path} has no rows under its header.")
    columns = {name: _clean_cells(cells[i::width]) for i, name in enumerate(names)}
    if "attack" not in columns and "attack_type" in columns:  # used by Bob and many datasets
        columns["attack"] = columns.pop("attack_type")
    return CsvTable(path, columns, lines)


def _escape_formula(cell: str | float) -> str | float:
    return f"'{cell}" if isinstance(cell, str) and FORMULA_PREFIX.match(cell) else cell


def format_table(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    """Returns CSV text, escaped so that no cell runs as a formula. `read_table` undoes this."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows(map(_escape_formula, row) for row in chain([header], rows))
    return output.getvalue()


def _get_manifest_cells(sample: Sample) -> tuple[str, ...]:
    """Returns a cell for each of MANIFEST_COLUMNS."""
    label = "live" if sample.live else "spoof"
    origin = sample.domain, sample.subject, sample.video
    return str(sample.path), label, sample.attack, *origin, sample.split


def format_manifest(
    samples: Sequence[Sample], heading: Callable[[str], str] = str, **added: Sequence[str | float]
) -> str:
    """Returns the samples as the CSV text of a manifest.

    Args:
        samples: One for each row. Their `extra` columns follow the standard ones.
        heading: Renames an extra column.
        **added: Further columns by name, each with a cell for every sample.
    """
    columns = dict.fromkeys(column for sample in samples for column, _ in sample.extra)
    extra_columns = [column for column in columns if heading(column) not in added]

    def generate_rows() -> Iterator[Sequence[str | float]]:
        for sample, *added_cells in zip(samples, *added.values(), strict=True):
            extra = dict(sample.extra)
            extra_cells = [extra.get(column, "") for column in extra_columns]
            yield *_get_manifest_cells(sample), *extra_cells, *added_cells

    header = (*MANIFEST_COLUMNS, *map(heading, extra_columns), *added)
    return format_table(header, generate_rows())
