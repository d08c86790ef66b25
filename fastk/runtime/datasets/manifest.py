"""Reads images and videos that a CSV file lists."""

import gc
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat
from pathlib import Path

from fastk.errors import UserError
from fastk.runtime.datasets.labels import SPLITS, normalize_word, parse_split, read_labels
from fastk.runtime.datasets.normalization import NameCanonicalizer, PathResolver
from fastk.runtime.datasets.reader import Reader
from fastk.runtime.datasets.samples import PlaneSource, Sample
from fastk.runtime.datasets.tables import MANIFEST_COLUMNS, CsvTable, read_table
from fastk.runtime.media.discovery import is_clutter
from fastk.runtime.modalities import PLANES

# If such a column were ignored, a person or the test data could leak into training.
SYNONYMS = {
    "subject": "subj(ect)?|person|participant|client|identity|user",
    "video": "vid(eo)?|clip|recording",
    "split": "split|partition|(?<![a-z])(sub)?set(?![a-z])",
    "domain": "domain",
    "attack": "(attack|spoof|pai)_?(type|kind|species)|species",
}
IDENTIFIER_SUFFIX = "s?(_?(id|idx|index|uuid|name|no|num|number|code|key|path|file|filename))?"
GROUPING_COLUMNS = ("subject", "video", "split")
SIMILAR_NAME_PATTERNS = SYNONYMS | {"domain": "domain|camera|dataset", "attack": "attack|species"}
OTHER_SENSORS = re.compile("(^|_)(depth|ir|nir|infrared|thermal)(_(path|file|image|map))?$")


