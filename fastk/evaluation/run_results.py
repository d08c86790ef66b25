"""The record that results.json stores. docs/reference/run-folders.md describes each key."""

from collections.abc import Mapping
from typing import Any, Literal, Required, TypedDict, Unpack, cast

from fastk.evaluation.evaluators import Metrics
from fastk.runtime.common.json_files import FORMAT
from fastk.structures import MEAN_TARGET, Note

# "pretrained" and "external" are never stored: they describe a config that needs no training, and
# a score file in a report.
ResultKind = Literal["trained", "folds", "adapted", "live_only", "pretrained", "external"]


AdaptationRecord = TypedDict(
    "AdaptationRecord",
    {
        "from": str,  # the source run's directory, or a pretrained config's name
        "name": str,  # of the new camera's dataset
        "data": dict[str, Any],
        "new": dict[str, Metrics],  # "before" and "after", on the new camera
        "source": dict[str, Metrics] | None,  # the same on the source run's validation data
    },
)


class OneClassRecord(TypedDict):
    """The threshold of a run that had no attack to train or validate on."""

    bpcer: float  # as requested
    expected_bpcer: float  # of new live clips from the sources; higher with too few clips
    clips: int  # of the live validation data that shows a face


class ResultFields(TypedDict, total=False):
    """The keys that the producer of a result supplies."""

    targets: dict[str, dict[str, Metrics]]  # by target name, then by selection
    # By each of protocol.test_modalities, such as "rgb+depth", the keys that differ for it.
    modalities: dict[str, ResultFields]
    notes: list[str]
    seed: int
    versions: dict[str, str]
    code: dict[str, Any]

    # Every kind except "folds".
    validation: Metrics | None
    validation_kind: str
    validation_method: str
    threshold: float
    step: int
    limits: Mapping[str, Any] | None
    history: list[dict[str, Any]]
    training: list[dict[str, Any]]
    data: dict[str, dict[str, Any]]  # by split
    device: str
    processes: int
    precision: str
    sha256: dict[str, str]  # by path within the run directory
    one_class: OneClassRecord  # only under protocol.one_class, where `validation` is None

    folds: dict[str, dict[str, Metrics]]  # kind "folds": by directory name, then by selection
    adapted: AdaptationRecord  # kind "adapted"; a "live_only" run inherits its source's
    live_only: list[str]  # kind "live_only": the notes that the check added


class RunResults(ResultFields, total=False):
    """The content of results.json."""

    kind: Required[ResultKind]
    format: Required[int]
    note_kinds: list[str]


def build_results(
    kind: ResultKind, source: Mapping[str, Any] | None = None, **fields: Unpack[ResultFields]
) -> RunResults:
    """Builds a record in the current format.

    Args:
        kind: The operation that produced the results.
        source: The results of the run that this one derives from. `fields` override its keys.
        fields: The record's keys. `note_kinds` is derived from those `notes` that are a `Note`.
    """
    results = {**(source or {}), **fields, "kind": kind, "format": FORMAT}
    if kind != "live_only":
        results.pop("live_only", None)
    if kind == "adapted":
        results.pop("modalities", None)
    if "notes" in fields:
        results["note_kinds"] = [getattr(note, "kind", "") for note in fields["notes"]]
    return cast(RunResults, results)


def restore_notes(results: Mapping[str, Any]) -> list[Note]:
    """Returns the notes of one model's `results`, each with its stored kind."""
    pairs = zip(results["note_kinds"], results["notes"], strict=False)
    return [Note.from_text(kind, text) for kind, text in pairs]


def get_overall_metrics(results: Mapping[str, Any]) -> dict[str, Metrics]:
    """Returns the metrics by selection of the only target, or the mean of several targets."""
    targets = results["targets"]
    return targets.get(MEAN_TARGET) or next(iter(targets.values()))


def is_adapted(results: Mapping[str, Any]) -> bool:
    """Whether the model was fitted to a new camera. A later live-only check keeps that fit."""
    if results["kind"] == "live_only":
        return results.get("adapted") is not None
    return results["kind"] == "adapted"


def is_cross_validated(results: Mapping[str, Any]) -> bool:
    """Whether a run's validation scores come from the models of its cross-validation folds."""
    has_held_out_data = "validation" in results["data"] or is_adapted(results)
    return bool(results["validation"]) and not has_held_out_data
