"""A plugin that makes an export take 0.1 s for each crop, and counts the crops in a file."""

import os
import time

from fastk.runtime.export import OnnxScorer


def score_slowly(graph, crops, captions, score=OnnxScorer.__call__):
    with open(os.environ["CROP_LOG"], "a") as log:  # noqa: PTH123
        log.write("." * len(crops))
    time.sleep(0.1 * len(crops))
    return score(graph, crops, captions)


OnnxScorer.__call__ = score_slowly
