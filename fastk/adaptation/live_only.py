"""Checks a model on live captures alone.

No score, threshold or limit changes. An attack's feature is close to that of the live face that it
shows, so whatever raises one score raises the other, and only attacks could measure by how much.
"""

from collections.abc import Sequence

import numpy as np

from fastk.adaptation.encoding import encode_set
from fastk.batching.feature_cache import FeatureCache
from fastk.data.limit_relaxation import find_files_within_limits
from fastk.errors import UserError
from fastk.runs.saved_model import REJECT_NO_FACE
from fastk.runs.saved_run import SavedRun
from fastk.structures import Sample

MIN_IMAGE_COUNT = 8


def check_live_captures(run: SavedRun, samples: Sequence[Sample]) -> list[str]:
    """Returns notes on how many of `samples` are rejected. Raises if half score as attacks."""
    prepared = run.prepare_samples(samples, REJECT_NO_FACE)
    image_count = len({crop.content for crop in prepared.crops})
    if image_count < MIN_IMAGE_COUNT:
        raise UserError(
            f"Checking live captures alone needs {MIN_IMAGE_COUNT} different images of faces, "
            f"and there are {image_count}. Add captures."
        )
    scores = encode_set(prepared, FeatureCache(run.model)).pool_scores()
    is_spoof = scores < run.threshold
    face_count = np.isfinite(scores).sum()
    if 2 * is_spoof.sum() >= face_count and not run.config["trust_labels"]:
        raise UserError(
            f"Nothing was written. {is_spoof.sum()} of {face_count} files that are labelled live "
            "score as attacks, so the labels are probably wrong. If they are right, add attacks "
            "from the same camera: live captures alone cannot correct the model."
        )
    is_retry = ~find_files_within_limits(prepared, run.config.get("limits"))
    return [
        "There are only live captures, so the model's scores, threshold and limits are unchanged. "
        "To change them, add attacks from the same camera.",
        f"Of {face_count} files with a face, it rejects {(is_spoof & ~is_retry).sum()} by their "
        f"scores, and {is_retry.sum()} as retry by its limits. No attack was tested.",
        *prepared.collect_caveats("train", set()),
    ]
