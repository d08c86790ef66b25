"""Chooses the checkpoint and threshold: on validation data, and on the target as the oracle."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from fastk.data.media_files import has_frames
from fastk.data.splits.holdout import group_near_duplicates
from fastk.evaluation import metrics
from fastk.evaluation.evaluators import Evaluation, Metrics, average_metrics, average_selections
from fastk.evaluation.metrics import Scores
from fastk.evaluation.one_class import select_live_threshold
from fastk.evaluation.reliability import FAILURE_KINDS, build_caveat, find_chance_caveats
from fastk.evaluation.run_results import ResultFields
from fastk.evaluation.score_files import make_scores
from fastk.structures import MEAN_TARGET, Sample

UNVALIDATED_THRESHOLD = 0.0  # probability one half
LAST_TEN_COUNT = 10  # evaluations that the selection last_ten averages
ONLY_TARGET = "target"  # the key of a target that is not one of several
STEP_INDEPENDENT_KEYS = ("no_face", "retry", "samples", "better")


def _infer_clips(samples: Sequence[Sample]) -> list[Sample]:
    """Sets `video` on images that have no subject or video. Near-duplicates share a value."""
    paths = [
        sample.path
        for sample in samples
        if not (sample.subject or sample.video or sample.shipped or has_frames(sample.path))
    ]
    groups = group_near_duplicates(paths) if paths else {}
    videos = {path: f"lookalikes_{groups.get(path, 'unreadable')}" for path in paths}
    return [
        replace(sample, video=videos[sample.path]) if sample.path in videos else sample
        for sample in samples
    ]


def _summarize_scores(scores: Scores) -> dict[str, float]:
    return {
        "eer": metrics.compute_eer(scores),
        "auc": metrics.compute_auc(scores),
        "loss": metrics.compute_log_loss(scores),
    }


def _is_improvement(candidate: Mapping[str, Any], best: Mapping[str, Any] | None) -> bool:
    return best is None or candidate["rank"] < best["rank"]


def _create_state() -> dict[str, Any]:
    """Returns an empty `Selection.state`. "oracle" and "last" are by target."""
    return {"history": [], "chosen": None, "oracle": {}, "last": {}}


class Selection:
    """Records each evaluation, and tracks the best checkpoints.

    Args:
        splits: The samples of "train", "validation" and "target", where they exist.
        evaluation: Computes the reported metrics.
        min_threshold: The threshold, unless at it the validation data has a higher rate of
            accepted attacks than of rejected live faces.
        target_domains: The domains of "target", if each is tested separately.
        one_class_bpcer: If set, the validation data is all live, and the threshold rejects this
            fraction of it.
        subset_names: The subsets of modalities that are tested too, such as "rgb+depth". Each has
            the saved model's step, and its own threshold and oracle.

    Attributes:
        state: Plain data, which a checkpoint stores unchanged.
        out_of_fold: The training samples' cross-validation scores, [N], if there are any.
    """

    def __init__(
        self,
        splits: Mapping[str, Sequence[Sample]],
        evaluation: Evaluation,
        min_threshold: float | None = None,
        target_domains: Sequence[str] = (),
        one_class_bpcer: float | None = None,
        subset_names: Sequence[str] = (),
    ) -> None:
        self.splits = {
            name: samples if name == "train" else _infer_clips(samples)
            for name, samples in splits.items()
        }
        self.evaluation = evaluation
        self.min_threshold = min_threshold
        self.one_class_bpcer = one_class_bpcer
        self.subset_names = subset_names
        self.state = _create_state()
        domains = np.array([sample.domain for sample in self.splits.get("target", ())])
        self._target_rows = {name: np.flatnonzero(domains == name) for name in target_domains}
        if len(domains) and not target_domains:
            self._target_rows[ONLY_TARGET] = np.arange(len(domains))
        self.out_of_fold: np.ndarray | None = None

    def _iterate_subsets(self) -> Iterator[tuple[str, Selection]]:
        """Yields each subset's name and selection, whose state is a part of this one's."""
        for name in self.subset_names:
            subset = copy(self)
            subset.subset_names = ()
            subset.state = self.state.setdefault("subsets", {}).setdefault(name, _create_state())
            yield name, subset

    def set_out_of_fold_scores(self, scores: np.ndarray) -> None:
        """Validates on the training samples' `scores`, [N], and selects the last checkpoint."""
        self.splits["validation"] = _infer_clips(self.splits["train"])
        self.out_of_fold = scores

    def _make_target_scores(self, target: str, values: Sequence[float] | np.ndarray) -> Scores:
        """Pairs the samples of one target with `values`, which has a score for each of them."""
        samples = [self.splits["target"][row] for row in self._target_rows[target].tolist()]
        return make_scores(samples, np.array(values))

    def _choose_threshold(self, scores: Scores | None) -> float:
        minimum = self.min_threshold
        if scores is None:
            return minimum or UNVALIDATED_THRESHOLD
        if minimum is None:
            return metrics.find_eer_threshold(scores)
        if scores.spoof.accept_rate(minimum) <= scores.live.reject_rate(minimum):
            return minimum
        return max(minimum, metrics.find_eer_threshold(scores))

    def record_evaluation(
        self,
        step: int,
        values: Mapping[str, np.ndarray],
        copy_weights: Callable[[], dict[str, Any]],
        rank: Sequence[float] | None = None,
    ) -> dict[str, float]:
        """Records the evaluation of one checkpoint.

        Args:
            step: The checkpoint's training step.
            values: By split, the score of each sample, [N]. A subset's key is "SPLIT_SUBSET".
            copy_weights: Returns the model's weights. Called only if the checkpoint is selected.
            rank: Replaces the checkpoint's own rank. The lowest is selected.

        Returns:
            The validation "eer", "auc" and "loss". Empty without validation data.
        """
        entry: dict[str, Any] = {"step": step}
        candidate: dict[str, Any] = {"step": step, "rank": [-step]}
        splits = [split for split in values if split in self.splits]
        candidate["scores"] = {split: values[split].tolist() for split in splits}
        if self.one_class_bpcer:
            threshold, candidate["one_class"] = select_live_threshold(
                self.splits["validation"], values["validation"], self.one_class_bpcer
            )
            if self.min_threshold is not None:
                threshold = max(threshold, self.min_threshold)
        elif "validation" in values:
            scores = make_scores(self.splits["validation"], values["validation"])
            entry["validation"] = summary = _summarize_scores(scores)
            # The sources are often perfectly separated, so the loss breaks ties of the EER.
            candidate["rank"] = [summary["eer"], summary["loss"]]
            threshold = self._choose_threshold(scores)
        elif self.out_of_fold is not None:
            candidate["scores"]["validation"] = self.out_of_fold.tolist()
            threshold = self._choose_threshold(make_scores(self.splits["train"], self.out_of_fold))
        else:
            threshold = self._choose_threshold(None)
        candidate["rank"] = rank or candidate["rank"]
        for name, subset in self._iterate_subsets():
            subset_values = {split: values[f"{split}_{name}"] for split in splits}
            subset.record_evaluation(step, subset_values, dict, candidate["rank"])
        if _is_improvement(candidate, self.state["chosen"]):
            self.state["chosen"] = candidate | {"threshold": threshold, "weights": copy_weights()}

        if "target" in values:
            summaries = {
                target: self._record_target(target, step, values["target"][rows])
                for target, rows in self._target_rows.items()
            }
            entry["target"] = average_metrics([*summaries.values()])
            if len(summaries) > 1:
                entry["targets"] = summaries
        self.state["history"].append(entry)
        return entry.get("validation", {})

    def _record_target(self, target: str, step: int, values: np.ndarray) -> dict[str, float]:
        """Updates the oracle and the last evaluations of `target`, and returns its summary."""
        summary = _summarize_scores(self._make_target_scores(target, values))
        latest = {"step": step, "scores": values.tolist()}
        candidate = latest | {"rank": [summary["eer"], -summary["auc"]]}
        if _is_improvement(candidate, self.state["oracle"].get(target)):
            self.state["oracle"][target] = candidate
        previous = self.state["last"].get(target, [])
        self.state["last"][target] = [*previous, latest][-LAST_TEN_COUNT:]
        return summary

    def collect_score_files(self) -> dict[str, tuple[Sequence[Sample], np.ndarray]]:
        """Returns samples and scores by file stem: the saved model's, and the oracle's."""
        files = {
            split: (self.splits[split], np.array(values))
            for split, values in self.state["chosen"]["scores"].items()
        }
        if self.one_class_bpcer:  # every reader of validation.csv needs both classes
            files["validation_live"] = files.pop("validation")
        if self.state["oracle"]:
            values = np.empty(len(self.splits["target"]))
            for target, oracle in self.state["oracle"].items():
                values[self._target_rows[target]] = oracle["scores"]
            files["target_oracle"] = self.splits["target"], values
        for name, subset in self._iterate_subsets():
            files |= {f"{stem}_{name}": file for stem, file in subset.collect_score_files().items()}
        return files

    def _evaluate_oracle(self, target: str, entry: Mapping[str, Any]) -> Metrics:
        """Returns the metrics of one recorded evaluation of `target`, at its own EER threshold."""
        return self.evaluation(self._make_target_scores(target, entry["scores"]), None)

    def _average_last_ten(self, target: str) -> Metrics:
        """Returns the mean over the last evaluations, each at its EER threshold on `target`."""
        entries = self.state["last"][target]
        results = [self._evaluate_oracle(target, entry) for entry in entries]
        latest = results[-1]
        means: Metrics = {"selection": "last_ten", "threshold": None, "hter_interval": None}
        means |= average_metrics(results)
        means |= {key: value for key, value in latest.items() if key in STEP_INDEPENDENT_KEYS}
        other_caveats = [entry for entry in latest["caveats"] if entry["kind"] not in FAILURE_KINDS]
        means["caveats"] = find_chance_caveats(means) + other_caveats
        means["steps"] = [entry["step"] for entry in entries]
        return means

    def _evaluate_chosen(self, scores: Scores) -> Metrics:
        chosen = self.state["chosen"]
        return self.evaluation(scores, chosen["threshold"]) | {"step": chosen["step"]}

    def _collect_target_metrics(self, target: str) -> dict[str, Metrics]:
        """Returns the metrics of `target` by selection."""
        by_selection = {}
        if "validation" in self.splits:
            values = np.array(self.state["chosen"]["scores"]["target"])[self._target_rows[target]]
            scores = self._make_target_scores(target, values)
            by_selection["source_selected"] = self._evaluate_chosen(scores)
        oracle = self.state["oracle"][target]
        by_selection["oracle"] = self._evaluate_oracle(target, oracle) | {"step": oracle["step"]}
        if len(self.state["last"][target]) == LAST_TEN_COUNT:
            by_selection["last_ten"] = self._average_last_ten(target)
        return by_selection

    def collect_results(self, target_name: str) -> ResultFields:
        """Returns the metrics of each selection, with the threshold, step and history.

        `target_name` names the target, unless there are several.
        """
        chosen = self.state["chosen"]
        targets = {name: self._collect_target_metrics(name) for name in self.state["oracle"]}
        if len(targets) > 1:
            targets[MEAN_TARGET] = average_selections([*targets.values()])
        elif targets:
            targets = {target_name: targets[ONLY_TARGET]}
        fields: ResultFields = {
            "targets": targets,
            "validation": None,
            "threshold": chosen["threshold"],
            "step": chosen["step"],
            "history": self.state["history"],
        }
        if self.one_class_bpcer:
            fields["one_class"] = chosen["one_class"]
        elif "validation" in self.splits:
            values = np.array(chosen["scores"]["validation"])
            validation = self._evaluate_chosen(make_scores(self.splits["validation"], values))
            caveat_kind = "tuned" if self.out_of_fold is None else "out_of_fold"
            validation["caveats"].append(build_caveat(caveat_kind))
            fields["validation"] = validation
        for name, subset in self._iterate_subsets():
            fields.setdefault("modalities", {})[name] = subset.collect_results(target_name)
        return fields