def _normalize_name(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")


def _count_splits(cells: Sequence[str]) -> int:
    """Returns the number of distinct splits in `cells`; 0 if any cell is not a split name."""
    distinct = set(cells) - {""}
    if all(normalize_word(cell) in SPLITS for cell in distinct):
        return len({SPLITS[normalize_word(cell)] for cell in distinct})
    return 0


def _resolve_synonyms(table: CsvTable) -> dict[str, str]:
    """Maps columns such as `person_id` to the missing standard column. Raises if ambiguous."""
    extra_columns = [
        name for name, cells in table.columns.items() if name not in MANIFEST_COLUMNS and any(cells)
    ]
    renamed = {}
    for field, words in SYNONYMS.items():
        if any(table.get_column(field)):
            continue
        pattern = f"({words}){IDENTIFIER_SUFFIX}"
        matches = [name for name in extra_columns if re.fullmatch(pattern, _normalize_name(name))]
        if field == "split":  # recognised by its values, whatever its name
            counts = {name: _count_splits(table.columns[name]) for name in extra_columns}
            by_values = [name for name in extra_columns if counts[name] > 1]
            matches = by_values or [name for name in matches if counts[name]]
            pattern += "|is_?(train|test|val)[a-z]*"
        # A name such as source_video could be the column, or a different attribute.
        candidates = matches or [
            name
            for name in extra_columns
            if re.fullmatch(f"(.+_)?({pattern})", _normalize_name(name))
        ]
        if len(matches) == 1:
            renamed[matches[0]] = field
        elif candidates and field in GROUPING_COLUMNS:
            raise UserError(
                f"In {table.path}, {' or '.join(map(repr, candidates))} could give the {field}, "
                f"which keeps test data out of training. Name the column that does '{field}'. "
                "If none does, add '_note' to the end of each name."
            )
    return renamed


def _describe_unused_columns(table: CsvTable) -> list[str]:
    notes = [
        f"The column '{name}' of {table.path} divides no data. If it gives the {field}, name it so."
        for field, pattern in SIMILAR_NAME_PATTERNS.items()
        for name in table.columns
        if field not in table.columns and re.search(pattern, name)
    ]
    return notes + [
        f"The column '{name}' of {table.path} is not given to the model. If it names depth or "
        "infrared files, name it 'depth' or 'ir'."
        for name in table.columns
        if name not in PLANES and OTHER_SENSORS.search(_normalize_name(name))
    ]


def _collect_planes(table: CsvTable) -> Iterable[tuple[PlaneSource, ...]]:
    """Returns each row's planes. Their files are checked only when a model reads them."""
    columns = {name: table.columns[name] for name in PLANES if name in table.columns}
    if not columns:
        return repeat(())
    directory = table.path.absolute().parent
    resolver = PathResolver(directory)

    def resolve_path(cell: str) -> Path:
        try:
            return resolver(cell)
        except ValueError:
            return directory / cell

    def collect_row(row: int) -> tuple[PlaneSource, ...]:
        origin = table.describe_row(row)
        return tuple(
            PlaneSource(name, resolve_path(cells[row]), origin=origin)
            for name, cells in columns.items()
            if cells[row]
        )

    return map(collect_row, range(len(table.lines)))


def _collect_extra_columns(table: CsvTable) -> Iterable[tuple[tuple[str, str], ...]]:
    """Returns each row's extra columns, which score files include for grouping errors."""
    names = [name for name in table.columns if name and name not in MANIFEST_COLUMNS]
    pairs = [zip(repeat(name), table.columns[name]) for name in names]
    return zip(*pairs, strict=True) if names else repeat(())


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Pauses garbage collection, which would double the time to read a large manifest."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _reject_duplicate_paths(table: CsvTable, paths: Sequence[Path]) -> None:
    first_rows: dict[str, int] = {}
    for row, path in enumerate(paths):
        if (first := first_rows.setdefault(str(path), row)) != row:
            raise table.create_error(row, f"{path} is already on line {table.lines[first]}")


def _reject_empty_cells(table: CsvTable, domains: Sequence[str], splits: Sequence[str]) -> None:
    """Raises on the empty values of merged spreadsheet cells, whose rows would be trained on."""
    hint = "and others are not. Fill it in on every row; a spreadsheet leaves merged cells empty"
    if "" in domains and any(domains):
        raise table.create_error(domains.index(""), f"the domain is empty, {hint}")
    if "" in splits and "train" in splits:
        training_domains = {
            domain for domain, split in zip(domains, splits, strict=True) if split == "train"
        }
        for row, split in enumerate(splits):
            if not split and domains[row] in training_domains:
                raise table.create_error(row, f"the split is empty, {hint}")


class Manifest(Reader):
    """Images or videos listed in a CSV file, one sample per row.

    Args:
        root: The file. Its columns are `path` and `label`, and optionally `attack`, `domain`,
            `subject`, `video`, `split`, and the files `depth`, `ir` and `pixel_target`.
        live_label: The label that means live, if the labels are codes such as 0 and 1.
    """

    column_synonyms = True  # whether a column such as `person_id` is read as `subject`

    def __init__(self, root: str, live_label: str | int | None = None) -> None:
        self.file = Path(root).expanduser()
        self.live_label = None if live_label is None else str(live_label)

    @_disable_gc()
    def read(self) -> list[Sample]:
        if not self.file.is_file():
            raise UserError(f"There is no manifest file {self.file}.")
        table = read_table(self.file, ("path", "label"))
        renamed = _resolve_synonyms(table) if self.column_synonyms else {}
        columns = {name: cells for name, cells in table.columns.items() if name not in renamed}
        columns |= {field: table.columns[name] for name, field in renamed.items()}
        table = replace(table, columns=columns)
        self.notes = [
            *(
                f"The column '{name}' of {self.file} is read as the {field}."
                for name, field in renamed.items()
            ),
            *_describe_unused_columns(table),
        ]
        files = (cell.replace("\\", "/").rpartition("/")[2] for cell in table.get_column("path"))
        table = table.drop_rows(row for row, name in enumerate(files) if is_clutter(name))
        live, attacks = read_labels(table, self.live_label)
        domains, subjects, videos = [
            table.parse_column(column, NameCanonicalizer())
            for column in ("domain", "subject", "video")
        ]
        paths = table.resolve_paths()
        _reject_duplicate_paths(table, paths)
        splits = table.parse_column("split", parse_split)
        unset = repeat(None)
        _reject_empty_cells(table, domains, splits)
        extras = _collect_extra_columns(table)
        fields = paths, live, attacks, domains, subjects, videos, splits, unset, unset, extras
        return list(map(Sample, *fields, _collect_planes(table), strict=False))
