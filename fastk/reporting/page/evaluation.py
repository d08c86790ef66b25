"""The page of one test, in the terms of ISO/IEC 30107-3."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fastk.evaluation.presentation_rates import GroupRates, Rate
from fastk.evaluation.reliability import FAILURE_KINDS
from fastk.evaluation.saved_evaluation import (
    LEAK_NOTE_KINDS,
    RESPONSE_LABELS,
    EvaluationRecord,
    FileDecision,
)
from fastk.evaluation.summary import format_interval, format_percent
from fastk.reporting.external_scores import EvaluatedRun
from fastk.reporting.page import curves, errors
from fastk.reporting.page.page import list_errors, open_environment
from fastk.reporting.tables.grid import Column, Grid, GridCell, GridRow
from fastk.reporting.tables.table import ResultCell
from fastk.runtime import VERSION

RATE_COLUMNS = [Column("", heading) for heading in ("Rate, %", "95% interval", "Count")]
COVERAGE_CAVEATS = ("too_small", "one_domain")
THRESHOLD_ORIGINS = {  # by the start of the selection
    "calibrated": "set by fastk calibrate",
    "pretrained": "the detector's default",
    "source_selected": "chosen on the model's validation data",
    "adapted": "set by fastk adapt",
    "given": "given for this test or export",
    "apcer": "chosen for that rate on the model's validation scores",
    "bpcer": "chosen for that rate on the model's validation scores",
}
NamedRates = Sequence[tuple[str, Rate | None]]


def _build_rate_grid(title: str, rates: NamedRates, note: str) -> Grid:
    rows = []
    for name, rate in rates:
        cells = [GridCell()] * len(RATE_COLUMNS)
        if rate:
            interval = format_interval((rate.low, rate.high))
            texts = format_percent(rate.value), interval, f"{rate.count} of {rate.total}"
            cells = [*map(GridCell, texts)]
        rows.append(GridRow([name], cells))
    return Grid(title, ["Metric"], RATE_COLUMNS, rows, [note])


def _build_rate_grids(bona_fide: GroupRates, species: dict[str, GroupRates]) -> list[Grid]:
    def list_rates(field: str, attack_metric: str, bona_fide_metric: str) -> NamedRates:
        groups = {f"{attack_metric}, {name}": rates for name, rates in species.items()}
        groups[bona_fide_metric] = bona_fide
        return [(name, getattr(rates, field)) for name, rates in groups.items()]

    grids = [
        _build_rate_grid(
            "Classification errors",
            list_rates("error", "APCER", "BPCER"),
            "Of all presentations. Only the label live is accepted, so a non-response counts as a "
            "rejection.",
        ),
        _build_rate_grid(
            "Non-response",
            list_rates("non_response", "APNRR", "BPNRR"),
            "Presentations that got neither live nor spoof: retry, no_face or error.",
        ),
    ]
    if any(rates.non_response.count for rates in (bona_fide, *species.values())):
        grids.append(
            _build_rate_grid(
                "Classification errors among responses",
                list_rates("error_among_responses", "APCER", "BPCER"),
                "Without non-responses. An attacker who may try again faces this APCER.",
            )
        )
    return grids


def _build_cause_grid(decisions: Sequence[FileDecision]) -> Grid:
    counts = Counter(
        (decision.reason or decision.label, decision.sample.live)
        for decision in decisions
        if decision.label not in RESPONSE_LABELS
    )
    rows = [
        GridRow([cause], [GridCell(str(counts[cause, is_live])) for is_live in (True, False)])
        for cause in dict.fromkeys(cause for (cause, _), _ in counts.most_common())
    ]
    columns = [Column("", "Bona fide"), Column("", "Attacks")]
    return Grid("Causes of non-response", ["Cause"], columns, rows)


def _build_coverage_grid(bona_fide: GroupRates, species: dict[str, GroupRates]) -> Grid:
    rows = []
    for name, rates in [*species.items(), ("bona fide", bona_fide)]:
        rate = rates.error
        units = f"{rate.unit_count} {rate.unit}{'s' if rate.unit_count > 1 else ''}"
        rows.append(GridRow([name], [GridCell(str(rate.total)), GridCell(units)]))
    columns = [Column("", "Presentations"), Column("", "Taken as independent")]
    notes = []
    if any(rates.error.unit == "clip" for rates in (bona_fide, *species.values())):
        notes.append(
            "Where fewer than two subjects are named, the interval takes each clip, and each image "
            "with no video, as independent. It is too narrow if those share a person or a "
            "recording: name each file's subject and video in a manifest."
        )
    return Grid("What was presented", ["Species"], columns, rows, notes)


def _list_headline_figures(
    bona_fide: GroupRates, species: dict[str, GroupRates]
) -> list[tuple[str, str, str]]:
    """Returns each figure's value, name and explanation."""
    worst = max(species, key=lambda name: (species[name].error.value, species[name].error.high))
    scope = f"the worst species, {worst}" if len(species) > 1 else worst
    rates = [
        ("APCER", f"attacks accepted ({scope})", species[worst].error),
        ("BPCER", "bona fide rejected", bona_fide.error),
        ("BPNRR", "bona fide with no response, part of BPCER", bona_fide.non_response),
    ]
    return [
        (
            f"{format_percent(rate.value)}%",
            name,
            f"{rate.count} of {rate.total} {meaning}; 95% interval "
            f"{format_interval((rate.low, rate.high))}",
        )
        for name, meaning, rate in rates
    ]


def render_evaluation_page(record: EvaluationRecord, run: EvaluatedRun) -> str:
    """Returns the HTML of `record`. `run` is read from the directory that it wrote."""
    bona_fide, species = record.compute_rates()
    metrics, caveats = record.metrics, record.metrics["caveats"]
    warnings = [note for note in record.notes if getattr(note, "kind", "") in LEAK_NOTE_KINDS]
    notes = [note for note in record.notes if note not in warnings]
    warnings += [caveat["text"] for caveat in caveats if caveat["kind"] in FAILURE_KINDS]
    notes += [caveat["text"] for caveat in caveats if caveat["kind"] in COVERAGE_CAVEATS]
    selection = metrics["selection"]
    origins = [text for start, text in THRESHOLD_ORIGINS.items() if selection.startswith(start)]
    histogram = curves.build_score_histogram(run.scores, "Scores", [run.threshold])
    histogram.add_vertical_line("threshold", run.threshold, "source_selected")
    grids = [*_build_rate_grids(bona_fide, species), _build_cause_grid(record.decisions)]
    breakdown = errors.build_breakdown_grid(ResultCell([run]))
    with open_environment() as environment:
        return environment.get_template("evaluation.html.jinja").render(
            record=record,
            version=VERSION,
            warnings=warnings,
            notes=notes,
            figures=_list_headline_figures(bona_fide, species),
            threshold_origin=", ".join([selection, *origins]),
            grids=[
                *(grid for grid in grids if grid.rows),
                _build_coverage_grid(bona_fide, species),
            ],
            histogram=histogram,
            breakdown=replace(breakdown, title="Errors by group"),
            error_lists=[list_errors(run, is_live) for is_live in (False, True)],
        )
