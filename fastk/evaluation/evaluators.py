"""Evaluators. Each has `evaluate(scores, threshold)`, which returns metrics by name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from fastk.evaluation import metrics
from fastk.evaluation.intervals import compute_interval
from fastk.evaluation.metrics import Scores
from fastk.evaluation.reliability import add_caveats, list_failure_messages
from fastk.registry import EVALUATORS

Metrics = dict[str, Any]
NON_METRIC_KEYS = {"threshold", "step", "hter_interval"}
# Each maps the scores and the threshold to a rate.
STANDARD_METRICS: dict[str, Callable[[Scores, float], float]] = {
    "hter": metrics.compute_hter,
    "auc": lambda scores, _: metrics.compute_auc(scores),
    "eer": lambda scores, _: metrics.compute_eer(scores),
    "tpr_at_fpr1": lambda scores, _: metrics.compute_tpr_at_fpr(scores, 0.01),
    "tpr_at_fpr5": lambda scores, _: metrics.compute_tpr_at_fpr(scores, 0.05),
    "ece": lambda scores, _: metrics.compute_ece(scores),
    "apcer": metrics.compute_apcer,
    "bpcer": lambda scores, threshold: scores.live.reject_rate(threshold),
    "acer": metrics.compute_acer,
    "bpcer10": lambda scores, _: metrics.compute_bpcer_at_apcer(scores, 0.1),
    "bpcer20": lambda scores, _: metrics.compute_bpcer_at_apcer(scores, 0.05),
    "bpcer100": lambda scores, _: metrics.compute_bpcer_at_apcer(scores, 0.01),
}


def compute_standard_metrics(names: Iterable[str], scores: Scores, threshold: float) -> Metrics:
    """Returns the metrics `names`, which are keys of STANDARD_METRICS."""
    return {name: STANDARD_METRICS[name](scores, threshold) for name in names}


def list_scalar_metrics(metrics: Metrics) -> list[str]:
    """Returns the names of the metrics whose value is a number or None, including a plugin's."""
    names = (name for name, value in metrics.items() if isinstance(value, int | float | None))
    return [name for name in names if name not in NON_METRIC_KEYS]


def average_metrics(results: Sequence[Metrics]) -> Metrics:
    """Returns the mean of each scalar metric over `results`, or None if any result lacks it."""
    means: Metrics = {}
    for name in list_scalar_metrics(results[0]):
        values: list[Any] = [result.get(name) for result in results]
        means[name] = None if None in values else fmean(values)
    return means


def _average_with_deviation(results: Sequence[Metrics]) -> Metrics:
    """Returns each metric's mean and standard deviation. Both are None if any result lacks it."""
    means = average_metrics(results)
    deviations = {
        key: None if mean is None else stdev(result[key] for result in results)
        for key, mean in means.items()
    }
    no_face = {
        name: fmean(result["no_face"][name] for result in results) for name in ("live", "spoof")
    }
    selection = results[0]["selection"]
    return {"selection": selection, **means, "no_face": no_face, "deviation": deviations}


def average_selections(groups: Sequence[Mapping[str, Metrics]]) -> dict[str, Metrics]:
    """Averages the metrics of each selection that all `groups`, targets or folds, have."""
    return {
        selection: _average_with_deviation([group[selection] for group in groups])
        for selection in groups[0]
        if all(selection in group for group in groups)
    }


@EVALUATORS.register_module()
class CrossDomain:
    """The metrics of the cross-domain papers, which pool the attacks."""

    def evaluate(self, scores: Scores, threshold: float) -> Metrics:
        names = "hter", "auc", "eer", "tpr_at_fpr1", "tpr_at_fpr5", "ece"
        return compute_standard_metrics(names, scores, threshold)


@EVALUATORS.register_module()
class ISO30107:
    """The metrics of ISO/IEC 30107-3, and ACER.

    APCER, the attack presentation classification error rate, is the fraction of attacks accepted,
    for the worst attack species. BPCER, the bona fide presentation classification error rate, is
    the fraction of live presentations rejected. ACER is their mean.
    """

    def evaluate(self, scores: Scores, threshold: float) -> Metrics:
        by_species = {name: group.accept_rate(threshold) for name, group in scores.species.items()}
        return {
            **compute_standard_metrics(("apcer", "bpcer", "acer"), scores, threshold),
            "apcer_by_species": by_species,
            **compute_standard_metrics(("bpcer10", "bpcer20", "bpcer100"), scores, threshold),
        }


@EVALUATORS.register_module()
class FlexibleModal:
    """The flexible-modal benchmark's TPR at an FPR of 0.1%, and HTER at a probability of 0.5."""

    def evaluate(self, scores: Scores, threshold: float) -> Metrics:
        is_supported = scores.spoof.clip_count >= 1000
        return {
            "tpr_at_fpr01": metrics.compute_tpr_at_fpr(scores, 0.001) if is_supported else None,
            "hter_at_half": metrics.compute_hter(scores, 0.0),
        }


def _has_same_scores(left: Scores, right: Scores) -> bool:
    has_same_live = np.array_equal(left.live.scores, right.live.scores)
    return has_same_live and np.array_equal(left.spoof.scores, right.spoof.scores)


class Evaluation:
    """Runs both standard evaluators, and any `extra` ones, which are configs by name."""

    def __init__(self, extra: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self.evaluators: list[Any] = [
            CrossDomain(),
            ISO30107(),
            *map(EVALUATORS.build, (extra or {}).values()),
        ]

    def __call__(self, scores: Scores, threshold: float | None) -> Metrics:
        """Returns all metrics. With no threshold, uses the EER threshold and reports "oracle"."""
        selection = "oracle" if threshold is None else "source_selected"
        if threshold is None:
            threshold = metrics.find_eer_threshold(scores)
        result: Metrics = {"selection": selection, "threshold": threshold}
        for evaluator in self.evaluators:
            result |= evaluator.evaluate(scores, threshold)
            if directions := getattr(evaluator, "better", None):
                result["better"] = result.get("better", {}) | directions
        classes = {"live": scores.live, "spoof": scores.spoof}
        result["no_face"] = {name: group.unscored / group.total for name, group in classes.items()}
        result["retry"] = dict.fromkeys(classes, 0.0)  # only the decision rule returns retry
        result["samples"] = {name: group.total for name, group in classes.items()}
        bounds = compute_interval([(scores.origins, scores.compute_error_mask(threshold))])
        result["hter_interval"] = list(bounds) if bounds else None
        return add_caveats(result, scores)

    def evaluate_at_dev_threshold(
        self, scores: Scores, dev: Scores | None
    ) -> tuple[Metrics, list[str]]:
        """Evaluates `scores` at the EER threshold of the development set `dev`.

        If `dev` is None or a permutation of `scores`, the selection is "oracle".

        Returns:
            The metrics, and a message for each chance-level failure on `dev`.
        """
        if dev is None or _has_same_scores(dev, scores):
            return self(scores, None), []
        dev_metrics = self(dev, None)
        return self(scores, dev_metrics["threshold"]), list_failure_messages(dev_metrics)
