"""Measures HTER before and after `fastk adapt`, over random draws of the target's captures.

python benchmarks/adapt.py RUN ... [--shots 5] [--draws 20]

Each RUN has a target of images, as the folds of `--protocol own_leave_domain` can.
"""

import argparse
from collections.abc import Iterator
from statistics import fmean

import numpy as np
from tabulate import tabulate

from fastk.adaptation.adapt import estimate_margin
from fastk.adaptation.correction import fit_correction
from fastk.adaptation.encoding import encode_set, encode_source_data
from fastk.batching.feature_cache import FeatureCache
from fastk.evaluation.metrics import Scores, compute_hter
from fastk.runs.saved_run import SavedRun

OTHER_FRAMES, OTHER_SUBJECTS, SOURCES = TEST_SETS = ("Other frames", "Other people", "Sources")
HterPair = tuple[float, float]  # before and after adaptation


def run_trials(run: SavedRun, shot_count: int, draw_count: int) -> Iterator[tuple[str, HterPair]]:
    """Yields the name of a test set and its HTERs, for each draw of `shot_count` per class."""
    cache = FeatureCache(run.model)
    rng = np.random.default_rng(0)
    target = encode_set(run.prepare_samples(run.partition.splits["target"]), cache)
    anchors, source = encode_source_data(run, cache, run.validation_scores)
    is_live = target.is_live
    sample_subjects = np.array([sample.subject for sample in target.prepared.samples])
    subjects = sample_subjects[target.prepared.sample_indices]
    subject_names = np.unique(subjects)

    def draw_shots(mask: np.ndarray) -> np.ndarray:
        classes = np.flatnonzero(mask & is_live), np.flatnonzero(mask & ~is_live)
        return np.concatenate([rng.choice(rows, shot_count, replace=False) for rows in classes])

    for draw_index in range(draw_count):
        shots = draw_shots(np.ones_like(is_live))
        cases = [(shots, OTHER_FRAMES, target, ~np.isin(np.arange(len(is_live)), shots))]
        if source:
            cases.append((shots, SOURCES, source, np.ones_like(source.is_live)))
        if len(subject_names) > 1:
            is_subject = subjects == subject_names[draw_index % len(subject_names)]
            cases.append((draw_shots(is_subject), OTHER_SUBJECTS, target, ~is_subject))
        for rows, name, data, test_mask in cases:
            margin = estimate_margin(run.validation_scores, target.scores[rows])
            subset = target.features[rows], target.scores[rows], is_live[rows]
            correction = fit_correction(*subset, anchors, run.threshold, margin)
            corrected_scores = data.scores + correction(data.features)
            before = Scores(data.scores[test_mask], data.is_live[test_mask])
            after = Scores(corrected_scores[test_mask], data.is_live[test_mask])
            hters = compute_hter(before, run.threshold), compute_hter(after, correction.threshold)
            yield name, hters


def format_means(pairs: list[HterPair]) -> str:
    return " -> ".join(f"{100 * fmean(column):.1f}" for column in zip(*pairs, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--shots", type=int, default=5, help="of each class")
    parser.add_argument("--draws", type=int, default=20)
    arguments = parser.parse_args()
    rows = []
    run_means: dict[str, list[HterPair]] = {name: [] for name in TEST_SETS}
    for path in arguments.runs:
        run = SavedRun(path)
        pairs_by_set: dict[str, list[HterPair]] = {name: [] for name in TEST_SETS}
        for name, pair in run_trials(run, arguments.shots, arguments.draws):
            pairs_by_set[name].append(pair)
        rows.append([run.partition.target_name, *map(format_means, pairs_by_set.values())])
        for name, pairs in pairs_by_set.items():
            if pairs:
                before, after = np.mean(pairs, axis=0)
                run_means[name].append((before, after))
    rows.append(["mean", *map(format_means, run_means.values())])
    print(tabulate(rows, ["HTER, %", *TEST_SETS]))


if __name__ == "__main__":
    main()
