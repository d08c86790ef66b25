"""The summary at the top of a table: the best row's error rates, data and threshold."""

from dataclasses import dataclass, field
from statistics import fmean

from fastk.evaluation.intervals import compute_interval
from fastk.evaluation.summary import format_interval, format_percent
from fastk.reporting.names import join_names
from fastk.reporting.report import Section
from fastk.reporting.runs import SCORE_FILES
from fastk.reporting.tables import ranking
from fastk.reporting.tables.notes import SELECTION_CLAUSES, describe_datasets
from fastk.reporting.tables.table import ResultCell, ResultRow, ResultTable

NO_LEADER = "No row leads"


@dataclass(frozen=True)
class Headline:
    title: str
    details: list[str]
    figures: list[tuple[str, str, str]] = field(default_factory=list)  # value, name, explanation


def format_thresholds(cells: list[ResultCell], selection: str) -> str:
    """Returns the threshold of the runs in `cells`, or the range of their thresholds."""
    values = [value for cell in cells for value in cell.get_values(selection, "threshold")]
    return " to ".join(dict.fromkeys(f"{bound:.3f}" for bound in (min(values), max(values))))


def _compute_mean(row: ResultRow, selection: str, metric: str) -> float:
    return fmean(fmean(cell.get_values(selection, metric)) for cell in row.cells.values())


def _describe_data(table: ResultTable, cells: list[ResultCell], selection: str) -> list[str]:
    counts = [cell.runs[0].reported[selection]["samples"] for cell in cells]
    live_count = sum(count["live"] for count in counts)
    attack_count = sum(count["spoof"] for count in counts)
    scope = (
        f"{len(cells)} targets" if len(cells) > 1 else f"'{table.get_heading(table.targets[0])}'"
    )
    if any(len(cell.test_fingerprints) > 1 for cell in cells):
        scope += " in the first fold"
    threshold = format_thresholds(cells, selection)
    if (run_count := sum(len(cell.runs) for cell in cells)) > 1:
        scope += f", as the mean of {run_count} runs"
        threshold += ", by run"
    return [
        f"Data: {describe_datasets(table)}. Measured on {live_count} live samples and "
        f"{attack_count} attacks of {scope}.",
        f"Threshold: {threshold}. A face is live from that score up. This is {selection}: "
        f"{SELECTION_CLAUSES[selection]}.",
    ]


def _summarize_row(table: ResultTable, row: ResultRow, selection: str, title: str) -> Headline:
    cells = [*row.cells.values()]
    hter, bpcer, auc = (_compute_mean(row, selection, name) for name in ("hter", "bpcer", "auc"))
    bounds = compute_interval(
        [term for cell in cells for term in cell.make_error_terms(selection, 1 / len(cells))]
    )
    has_interval = bounds and all(cell.intervals[selection] for cell in cells)
    interval_text = (
        f"95% interval {format_interval(bounds)}" if has_interval else "it has no 95% interval"
    )
    rates = [
        (hter, "HTER", f"the mean of the next two; {interval_text}"),
        (abs(2 * hter - bpcer), "of attacks accepted", ""),
        (bpcer, "of live faces rejected", ""),
        (auc, "AUC", "50% is chance"),
    ]
    figures = [(f"{format_percent(rate)}%", name, explanation) for rate, name, explanation in rates]
    return Headline(title, _describe_data(table, cells, selection), figures)


def _rank_rows(table: ResultTable, rows: list[ResultRow], selection: str) -> Headline:
    """Names the row with the lowest HTER, unless `rows` tie or their data or code differ."""
    if len(rows) == 1:
        return _summarize_row(table, rows[0], selection, f"Results of {rows[0].label}")
    has_same_extra_data = len({row.extra_data for row in rows}) == 1
    mismatch = ranking.find_mismatch(rows, table.targets)
    if mismatch or not has_same_extra_data:
        cause = f"The rows differ in their {mismatch or 'training data'}."
        return Headline(NO_LEADER, [cause])
    hters = [
        ranking.round_as_printed("hter", _compute_mean(row, selection, "hter")) for row in rows
    ]
    leaders = [row for row, hter in zip(rows, hters, strict=True) if hter == min(hters)]
    if len(leaders) > 1:
        names = join_names([row.label for row in leaders])
        return Headline(NO_LEADER, [f"{names} tie at an HTER of {min(hters):.2f}% ({selection})."])
    scope = f"{len(rows)} rows"
    if len(rows) < len(table.rows):
        scope = f"the ranked rows ({len(rows)} of {len(table.rows)})"
    title = f"{leaders[0].label} has the lowest HTER of {scope}"
    return _summarize_row(table, leaders[0], selection, title)


def build_headline(section: Section) -> Headline | None:
    """Returns the headline of the first selection in SCORE_FILES that has results, or None."""
    table = section.table
    for selection in filter(table.is_shown, SCORE_FILES):
        if len(table.rows) == 1:
            (row,) = table.rows
            if all(
                selection in cell.selections and not ranking.has_too_many_unscored(table, cell)
                for cell in row.cells.values()
            ):
                return _summarize_row(table, row, selection, row.label)
        elif rows := ranking.find_rankable_rows(
            table, table.targets, selection, section.candidates
        ):
            return _rank_rows(table, rows, selection)
    return None
