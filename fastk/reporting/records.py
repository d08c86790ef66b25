"""A report as flat records, for CSV and JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from operator import attrgetter
from typing import Any

from fastk.evaluation.reliability import COVERAGE_KINDS
from fastk.evaluation.run_results import is_cross_validated
from fastk.reporting.grouping import group_by
from fastk.reporting.report import Report, Section
from fastk.reporting.tables import notes, ranking
from fastk.reporting.tables.comparison import REASONS, PairedResult
from fastk.reporting.tables.table import ResultCell, ResultRow, ResultTable

FIELDS = (
    *("data", "method", "training", "target", "selection", "metric"),
    *("mean", "deviation", "low", "high", "runs", "source", "chosen", "note"),
)
Record = dict[str, Any]


def _list_metric_notes(
    table: ResultTable, cell: ResultCell, selection: str, metric: str
) -> list[str]:
    """Returns the caveats that apply to one metric of `cell`."""
    texts = [
        caveat["text"]
        for caveat in notes.select_caveats(table, cell, selection)
        if caveat.get("metric") == metric or (metric == "hter" and caveat["kind"] in COVERAGE_KINDS)
    ]
    if metric == "auc":
        texts += notes.describe_cell_failures(cell, selection)
    if selection in cell.selections:
        texts += ranking.describe_unscored(table, cell)
    if selection == "validation" and is_cross_validated(cell.runs[0].results):
        texts.append("From the fold models, not from the saved model.")
    return texts


def _iter_cell_records(
    section: Section, row: ResultRow, cell: ResultCell, metrics: list[str]
) -> Iterator[Record]:
    table, candidate = section.table, section.candidates.get((row.label, cell.target))
    rank = candidate.rank if candidate else None
    common = dict(data=table.title, method=row.method, training=row.training, target=cell.target)
    common_fields: Record = common | {"runs": len(cell.runs)}
    if candidate and rank:
        common_fields["chosen"] = candidate.is_chosen
    keys = [*product(filter(table.is_shown, cell.selections), metrics)]
    has_separate_validation = "validation" in cell.runs[0].metrics.keys() - cell.selections
    if has_separate_validation and (rank or notes.describe_cell_failures(cell, "validation")):
        keys += [("validation", "eer"), ("validation", "auc")]
    for selection, metric in keys:
        record = dict(common_fields, selection=selection, metric=metric)
        record["mean"], record["deviation"] = cell.summarize_metric(selection, metric)
        if metric == "hter" and (bounds := cell.intervals.get(selection)):
            record["low"], record["high"] = bounds
        texts = _list_metric_notes(table, cell, selection, metric)
        if candidate and not rank:
            texts.append(notes.NO_CHOICE_NOTE)
        yield record | {"note": " ".join(texts) or None}
    if rank:
        yield dict(common_fields, selection="validation", metric="loss", mean=rank.loss)


def _iter_quoted_records(section: Section) -> Iterator[Record]:
    for row in section.published_rows:
        common = dict(data=section.table.title, method=row.method, training=row.training)
        common |= dict(source=row.source, selection="quoted")
        for target, metrics in row.metrics.items():
            for metric, value in metrics.items():
                yield dict(common, target=target, metric=metric, mean=round(value, 6))


def list_records(report: Report) -> list[Record]:
    """Returns a dict of FIELDS for every metric of every cell. Rates are fractions."""
    records: list[Record] = []
    for section in report.sections:
        for row in section.table.rows:
            for cell in row.cells.values():
                records += _iter_cell_records(section, row, cell, [*report.metric_directions])
        records += _iter_quoted_records(section)
    return [dict.fromkeys(FIELDS) | record for record in records]


def _describe_result(result: PairedResult) -> Record:
    note = REASONS[result.reason] if result.reason else None
    return {**asdict(result.difference), "reason": result.reason, "note": note}


def _iter_comparison_records(report: Report) -> Iterator[Record]:
    """Yields a record for each target and selection: HTER's keys, and all in `metrics`."""
    for comparison in filter(None, (section.comparison for section in report.sections)):
        for results in group_by(comparison.results, attrgetter("target", "selection")):
            by_metric = {result.metric: _describe_result(result) for result in results}
            yield {
                "first": comparison.first_label,
                "second": comparison.second_label,
                "target": results[0].target,
                "selection": results[0].selection,
                **by_metric["hter"],
                "metrics": by_metric,
            }


def to_json(report: Report) -> dict[str, Any]:
    """Returns the object that `fastk report --json` prints."""
    choice_notes, ranking_notes = [], []
    for section in report.sections:
        choice_notes += notes.describe_choices(section.candidates)
        ranking_notes += notes.describe_unscored_cells(section.table)
        ranking_notes += ranking.describe_mismatches(section.table, section.candidates)
    return {
        "format": 1,
        "figures": list_records(report),
        "comparisons": [*_iter_comparison_records(report)],
        "notes": [*report.failures, *dict.fromkeys(choice_notes), *ranking_notes, *report.notes],
    }
