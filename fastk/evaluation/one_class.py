"""Selects a threshold from live scores alone."""

from collections.abc import Sequence

import numpy as np

from fastk.evaluation.run_results import OneClassRecord
from fastk.runtime.validation_scores import group_scores
from fastk.structures import Sample


def select_live_threshold(
    samples: Sequence[Sample], values: np.ndarray, bpcer: float
) -> tuple[float, OneClassRecord]:
    """Returns the highest threshold that rejects a new live clip at most at `bpcer`, with a record.

    If the clips are too few for that rate, the threshold is their lowest score.

    Args:
        samples: N live samples that were not trained on.
        values: Their scores, [N]. NaN, for a sample with no face, is ignored.
        bpcer: The requested rate.
    """
    group, _ = group_scores([*zip(samples, values.tolist(), strict=True)])
    clip_count = len(group.clips)
    error_count = max(group.count_allowed_errors(bpcer), 0)
    threshold = sorted(group.scores)[error_count * len(group.scores) // clip_count]
    expected_bpcer = (error_count + 1) / (clip_count + 1)
    return threshold, {"bpcer": bpcer, "expected_bpcer": expected_bpcer, "clips": clip_count}
