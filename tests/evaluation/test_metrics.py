"""Compares the metrics with scikit-learn and with brute-force counts."""

import math
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, roc_auc_score, roc_curve

from fastk.data.dataset import PreparedSet
from fastk.errors import UserError
from fastk.evaluation.evaluators import Evaluation
from fastk.evaluation.metrics import Scores, find_eer_threshold

approx = pytest.approx
evaluate = Evaluation()


def generate_tied_scores(seed):
    rng = np.random.default_rng(seed)
    live = np.r_[True, False, rng.random(rng.integers(0, 400)) < rng.uniform(0.1, 0.9)]
    resolution = rng.choice([1, 4, 50])
    values = rng.normal(size=len(live)) + rng.uniform(-1, 4) * live
    values = np.round(values * resolution) / resolution
    return values, live, np.where(live, "", rng.choice(["print", "replay", "mask"], len(live)))


def compute_fraction(flags):
    return Fraction(int(sum(flags)), len(flags))


@pytest.mark.parametrize("seed", range(40))
def test_metrics_equal_scikit_learn(seed):
    values, live, attack = generate_tied_scores(seed)
    threshold = values[0]  # on a score, so that ties matter
    result = evaluate(Scores(values, live, attack), threshold)
    fpr, tpr, _ = roc_curve(live, values, drop_intermediate=False)
    rates = confusion_matrix(live, values >= threshold, normalize="true")
    assert result["auc"] == approx(roc_auc_score(live, values), abs=1e-12)
    assert result["tpr_at_fpr1"] == (approx(tpr[fpr <= 0.01].max()) if sum(~live) >= 100 else None)
    assert result["hter"] == approx((rates[0, 1] + rates[1, 0]) / 2)
    assert result["bpcer"] == approx(rates[1, 0])


@pytest.mark.parametrize("seed", range(40))
def test_metrics_equal_brute_force_count(seed):
    values, live, attack = generate_tied_scores(seed)
    live_scores, spoof_scores = values[live], values[~live]
    species = {name: values[attack == name] for name in set(attack) - {""}}
    distinct = sorted(set(values))
    candidates = [distinct[0], *((a + b) / 2 for a, b in pairwise(distinct))]
    threshold = min(
        candidates,
        key=lambda t: (
            abs(compute_fraction(spoof_scores >= t) - compute_fraction(live_scores < t)),
            -t,
        ),
    )
    apcer = {
        name: float(compute_fraction(species_scores >= threshold))
        for name, species_scores in species.items()
    }
    bpcer = float(compute_fraction(live_scores < threshold))

    result = evaluate(Scores(values, live, attack), None)
    assert result["selection"] == "oracle"
    assert result["threshold"] == approx(threshold)
    assert (
        result["eer"]
        == result["hter"]
        == approx((compute_fraction(spoof_scores >= threshold) + bpcer) / 2)
    )
    assert result["apcer_by_species"] == approx(apcer)
    assert result["apcer"] == approx(max(apcer.values()))
    assert result["acer"] == approx((max(apcer.values()) + bpcer) / 2)
    wins = sum((g > s) + (g == s) / 2 for g in live_scores for s in spoof_scores)
    assert result["auc"] == approx(wins / len(live_scores) / len(spoof_scores))
    for n in (10, 20, 100):
        max_threshold = max(
            min(
                (
                    t
                    for t in species_scores
                    if compute_fraction(species_scores >= t) <= Fraction(1, n)
                ),
                default=math.nextafter(max(species_scores), math.inf),
            )
            for species_scores in species.values()
        )
        is_supported = min(map(len, species.values())) >= n
        assert result[f"bpcer{n}"] == (
            approx(compute_fraction(live_scores < max_threshold)) if is_supported else None
        )


def test_eer_threshold_is_midpoint_of_score_gap():
    assert find_eer_threshold(Scores([-9, -2, 6, 7], [0, 0, 1, 1])) == 2


def test_adjacent_floats_are_separated():
    assert evaluate(Scores([1, math.nextafter(1, 2)], [0, 1]), None)["eer"] == 0


def test_unscored_sample_is_rejected_and_does_not_affect_threshold():
    values = np.array([3, 4, np.nan, np.nan, 0, 1, 1, np.nan])
    live = [1, 1, 1, 1, 0, 0, 0, 0]
    result = evaluate(Scores(values, live), None)
    assert (result["threshold"], result["bpcer"], result["apcer"]) == (2, 0.5, 0)
    assert result["no_face"] == {"live": 0.5, "spoof": 0.25}
    assert result["auc"] == approx(roc_auc_score(live, np.nan_to_num(values, nan=-99)))
    assert evaluate(Scores(values, live), -math.inf)["apcer"] == 0.75


def test_single_class_raises():
    with pytest.raises(UserError, match="No spoof sample"):
        Scores([1, 2], [True, True])


def test_video_score_is_logit_of_mean_probability():
    logits = np.array([1.0, -2.0, 900.0, 1000.0, -0.5], np.float32)
    pooled = PreparedSet([None] * 4, [], np.array([0, 0, 1, 1, 3]), []).pool_scores(logits)
    mean = (1 / (1 + math.exp(-1)) + 1 / (1 + math.exp(2))) / 2
    assert pooled[[0, 1, 3]] == approx([math.log(mean / (1 - mean)), 900 + math.log(2), -0.5])
    assert np.isnan(pooled[2])
