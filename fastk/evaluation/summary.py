"""Formats metrics as a table for the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from more_itertools import map_reduce
from tabulate import tabulate

from fastk.evaluation.evaluators import Metrics, list_scalar_metrics
from fastk.evaluation.reliability import FAILURE_KINDS, build_caveat, list_failure_messages
from fastk.evaluation.run_results import is_cross_validated

METRIC_HEADINGS = {  # of the built-in metrics, which are all rates
    "hter": "HTER",
    "auc": "AUC",
    "eer": "EER",
    "tpr_at_fpr1": "TPR@FPR=1%",
    "tpr_at_fpr5": "TPR@FPR=5%",
    "tpr_at_fpr01": "TPR@FPR=0.1%",
    "hter_at_half": "HTER@0.5",
    "apcer": "APCER",
    "bpcer": "BPCER",
    "acer": "ACER",
    **{f"bpcer{n}": f"BPCER@APCER={100 // n}%" for n in (10, 20, 100)},
    "ece": "ECE",
}
METRIC_DIRECTIONS = {
    name: "higher" if name.startswith(("auc", "tpr")) else "lower" for name in METRIC_HEADINGS
}
OPTIONAL_METRICS = ("bpcer10", "bpcer20")
LEGEND = (
    "HTER: half total error rate. APCER: attack presentation classification error rate (attacks "
    "accepted). BPCER: bona fide presentation classification error rate (live faces rejected)."
)
ORACLE_NOTE = "oracle is tuned on the data that it reports, as in the papers, so it is optimistic."
LAST_TEN_NOTE = (
    "last_ten is the mean of the last ten evaluations, each at the target's own threshold."
)
MODALITIES_NOTE = (
    "Each set of modalities has its own threshold, from validation data with only those. The "
    "saved threshold is for all of model.modalities."
)
TARGET_MEAN_NOTE = (
    "The mean weights the targets equally, and has their standard deviation. Each target has its "
    "own oracle checkpoint."
)
MISSING_VALUE = "\N{EN DASH}"


def format_percent(rate: float | None, deviation: float | None = None) -> str:
    """Formats a fraction, and its standard deviation if given, in percent. None gives a dash."""
    if rate is None:
        return MISSING_VALUE
    return f"{100 * rate:.2f}" + ("" if deviation is None else f" ± {100 * deviation:.2f}")


def format_metric(metric: str, value: float | None, deviation: float | None = None) -> str:
    """Formats a built-in metric in percent. A plugin's need not be a rate, so it is not scaled."""
    if metric in METRIC_HEADINGS or value is None:
        return format_percent(value, deviation)
    return f"{value:.4g}" if deviation is None else f"{value:.4g} ± {deviation:.4g}"


def format_interval(bounds: Sequence[float] | None) -> str:
    """Formats an interval of fractions in percent, as "1.00 to 2.50"."""
    return " to ".join(map(format_percent, bounds)) if bounds else MISSING_VALUE


def merge_messages(messages: Iterable[tuple[str, str]], name_count: int) -> list[str]:
    """Merges (name, text) pairs into one line for each text, prefixed with its names.

    The prefix is omitted if the text has all `name_count` names.
    """
    names_by_text = map_reduce(messages, itemgetter(1), itemgetter(0), dict.fromkeys)
    return [
        text if len(names) == name_count else f"{'; '.join(names)}: {text}"
        for text, names in names_by_text.items()
    ]


def format_text_table(
    rows: Iterable[Sequence[str]], headers: Sequence[str], labels: int, style: str = "simple"
) -> str:
    """Aligns the first `labels` columns left and the rest right. `style` is a tabulate format."""
    alignments = ["left"] * labels + ["right"] * (len(headers) - labels)
    return tabulate(rows, headers, style, colalign=alignments, disable_numparse=True)


def _format_rates(rates: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_percent(rate)}" for name, rate in rates.items())


def _format_metrics_table(heading: str, rows: Sequence[tuple[str, Metrics]]) -> str:
    """Formats HTER and its interval, then the other built-in metrics, then those of plugins."""
    present_keys = dict.fromkeys(key for _, metrics in rows for key in list_scalar_metrics(metrics))
    keys = [key for key in METRIC_HEADINGS if key in present_keys and key not in OPTIONAL_METRICS]
    keys += [key for key in present_keys if key not in METRIC_HEADINGS]
    cells = []
    for name, metrics in rows:
        deviations = metrics.get("deviation", {})
        values = [format_metric(key, metrics.get(key), deviations.get(key)) for key in keys]
        values.insert(1, format_interval(metrics.get("hter_interval")))
        cells.append([name, metrics["selection"], *values])
    metric_headings = [METRIC_HEADINGS.get(key, key) for key in keys]
    metric_headings.insert(1, "95% interval")
    table = format_text_table(cells, [heading, "Selection", *metric_headings], 2)
    return f"{table}\n{LEGEND}"


