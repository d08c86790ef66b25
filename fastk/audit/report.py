"""Runs every check, and collects the findings."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from fastk.audit.findings import Finding, build_findings
from fastk.audit.leaks import check_duplicates, check_shared_identifiers
from fastk.audit.measures import FileMeasurements, measure_groups
from fastk.audit.shortcuts import PRESENCE_FEATURES, Shortcut, measure_shortcuts
from fastk.config.overrides import apply_overrides
from fastk.data.splits.protocol import Protocol
from fastk.errors import UserError
from fastk.registry import DATASETS, FACE_DETECTORS
from fastk.runtime.common.construction import construct_from_options
from fastk.runtime.datasets.configs import make_dataset_config
from fastk.runtime.faces.detectors import FaceFinder
from fastk.runtime.prediction.predictions import get_class_name
from fastk.structures import Sample

NO_FACE_WARNING_RATE = 0.05
# By AuditReport.compared.
GROUP_NOUNS = {"splits": "splits", "domains": "domains", "sides": "splits"}


@dataclass(frozen=True)
class GroupCounts:
    """Counts the readable files of one domain in one split."""

    side: str  # the split, or the domain if there are no splits
    domain: str
    live: int
    spoof: int
    no_face: dict[str, float | None]  # by class; None where detection was not run
    subjects: dict[str, dict[str, int]]  # file counts by subject and class


@dataclass(frozen=True)
class AuditReport:
    """The result of an audit. Its fields are the keys of `fastk audit --json`."""

    compared: str | None  # "splits", "domains", or "sides" for a protocol's splits; None with one
    counts: list[GroupCounts]
    shortcuts: list[Shortcut]
    findings: list[Finding]


def _compute_no_face_rates(files: Iterable[FileMeasurements]) -> dict[str, float | None]:
    checked_files = (file for file in files if not math.isnan(file.face_size))
    rates: dict[str, float | None] = {"live": None, "spoof": None}
    for live, members in map_reduce(checked_files, lambda file: file.sample.live).items():
        rates[get_class_name(live)] = sum(file.face_size == 0 for file in members) / len(members)
    return rates


def _count_classes(files: Iterable[FileMeasurements]) -> dict[str, int]:
    counts = Counter(file.sample.live for file in files)
    return {"live": counts[True], "spoof": counts[False]}


def _count_by_subject(files: Iterable[FileMeasurements]) -> dict[str, dict[str, int]]:
    files_with_subject = (file for file in files if file.sample.subject)
    return dict(
        map_reduce(files_with_subject, lambda file: file.sample.subject, reducefunc=_count_classes)
    )


def _count_files(group: str, domain: str, files: Sequence[FileMeasurements]) -> GroupCounts:
    subjects = _count_by_subject(files)
    return GroupCounts(
        group,
        domain,
        **_count_classes(files),
        no_face=_compute_no_face_rates(files),
        subjects=subjects,
    )


def _check_class_balance(
    files: Sequence[FileMeasurements], counts: Sequence[GroupCounts]
) -> list[Finding]:
    def format_group(count: GroupCounts) -> str:
        distinct_names = dict.fromkeys((count.side, count.domain))
        return ", ".join(filter(None, distinct_names)) or "the data"

    one_class = [
        f"{format_group(count)} (only {get_class_name(count.live > 0)})"
        for count in counts
        if 0 in (count.live, count.spoof)
    ]
    no_face = [
        f"{format_group(count)}: {rate:.1%} of {name}"
        for count in counts
        for name, rate in count.no_face.items()
        if rate and rate >= NO_FACE_WARNING_RATE
    ]
    one_class_subjects = [
        f"{name} (only {get_class_name(class_counts['live'] > 0)})"
        for name, class_counts in _count_by_subject(files).items()
        if 0 in class_counts.values()
    ]
    warnings = build_findings({"one_class": one_class, "no_face": no_face})
    return warnings + build_findings({"one_class_subject": one_class_subjects}, level="note")


def _describe_shortcut(feature: str) -> str:
    if feature in PRESENCE_FEATURES:
        return (
            f"One class has {PRESENCE_FEATURES[feature]} more often than the other, so a model "
            "that reads it can use its absence as the label."
        )
    if feature == "distance":
        return (
            "Distance (the face's raw depth) alone tells live from spoof. fastk normalises it "
            "away, but a sensor's noise and holes still vary with it."
        )
    return (
        f"{feature.replace('_', ' ').capitalize()} alone tells live from spoof, so a model can "
        "score well here without seeing an attack."
    )


def _build_shortcut_findings(shortcuts: Sequence[Shortcut]) -> list[Finding]:
    flagged = map_reduce(
        (shortcut for shortcut in shortcuts if shortcut.flagged), lambda shortcut: shortcut.feature
    )
    return [
        Finding(
            feature,
            "warning",
            _describe_shortcut(feature),
            [f"{s.domain or 'all the data'}: live {s.live}, spoof {s.spoof}" for s in members],
        )
        for feature, members in flagged.items()
    ]


def audit_groups(
    groups: Mapping[str, Sequence[Sample]],
    compared: str,
    detector: Mapping[str, Any],
    caveats: Sequence[str],
) -> AuditReport:
    """Runs every check.

    Args:
        groups: The samples of each split or domain, by name. They are checked for shared data.
        compared: What the groups are: a key of GROUP_NOUNS.
        detector: The face detector's config.
        caveats: The dataset readers' notes, to include in the report.
    """
    findings = [Finding("reader", "note", caveat, []) for caveat in caveats]
    finder: FaceFinder | None = FaceFinder(detector)
    try:
        FACE_DETECTORS.build(detector)
    except UserError as error:
        finder = None
        findings.append(Finding("no_detector", "warning", f"Faces were not checked. {error}", []))
    files, unreadable = measure_groups(groups, finder)

    files_by_group = map_reduce(files, lambda file: (file.group, file.sample.domain))
    counts = [
        _count_files(group, domain, members) for (group, domain), members in files_by_group.items()
    ]
    domains = map_reduce(files, lambda file: file.sample.domain)
    shortcuts = [
        shortcut
        for domain, members in domains.items()
        for shortcut in measure_shortcuts(domain, members)
    ]
    if len(domains) > 1:
        shortcuts += measure_shortcuts(None, files)
    group_noun = GROUP_NOUNS[compared]
    findings = [
        *build_findings({"unreadable": unreadable}),
        *check_duplicates(files, group_noun),
        *check_shared_identifiers(groups, group_noun),
        *_build_shortcut_findings(shortcuts),
        *_check_class_balance(files, counts),
        *findings,
    ]
    findings.sort(key=lambda finding: finding.level == "note")
    return AuditReport(compared if len(groups) > 1 else None, counts, shortcuts, findings)


def audit_data(path: Path, live_label: str | None, overrides: Mapping[str, Any]) -> AuditReport:
    """Audits a directory or manifest: compares its splits, or its domains if it has no splits.

    Args:
        path: The directory or manifest.
        live_label: The number that means live, if the manifest's labels are numbers.
        overrides: Dotted keys under `protocol.crop.detector`, to change the face detector.
    """
    config = {"protocol": {"crop": {"detector": {"type": "YuNet"}}}}
    apply_overrides(config, overrides)
    reader = DATASETS.build(make_dataset_config(path, live_label) or {})
    samples = reader.read()
    detector = config["protocol"]["crop"]["detector"]
    if len(splits := map_reduce(samples, lambda sample: sample.split or "train")) > 1:
        ordered = {name: splits[name] for name in ("train", "dev", "test") if name in splits}
        return audit_groups(ordered, "splits", detector, reader.caveats(samples))
    domains = map_reduce(samples, lambda sample: sample.domain)
    return audit_groups(domains, "domains", detector, reader.caveats(samples))


def audit_config(config: Mapping[str, Any]) -> AuditReport:
    """Audits the train, validation and target splits of a loaded config's protocol."""
    protocol = construct_from_options(Protocol, config["protocol"])
    partition = protocol.partition(config["data_root"])
    # Every measure of the audit needs labels.
    splits = {name: samples for name, samples in partition.splits.items() if name != "unlabeled"}
    return audit_groups(splits, "sides", protocol.crop["detector"], partition.caveats)
