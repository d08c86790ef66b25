"""Trains one temporary model for each cross-validation fold, with the run's training loop."""

from typing import Any

import numpy as np

from fastk.data.splits.cross_validation import assign_folds
from fastk.engine.loop import FASLoop, create_loaders, score_splits
from fastk.engine.selection import Selection


def cross_validate(runner: Any, state: dict[str, Any] | None) -> tuple[np.ndarray, str]:
    """Scores each training sample with a model that was trained without the sample's fold.

    Args:
        runner: The `FASRunner`. Its model's weights are restored after each fold.
        state: A checkpoint's state, which holds the finished folds' scores, or None.

    Returns:
        The scores, of shape (samples,) and NaN for a sample with no crop; and a description of
        the folds.
    """
    data = runner.data["train"]
    experiment = runner.experiment
    cropped_indices = np.unique(data.sample_indices)
    cropped_samples = [data.samples[index] for index in cropped_indices]
    sample_folds = np.full(len(data.samples), -1)
    sample_folds[cropped_indices], grouping = assign_folds(cropped_samples, experiment.fold_count)
    fold_count = int(sample_folds.max()) + 1
    scores = np.full(len(sample_folds), np.nan, np.float32)
    fold_scores = (state or {}).get("fold_scores", [])
    runner.checkpoint.context["fold_scores"] = fold_scores
    for fold in range(fold_count):
        is_held_out = sample_folds == fold
        if fold == len(fold_scores):  # earlier folds' scores come from the checkpoint
            runner.logger.info(f"Cross-validation: fold {fold + 1} of {fold_count}")
            is_crop_held_out = is_held_out[data.sample_indices]
            train_data = {"train": data.select_crops(np.flatnonzero(~is_crop_held_out))}
            if unlabeled := runner.data.get("unlabeled"):
                train_data["unlabeled"] = unlabeled
            held_out_data = {"target": data.select_crops(np.flatnonzero(is_crop_held_out))}
            selection = Selection({}, experiment.evaluation)
            loop = FASLoop(runner, train_data, selection, f"fold_{fold + 1}/")
            initial_weights = loop.copy_weights()
            runner.run_loop(loop, state, fold)
            loaders = create_loaders(held_out_data, experiment.create_feature_cache())
            fold_scores.append(score_splits(held_out_data, loaders)["target"].tolist())
            runner.call_hook("after_run")
            runner.model.load_state_dict(initial_weights, strict=False)
        scores[is_held_out] = fold_scores[fold]
    return scores, f"{fold_count}-fold cross-validation over {grouping}"
