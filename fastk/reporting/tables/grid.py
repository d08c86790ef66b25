"""A formatted table, laid out once for the terminal, Markdown, LaTeX and HTML."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from more_itertools import chunked

from fastk.evaluation.summary import MISSING_VALUE, format_metric

MEAN_HEADING = "Mean"
Mark = Literal["best", "second"]


@dataclass(frozen=True)
class GridCell:
    """The parts of one formatted value, which each output format composes itself."""

    value: str = MISSING_VALUE
    deviation: str = ""
    mark: Mark | None = None
    is_chosen: bool = False  # by validation, among hyper-parameter settings

    @classmethod
    def from_metric(
        cls, metric: str, mean: float | None, deviation: float | None = None
    ) -> GridCell:
        return cls(
            format_metric(metric, mean),
            "" if deviation is None else format_metric(metric, deviation),
        )

    @property
    def is_empty(self) -> bool:
        return self.value == MISSING_VALUE

    @property
    def main_text(self) -> str:
        """The text without the deviation."""
        return f"* {self.value}" if self.is_chosen else self.value

    @property
    def text(self) -> str:
        return f"{self.main_text} ± {self.deviation}" if self.deviation else self.main_text


@dataclass(frozen=True)
class GridRow:
    labels: list[str]  # a name and, unless the grid has one label heading, a selection
    cells: list[GridCell]
    citation: str = ""  # such as "[1]", for a row quoted from a paper

    @property
    def texts(self) -> list[str]:
        return [*self.labels, *(cell.text for cell in self.cells)]

    @property
    def is_empty(self) -> bool:
        return all(cell.is_empty for cell in self.cells)


class Column(NamedTuple):
    group: str  # such as a target; may be empty
    heading: str


@dataclass
class Grid:
    """Each row has a label for each of `label_headings`, and a cell for each of `columns`."""

    title: str
    label_headings: list[str]
    columns: list[Column]
    rows: list[GridRow]
    notes: list[str] = field(default_factory=list)
    published_rows: list[GridRow] = field(default_factory=list)
    caption: str = ""  # for LaTeX, after the names of the metrics; else the title and the notes

    @property
    def all_rows(self) -> list[GridRow]:
        return self.rows + self.published_rows

    @property
    def groups(self) -> dict[str, int]:
        """The number of columns in each named group."""
        return Counter(column.group for column in self.columns if column.group)

    @property
    def headings(self) -> list[str]:
        return [*dict.fromkeys(column.heading for column in self.columns)]

    @property
    def mark_notes(self) -> list[str]:
        """Explains the marks that this grid's cells have."""
        marks = {cell.mark for row in self.rows for cell in row.cells}
        if "second" in marks:
            return ["The best value is in bold, and the second best is underlined."]
        return ["The best value is in bold."] if "best" in marks else []

    def select_columns(self, indices: Sequence[int]) -> Grid:
        """Keeps the columns at `indices`, and the quoted rows that have a value in them."""

        def select_cells(row: GridRow) -> GridRow:
            return replace(row, cells=[row.cells[index] for index in indices])

        return replace(
            self,
            columns=[self.columns[index] for index in indices],
            rows=[*map(select_cells, self.rows)],
            published_rows=[
                row for row in map(select_cells, self.published_rows) if not row.is_empty
            ],
        )

    def select_headings(self, *headings: str) -> Grid:
        """Keeps the columns with these headings, in every group."""
        return self.select_columns(
            [index for index, column in enumerate(self.columns) if column.heading in headings]
        )

    def drop_empty_headings(self) -> Grid:
        """Removes each heading under which no row has a value, unless that removes all."""
        headings = {
            column.heading
            for row in self.rows
            for column, cell in zip(self.columns, row.cells, strict=True)
            if not cell.is_empty
        }
        return self.select_headings(*(headings or self.headings))

    def split_columns(self, max_column_count: int) -> list[Grid]:
        return [*map(self.select_columns, chunked(range(len(self.columns)), max_column_count))]

    def split_by_heading(self) -> dict[str, Grid]:
        """Returns named grids without groups: one for each heading, or one for the only group."""
        if len(self.groups) < 2:
            name = "".join(f"Target: {group}" for group in self.groups)
            columns = [Column("", column.heading) for column in self.columns]
            return {name: replace(self, columns=columns)}
        grids = {}
        for heading in self.headings:
            grid = self.select_headings(heading)
            columns = [Column("", column.group) for column in grid.columns]
            grids[heading] = replace(grid, columns=columns)
        return grids

    def filter_selection(self, selection: str) -> Grid:
        """Keeps the rows of `selection`, and moves its name from their labels to the title."""
        rows = [row for row in self.rows if row.labels[1] == selection]
        return replace(
            self,
            title=f"{self.title} ({selection})",
            label_headings=self.label_headings[:1],
            rows=[replace(row, labels=row.labels[:1]) for row in rows],
            published_rows=[
                replace(row, labels=[f"{row.labels[0]} {row.citation}"])
                for row in self.published_rows
            ],
        )
