"""Checks a user's labels against the scores of the detector that training or adapting starts from.

A new camera shifts scores, which misclassifies one class and is a reason to train. Swapped labels
misclassify both classes. Attacks among the live files make that class's scores bimodal.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from fastk.errors import UserError, format_list
from fastk.evaluation.metrics import compute_auc, compute_hter
from fastk.evaluation.reliability import compare_with_chance
from fastk.evaluation.score_files import make_scores
from fastk.structures import Sample

CLEAR_SPOOF_MARGIN = 3.0  # logits below the threshold, on the pretrained detectors' scale
MIN_ACCEPTED_FRACTION = 0.2  # of a domain's live files; with fewer, all its scores are shifted
MAX_SUSPECT_FRACTION = 0.1  # of a domain's live files
LISTED_FILE_COUNT = 5
OVERRIDE_HINT = "If the labels are right, give --cfg-options trust_labels=True."


def _split_by_domain(samples: Sequence[Sample], mask: np.ndarray) -> dict[str, np.ndarray]:
    """Returns masks within `mask`, of all samples and of each domain, by their description."""
    domains = np.array([sample.domain for sample in samples])
    names = np.unique(domains).tolist()
    by_domain = {f" of domain '{name}'": mask & (domains == name) for name in names}
    return {"": mask} | (by_domain if len(names) > 1 else {})


def reject_swapped_labels(samples: Sequence[Sample], scores: np.ndarray, threshold: float) -> None:
    """Raises if the AUC is inverted and the HTER exceeds 50%, overall or in one domain.

    Args:
        samples: N labelled samples.
        scores: The starting detector's scores, [N]; NaN if no face was found.
        threshold: The starting detector's threshold.
    """
    for scope, mask in _split_by_domain(samples, np.isfinite(scores)).items():
        subset = [*compress(samples, mask)]
        live_count = sum(sample.live for sample in subset)
        spoof_count = len(subset) - live_count
        if live_count * spoof_count < (4 if scope else 1):
            continue
        subset_scores = make_scores(subset, scores[mask])
        auc_value = compute_auc(subset_scores)
        is_inverted = compare_with_chance(auc_value, live_count, spoof_count) < 0
        if is_inverted and compute_hter(subset_scores, threshold) > 0.5:
            reject_rate = subset_scores.live.reject_rate(threshold)
            accept_rate = subset_scores.spoof.accept_rate(threshold)
            raise UserError(
                f"Nothing was written. The data{scope} probably has its live and spoof labels "
                f"swapped: the starting detector rejects {reject_rate:.0%} of {live_count} live "
                f"files and accepts {accept_rate:.0%} of {spoof_count} spoof files (AUC "
                f"{auc_value:.1%}). Check the directory names, or --live-label. {OVERRIDE_HINT}"
            )


def check_live_labels(
    samples: Sequence[Sample], scores: np.ndarray, threshold: float, is_within_limits: np.ndarray
) -> np.ndarray:
    """Returns a mask of the live samples that score as clear attacks. Raises if there are many.

    Args:
        samples: N labelled samples.
        scores: [N], on the pretrained detectors' scale.
        threshold: The starting detector's threshold.
        is_within_limits: [N]. The scale is valid only for samples within the quality limits.
    """
    is_live = np.array([sample.live for sample in samples]) & is_within_limits
    is_suspect = np.zeros(len(samples), bool)
    scopes = _split_by_domain(samples, is_live & np.isfinite(scores))
    for scope, mask in scopes.items():
        if len(scopes) > 1 and not scope:  # one shifted domain would make the pooled class bimodal
            continue
        if not mask.any() or np.mean(scores[mask] >= threshold) < MIN_ACCEPTED_FRACTION:
            continue
        domain_suspects = mask & (scores < threshold - CLEAR_SPOOF_MARGIN)
        if domain_suspects.sum() > max(1, MAX_SUSPECT_FRACTION * mask.sum()):
            paths = [sample.path for sample in compress(samples, domain_suspects)]
            raise UserError(
                f"Nothing was written. {len(paths)} of {mask.sum()} live files{scope} score as "
                "clear attacks under the starting detector, so their labels are probably wrong. "
                f"Relabel or remove them. {OVERRIDE_HINT}{format_list(paths, LISTED_FILE_COUNT)}"
            )
        is_suspect |= domain_suspects
    return is_suspect


def describe_suspect_labels(
    samples: Sequence[Sample], is_suspect: np.ndarray, outcome: str
) -> list[str]:
    """Returns a note that names the samples from `check_live_labels`, if there are any."""
    paths = [sample.path for sample in compress(samples, is_suspect)]
    text = f"{len(paths)} live files score as clear attacks, and {outcome}. Check their labels:"
    return [text + format_list(paths, LISTED_FILE_COUNT)] if paths else []
