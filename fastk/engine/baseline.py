"""Scores the detector that a run starts from, before training changes it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fastk.batching.loader import BatchLoader
from fastk.data.dataset import PreparedSet
from fastk.data.limit_relaxation import find_files_within_limits
from fastk.engine.experiment import Experiment
from fastk.engine.loop import score_splits
from fastk.evaluation.label_checks import (
    check_live_labels,
    describe_suspect_labels,
    reject_swapped_labels,
)
from fastk.evaluation.reliability import describe_chance_failure
from fastk.models.heads.scene_texture import has_pretrained_prior


@dataclass(frozen=True)
class Baseline:
    """The initial model's threshold, its sample scores by split, and notes on the labels."""

    threshold: float
    scores: dict[str, np.ndarray]
    notes: list[str]

    def describe_change(self, split: str, data: PreparedSet, is_accepted: np.ndarray) -> str:
        """Compares the errors on `split` with the trained model's decisions `is_accepted`, [N]."""
        is_live = np.array([sample.live for sample in data.samples])
        was_accepted = self.scores[split] >= self.threshold
        is_spoof = ~is_live
        return (
            "By their validation scores, training changed the accepted attacks from "
            f"{was_accepted[is_spoof].sum()} to {is_accepted[is_spoof].sum()} of {is_spoof.sum()}, "
            f"and the rejected live files from {(~was_accepted[is_live]).sum()} to "
            f"{(~is_accepted[is_live]).sum()} of {is_live.sum()}."
        )


def measure_baseline(experiment: Experiment, data: Mapping[str, PreparedSet]) -> Baseline | None:
    """Scores the untrained model, and rejects labels that contradict it. The target is not read.

    Returns None if the model cannot detect attacks before training.
    """
    config = experiment.config
    has_prior = has_pretrained_prior(experiment.model.head)
    if experiment.is_head_loaded and experiment.source_run:
        results = experiment.source_run.load_results()
        if results["validation"] and describe_chance_failure(results["validation"]):
            return None
        threshold = results["threshold"]
    elif experiment.is_head_loaded or has_prior or config["live_only"]:
        threshold = config["min_threshold"] or 0.0
    else:
        return None
    cache = experiment.create_feature_cache()
    sources = {split: data[split] for split in ("train", "validation") if split in data}
    loaders = {
        name: BatchLoader(split.crops, split.captions, cache) for name, split in sources.items()
    }
    scores = score_splits(sources, loaders)
    notes = []
    if not config["trust_labels"]:
        samples = [sample for split in sources.values() for sample in split.samples]
        all_scores = np.concatenate([*scores.values()])
        reject_swapped_labels(samples, all_scores, threshold)
        if len(sources) > 1:
            for name, split in sources.items():
                reject_swapped_labels(split.samples, scores[name], threshold)
        if has_prior:
            masks = [
                find_files_within_limits(split, config["limits"]) for split in sources.values()
            ]
            is_suspect = check_live_labels(samples, all_scores, threshold, np.concatenate(masks))
            notes = describe_suspect_labels(samples, is_suspect, "were used as labelled")
    return Baseline(threshold, scores, notes)