def _format_caveats(rows: Sequence[tuple[str, Metrics]]) -> list[str]:
    """Lists the caveats, failures first, except those about metrics that the table omits."""
    caveats = [(name, entry) for name, metrics in rows for entry in metrics.get("caveats", ())]
    caveats.sort(key=lambda pair: pair[1]["kind"] not in FAILURE_KINDS)
    messages = [
        (name, entry["text"])
        for name, entry in caveats
        if entry.get("metric") not in OPTIONAL_METRICS
    ]
    names = {name for name, metrics in rows if "deviation" not in metrics}  # a mean has none
    lines = merge_messages(messages, len(names))
    selections = {metrics["selection"] for _, metrics in rows}
    if "oracle" in selections:
        lines.append(ORACLE_NOTE)
    if "last_ten" in selections:
        lines.append(LAST_TEN_NOTE)
    return lines


def _format_details(name: str, metrics: Metrics) -> str:
    counts = metrics["samples"]
    parts = [
        f"{counts['live']} live, {counts['spoof']} spoof",
        f"threshold {metrics['threshold']:.4g}",
        f"APCER of {_format_rates(metrics['apcer_by_species'])}",
    ]
    if any(metrics["no_face"].values()):
        parts.append(f"no face in {_format_rates(metrics['no_face'])}")
    return f"{name}, {metrics['selection']}: {'; '.join(parts)}"


def summarize_metrics(rows: Sequence[tuple[str, Metrics]], notes: Sequence[str] = ()) -> str:
    """Formats (name, metrics) pairs as a table in percent, then details, caveats and `notes`."""
    lines = [_format_metrics_table("Data", rows), ""] if rows else []
    for name, metrics in rows:
        if metrics.get("threshold") is not None:  # a mean has none
            lines.append(_format_details(name, metrics))
    return "\n".join([*lines, *_format_caveats(rows), *notes])


def list_validation_failures(results: Mapping[str, Any]) -> list[str]:
    """Returns messages if a run's results.json shows chance-level validation scores."""
    return [f"Validation: {text}" for text in list_failure_messages(results["validation"])]


def _list_rows(results: Mapping[str, Any], key: str) -> list[tuple[str, Metrics]]:
    """Flattens `results[key]` into (name, metrics) pairs, for each tested set of modalities."""
    return [
        (f"{name}, {subset}" if subset else name, metrics)
        for subset, fields in results.get("modalities", {"": results}).items()
        for name, group in fields[key].items()
        for metrics in group.values()
    ]


def _summarize_folds(results: Mapping[str, Any]) -> str:
    rows = _list_rows(results, "folds")
    table = _format_metrics_table("Fold", rows + _list_rows(results, "targets"))
    deviation_note = "A mean has its standard deviation over the folds, in place of an interval."
    return "\n".join([table, "", *_format_caveats(rows), deviation_note, *results["notes"]])


def _describe_one_class(results: Mapping[str, Any]) -> str:
    record = results["one_class"]
    note = (
        "No attack was trained or validated on: the saved model is the last step's, and its "
        f"threshold {results['threshold']:.4g} comes from {record['clips']} live clips of "
        f"{results['validation_kind']}, for a BPCER of {100 * record['bpcer']:g}%."
    )
    if record["expected_bpcer"] > record["bpcer"]:
        note += f" They are too few for that rate: expect {record['expected_bpcer']:.1%}."
    return note


def summarize_run(results: Mapping[str, Any]) -> str:
    """Formats a `RunResults` record as a table with notes."""
    if results["kind"] == "live_only":
        return "\n".join(results["live_only"])
    if results["kind"] == "folds":
        return _summarize_folds(results)
    rows = _list_rows(results, "targets")
    notes = [TARGET_MEAN_NOTE] if len(results["targets"]) > 1 else []
    if "modalities" in results:
        notes.append(MODALITIES_NOTE)
    if results["validation"] is None:
        notes.append(
            _describe_one_class(results)
            if "one_class" in results
            else "Nothing was validated: the saved model is the last step's, with threshold "
            f"{results['threshold']:g}."
        )
        return summarize_metrics(rows, [*notes, *results["notes"]])
    prefix = "source_selected is the saved model" if rows else "The saved model"
    notes.append(
        f"{prefix}: step {results['step']} and its threshold were chosen on "
        f"{results['validation_kind']}."
    )
    if rows:
        if is_cross_validated(results):
            notes.append(build_caveat("out_of_fold")["text"])
        notes += list_validation_failures(results)
    else:
        rows = [("validation", results["validation"])]
        notes.append("With no test data, these metrics come from there too.")
    return summarize_metrics(rows, [*notes, *results["notes"]])
