"""A limit is lowered for a camera whose captures are typically below it."""

from pathlib import Path

import numpy as np
import pytest

from fastk.data.limit_relaxation import _relax_limit
from fastk.structures import Sample


@pytest.mark.parametrize(
    ("file_count", "spoof_value", "expected"), [(20, 1.0, 0.9), (19, 1.0, 1.15), (20, 3.0, 1.15)]
)
def test_one_camera_lowers_a_limit_among_many_others(file_count, spoof_value, expected):
    samples, values = [], []
    for live, value in ((True, 1.0), (False, spoof_value)):
        for index in range(file_count + 200):
            is_tight = index < file_count
            domain, video = ("tight", f"{live}") if is_tight else ("wide", f"{live}{index}")
            samples.append(Sample(Path(f"{live}{index}.png"), live, domain=domain, video=video))
            values.append(value if is_tight else 3.0)
    limit, cause = _relax_limit("too_close", 1.15, samples, np.array(values))
    assert limit == pytest.approx(expected)
    assert ("20 of 20 spoof files of tight" in cause) == (expected < 1.15)
