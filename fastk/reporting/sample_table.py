"""The samples that a score file lists, without their scores."""

import numpy as np

from fastk.evaluation.origins import Origins
from fastk.evaluation.score_files import parse_score_table
from fastk.runtime.datasets.tables import CsvTable as CsvTable


class SampleTable:
    """A score file's columns, with one row for each sample of `origins`."""

    def __init__(self, csv_table: CsvTable, origins: Origins) -> None:
        self.csv_table, self.origins, self.live = csv_table, origins, origins.live
        self._encoded_columns: dict[str, tuple[list[str], np.ndarray]] = {}
        self._domain_tables: dict[str, SampleTable] = {}

    def select_domain(self, domain: str) -> SampleTable:
        """Returns the rows of `domain`. Every call returns the same object, so runs share it."""
        if domain not in self._domain_tables:
            other_rows = np.delete(np.arange(len(self.live)), self.origins.domains[domain])
            csv_table, scores = parse_score_table(self.csv_table.drop_rows(other_rows.tolist()))
            self._domain_tables[domain] = SampleTable(csv_table, scores.origins)
        return self._domain_tables[domain]

    def encode_column(self, column: str) -> tuple[list[str], np.ndarray]:
        """Returns a column's distinct values, sorted, and each row's index among them, [N]."""
        if column not in self._encoded_columns:
            cells = self.csv_table.get_column(column)
            indices = {value: index for index, value in enumerate(sorted(set(cells)))}
            self._encoded_columns[column] = [*indices], np.array([indices[cell] for cell in cells])
        return self._encoded_columns[column]
