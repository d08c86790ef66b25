"""Caveats on a result: chance-level models, rates with too few samples, and limited coverage.

A caveat is a JSON object with a `kind` from MESSAGES, the values that its message needs, and the
formatted `text`. Code branches on the kind, never on the text.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fastk.evaluation.intervals import has_interval
from fastk.evaluation.metrics import Scores, compute_auc
from fastk.evaluation.origins import Origins

Caveat = dict[str, Any]
CHANCE_PREFIX = (
    "The model is no better than chance (AUC {auc:.1%} on {live} live and {spoof} spoof): "
)
MESSAGES = {
    "inverted": CHANCE_PREFIX
    + "its scores are probably inverted, or the live and spoof labels swapped.",
    "no_faces": CHANCE_PREFIX + "many live samples have no score, as when no face is found.",
    "at_chance": CHANCE_PREFIX + "the data is probably mislabelled, uninformative or too little.",
    "inverted_domain": "On domain '{domain}' the model is no better than chance (AUC {auc:.1%}): "
    "that domain's live and spoof labels are probably swapped.",
    "few_attacks": "No {name}: it needs at least {needed} {of}, and frames of one clip count once.",
    "loose_images": "HTER has no 95% interval: images that name no subject or video may be frames "
    "of one clip. Name those in the manifest, where they are known.",
    "one_subject": "HTER has no 95% interval: that needs at least two subjects or clips per class.",
    "too_small": "The sample is too small to represent other people: a class has fewer than "
    "{least} subjects or clips.",
    "no_subjects": "No subject is named, so the result says nothing about other people, and its "
    "interval assumes that clips or rows are independent.",
    "one_domain": "The samples come from one camera or name no domain, so the result says nothing "
    "about other cameras.",
    "tuned": "The validation data also chose the checkpoint and the threshold, so its metrics are "
    "optimistic.",
    "out_of_fold": "The validation scores come from the cross-validation's fold models, each on "
    "files that it did not train on, not from the saved model, which trained on all files. They "
    "chose the threshold, so their metrics are optimistic. A file with no face is left out of "
    "training, and counts as rejected here.",
}
FAILURE_KINDS = {"inverted", "no_faces", "at_chance", "inverted_domain"}
COVERAGE_KINDS = {"loose_images", "one_subject", "too_small", "no_subjects", "one_domain"}
ATTACK_REQUIREMENTS = {  # display name, minimum attack count, and whether that is per species
    "tpr_at_fpr1": ("TPR@FPR=1%", 100, False),
    "tpr_at_fpr5": ("TPR@FPR=5%", 20, False),
    **{f"bpcer{n}": (f"BPCER@APCER={100 // n}%", n, True) for n in (10, 20, 100)},
}
MIN_UNIT_COUNT = 10
MAX_UNSCORED_LIVE_FRACTION = 0.25  # above it, a low AUC is attributed to face detection


def build_caveat(kind: str, **values: Any) -> Caveat:
    """Builds a caveat. `values` fill the placeholders of its message."""
    return {"kind": kind, **values, "text": MESSAGES[kind].format(**values)}


def compare_with_chance(auc_value: float, live_count: int, spoof_count: int) -> int:
    """Returns 1 above chance, -1 below it, and otherwise 0: one-sided Mann-Whitney tests at 5%."""
    if auc_value in (0, 1):  # perfect separation counts at any sample size
        return 1 if auc_value else -1
    margin = 1.645 * math.sqrt((live_count + spoof_count + 1) / (12 * live_count * spoof_count))
    if auc_value > 0.5 + max(margin, 0.05):
        return 1
    if auc_value < 0.5 - max(margin, 0.1):
        return -1
    return 0


def find_chance_caveats(metrics: Mapping[str, Any]) -> list[Caveat]:
    """Returns one caveat if the AUC is no better than chance, and otherwise none."""
    counts = metrics["samples"]
    comparison = compare_with_chance(metrics["auc"], counts["live"], counts["spoof"])
    if comparison > 0:
        return []
    if metrics.get("no_face", {}).get("live", 0) > MAX_UNSCORED_LIVE_FRACTION:
        kind = "no_faces"
    elif comparison < 0:
        kind = "inverted"
    else:
        kind = "at_chance"
    return [build_caveat(kind, auc=metrics["auc"], **counts)]


def describe_chance_failure(metrics: Mapping[str, Any]) -> str | None:
    """Returns a message with the likely cause if the model is no better than chance, or None."""
    caveats = find_chance_caveats(metrics)
    return caveats[0]["text"] if caveats else None


def list_failure_messages(metrics: Mapping[str, Any] | None) -> list[str]:
    """Returns the text of each caveat of FAILURE_KINDS that applies to `metrics`."""
    if not metrics:
        return []
    caveats = metrics.get("caveats") or find_chance_caveats(metrics)
    return [entry["text"] for entry in caveats if entry["kind"] in FAILURE_KINDS]


def _is_inverted(scores: Scores) -> bool:
    live, spoof = scores.live, scores.spoof
    if live.clip_count * spoof.clip_count < 4:
        return False
    if live.unscored > MAX_UNSCORED_LIVE_FRACTION * live.total:
        return False
    return compare_with_chance(compute_auc(scores), live.total, spoof.total) < 0


def _find_inverted_domains(scores: Scores) -> list[Caveat]:
    """Returns a caveat for each domain whose AUC is inverted, unless all of them are."""
    domains = scores.split_by_domain() if len(scores.origins.domains) > 1 else {}
    caveats = [
        build_caveat("inverted_domain", domain=name, auc=compute_auc(domain_scores))
        for name, domain_scores in domains.items()
        if _is_inverted(domain_scores)
    ]
    return caveats if len(caveats) < len(domains) else []


def _find_unsupported_metrics(scores: Scores) -> Iterator[Caveat]:
    """Yields a caveat for each metric of ATTACK_REQUIREMENTS that has too few attack clips."""
    # A species with no score at all is rejected at every threshold, so it constrains none.
    min_species_count = min(
        species.clip_count for species in scores.species.values() if species.clip_count
    )
    for metric, (name, required_count, is_per_species) in ATTACK_REQUIREMENTS.items():
        clip_count = min_species_count if is_per_species else scores.spoof.clip_count
        if clip_count < required_count:
            noun = "attacks of each species" if is_per_species else "attacks"
            yield build_caveat(
                "few_attacks", metric=metric, name=name, needed=required_count, of=noun
            )


def find_coverage_caveats(origins: Origins) -> Iterator[Caveat]:
    """Yields the caveats of COVERAGE_KINDS that apply to samples with these origins."""
    if not has_interval(origins):
        yield build_caveat("loose_images" if origins.has_ungrouped_images else "one_subject")
    elif not origins.has_subjects:
        yield build_caveat("no_subjects")
    counts = origins.clips_per_class if origins.has_ungrouped_images else origins.units_per_class
    if min(counts) < MIN_UNIT_COUNT:
        yield build_caveat("too_small", least=MIN_UNIT_COUNT)
    if len(origins.domains) < 2:
        yield build_caveat("one_domain")


def add_caveats(metrics: Mapping[str, Any], scores: Scores) -> dict[str, Any]:
    """Returns the metrics with `caveats` added, and None for each that has too few samples."""
    unsupported = [*_find_unsupported_metrics(scores)]
    caveats = [
        *find_chance_caveats(metrics),
        *_find_inverted_domains(scores),
        *unsupported,
        *find_coverage_caveats(scores.origins),
    ]
    null_metrics = dict.fromkeys(entry["metric"] for entry in unsupported)
    return {**metrics, **null_metrics, "caveats": caveats}
