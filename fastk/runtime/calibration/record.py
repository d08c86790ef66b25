"""What a calibrated model stores about the captures that set its threshold."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, cast

from fastk.runtime.common.json_files import require_keys
from fastk.runtime.validation_scores import ScoredSamples

SELECTION_PREFIX = "calibrated:"
RECORD_TYPES = {"data": str, "selection": str, "threshold": int | float, "sha256": list}


class CalibrationRecord(TypedDict):
    """The key `calibration` of a model's results."""

    data: str  # the name of the directory or manifest
    selection: str  # such as "calibrated:apcer=0.05"
    threshold: float
    sha256: list[str]  # of each capture; they are in the model's `trained_on` too


@dataclass(frozen=True)
class Calibration:
    """All that the calibrated copy of a model stores anew."""

    record: CalibrationRecord
    samples: ScoredSamples
    trained_on: Set[str]  # with the digests of `samples`
    notes: Sequence[str]


def read_calibration(
    results: Mapping[str, Any], threshold: float, file: Path
) -> CalibrationRecord | None:
    """Returns the record in `results`, which are from `file`, if it set the stored `threshold`.

    A run that was adapted later inherits the record, but has another threshold.
    """
    if results.get("calibration") is None:
        return None
    record = require_keys({**results}, file, {"calibration": dict})["calibration"]
    require_keys(record, file, RECORD_TYPES)
    return cast(CalibrationRecord, record) if record["threshold"] == threshold else None


def get_calibration_digests(record: CalibrationRecord | None) -> set[str]:
    return {*record["sha256"]} if record else set()
