"""Measures how well properties unrelated to liveness, such as image size, separate the classes."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from fastk.audit.measures import FileMeasurements
from fastk.data.modality_checks import MAX_MISSING_RATE_GAP
from fastk.evaluation.metrics import Scores, compute_auc
from fastk.structures import MODALITIES

MIN_FLAGGED_AUC = 0.8
MIN_Z_SCORE = 3  # standard errors above 0.5; a small sample often has a high AUC by chance
MAX_CATEGORY_COUNT = 8
SUFFIX_ALIASES = {
    ".jpeg": ".jpg",
    ".jfif": ".jpg",
    ".tiff": ".tif",
    ".heif": ".heic",
    ".mpeg": ".mpg",
}
UNITS = {"face_size": "px", "brightness": "of 255", "clip_length": "frames"}
PRESENCE_FEATURES = {f"has_{name}": name for name in MODALITIES[1:]}
FEATURES = (
    "image_size",
    "face_size",
    "brightness",
    "file_type",
    "clip_length",
    "distance",
    *PRESENCE_FEATURES,
)
# A model is told which modalities are absent, so a small gap between the classes is already a cue.
MIN_FLAGGED_PRESENCE_AUC = 0.5 + MAX_MISSING_RATE_GAP / 2

LabeledValues = list[tuple[float, bool]]  # (value, is live)


@dataclass(frozen=True)
class Shortcut:
    """How well one property separates the classes in one domain."""

    domain: str | None  # None for all the data together
    feature: str
    auc: float  # from 0.5 to 1, whichever class has the higher values
    flagged: bool
    live: str  # each class's typical value
    spoof: str


def _encode_categories(
    categories: Sequence[Hashable], files: Sequence[FileMeasurements]
) -> LabeledValues:
    """Categories have no order, so each file gets the live fraction of its category."""
    pairs = [(category, file.sample.live) for category, file in zip(categories, files, strict=True)]
    totals = Counter(categories)
    live_counts = Counter(category for category, live in pairs if live)
    return [(live_counts[category] / totals[category], live) for category, live in pairs]


def _format_size(file: FileMeasurements) -> str:
    return f"{file.width:.0f}x{file.height:.0f}"


def _get_file_type(file: FileMeasurements) -> str:
    suffix = file.sample.path.suffix.lower()
    return SUFFIX_ALIASES.get(suffix, suffix)


def _encode_sizes(files: Sequence[FileMeasurements]) -> LabeledValues:
    """Treats a few distinct sizes as categories, to keep orientation. Otherwise uses the area."""
    sizes = [_format_size(file) for file in files]
    if len(set(sizes)) <= min(MAX_CATEGORY_COUNT, max(2, len(files) // 10)):
        return _encode_categories(sizes, files)
    return [(file.width * file.height, file.sample.live) for file in files]


def _get_clip_lengths(files: Sequence[FileMeasurements]) -> LabeledValues:
    """Returns the length of each clip: a video, or the images that name the same video."""
    images = (file.sample for file in files if math.isnan(file.length))
    clips = Counter((s.domain, s.video, s.live) for s in images if s.video)
    videos = [(file.length, file.sample.live) for file in files if not math.isnan(file.length)]
    return videos + [(count, live) for (*_, live), count in clips.items()]


def _extract_features(files: Sequence[FileMeasurements]) -> dict[str, LabeledValues]:
    presence = {
        feature: [(float(bool(file.sample.get_plane(name))), file.sample.live) for file in files]
        for feature, name in PRESENCE_FEATURES.items()
        if any(file.sample.get_plane(name) for file in files)
    }
    with_depth = (file for file in files if not math.isnan(file.distance))
    return {
        "image_size": _encode_sizes(files),
        "face_size": [(file.face_size, file.sample.live) for file in files if file.face_size > 0],
        "brightness": [(file.brightness, file.sample.live) for file in files],
        "file_type": _encode_categories([_get_file_type(file) for file in files], files),
        "clip_length": _get_clip_lengths(files),
        "distance": [(file.distance, file.sample.live) for file in with_depth],
        **presence,
    }


def _format_typical_value(
    feature: str, files: Sequence[FileMeasurements], values: Sequence[float]
) -> str:
    if feature == "image_size":
        by_area = sorted(files, key=lambda file: file.width * file.height)
        return _format_size(by_area[len(files) // 2])
    if feature == "file_type":
        return Counter(map(_get_file_type, files)).most_common(1)[0][0]
    if feature in PRESENCE_FEATURES:
        return f"{np.mean(values):.0%} of files"
    if feature == "distance":  # in the file's unit, which is not known
        return f"{np.median(values):.5g}"
    return f"{np.median(values):.0f} {UNITS[feature]}"


def _compute_null_variance(live: Sequence[float], spoof: Sequence[float]) -> float:
    """Returns the variance of the AUC under the null hypothesis of the Mann-Whitney test."""
    total = len(live) + len(spoof)
    ties = sum(n**3 - n for n in Counter([*live, *spoof]).values()) / (total * (total - 1))
    return (total + 1 - ties) / (12 * len(live) * len(spoof))


def measure_shortcuts(domain: str | None, files: Sequence[FileMeasurements]) -> list[Shortcut]:
    """Returns a Shortcut for each feature that both classes have. `domain` only labels them."""
    shortcuts = []
    for feature, values in _extract_features(files).items():
        live = [value for value, is_live in values if is_live]
        spoof = [value for value, is_live in values if not is_live]
        if not (live and spoof):
            continue
        feature_auc = compute_auc(Scores(live + spoof, np.arange(len(values)) < len(live)))
        feature_auc = max(feature_auc, 1 - feature_auc)
        is_significant = (feature_auc - 0.5) ** 2 >= MIN_Z_SCORE**2 * _compute_null_variance(
            live, spoof
        )
        min_auc = MIN_FLAGGED_PRESENCE_AUC if feature in PRESENCE_FEATURES else MIN_FLAGGED_AUC
        is_flagged = feature_auc >= min_auc and is_significant
        typical_live = _format_typical_value(
            feature, [file for file in files if file.sample.live], live
        )
        typical_spoof = _format_typical_value(
            feature, [file for file in files if not file.sample.live], spoof
        )
        shortcuts.append(
            Shortcut(domain, feature, feature_auc, is_flagged, typical_live, typical_spoof)
        )
    return shortcuts
