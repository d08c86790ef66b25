"""A capture that hides the evidence is `retry`, with a reason that names the cause."""

import numpy as np
import pytest

from fastk import Predictor
from fastk.config.loading import load_config
from fastk.model_evaluation.conditions import CONDITIONS
from fastk.runtime.faces.detectors import YuNet
from fastk.runtime.faces.quality import MEASURES, find_quality_failure, measure_quality
from fastk.runtime.prediction.predictions import ADVICE
from support.selfies import draw_ellipse, draw_selfie, get_face
from support.training import get_tiny_backbone_overrides

CONFIG = "pretrained/tiny"
WEBCAM = {"box": (250, 140, 140, 180), "size": (640, 480)}


@pytest.fixture(scope="module")
def limits():
    return dict(load_config(CONFIG).limits) | {"blurred": None}  # a drawing has no skin texture


@pytest.fixture(scope="module")
def predictor(limits):
    crop = {"protocol.crop.detector.type": "SkinEllipse", "protocol.crop.remove_overlays": True}
    overrides = get_tiny_backbone_overrides(CONFIG) | crop
    overrides |= {f"limits.{name}": limit for name, limit in limits.items()}
    return Predictor(CONFIG, threshold=-1e9, overrides=overrides)


def apply_condition(name, level, **options):
    return np.ascontiguousarray(CONDITIONS[name].degrade(*draw_selfie(**options), level))


def test_every_measure_has_advice():
    assert MEASURES.keys() <= ADVICE.keys()


@pytest.mark.parametrize("options", [{}, WEBCAM, WEBCAM | {"wall": (180, 175, 150)}])
def test_unedited_capture_is_judged(predictor, options):
    assert predictor(draw_selfie(**options)[0], "rgb").label == "live"


@pytest.mark.parametrize(
    ("condition", "level", "reason"),
    [
        ("guide oval", 1.7, "scene_hidden"),
        ("padded crop", 1.5, "scene_hidden"),
        ("closeness", 1.5, "low_resolution"),
        ("background blur", 8, "background_blurred"),
    ],
)
def test_hidden_scene_is_retry(predictor, condition, level, reason):
    prediction = predictor(apply_condition(condition, level, **WEBCAM), "rgb")
    assert (prediction.label, prediction.reason) == ("retry" if reason else "live", reason)


def test_wide_window_is_judged(predictor):
    image = draw_selfie((280, 180, 80, 100), (640, 480))[0]
    assert predictor(np.pad(image, [(50, 50), (80, 80), (0, 0)]), "rgb").label == "live"


def test_bars_change_no_score_and_shift_the_coordinates(predictor):
    (expected,) = predictor(draw_selfie(**WEBCAM)[0], "rgb").faces
    frame = apply_condition("bars", 25, **WEBCAM)
    box = tuple(np.add(expected.box, [0, 120, 0, 0]))
    for options in ({}, {"boxes": [box]}):
        (actual,) = predictor(frame, "rgb", **options).faces
        assert (actual.score, actual.box) == (expected.score, box)
        assert np.allclose(actual.landmarks, np.add(expected.landmarks, [0, 120]))


@pytest.mark.parametrize("tint", [(1, 1, 1), (1, 0.8, 0.95), (1, 0.85, 0.65)])
def test_monochrome_is_retry(limits, tint):
    image = np.uint8(apply_condition("grayscale", 100, **WEBCAM) * tint)
    assert (
        find_quality_failure(measure_quality(image, get_face(WEBCAM["box"])), limits) == "no_color"
    )


@pytest.mark.parametrize("skin_scale", [1.15, 0.45])
@pytest.mark.parametrize("mask_color", [None, (150, 195, 225), (240, 240, 240), (20, 20, 20)])
@pytest.mark.parametrize("has_glasses", [False, True])
def test_occluded_needs_both_mask_and_glasses(limits, skin_scale, mask_color, has_glasses):
    image, face = draw_selfie(**WEBCAM, skin_scale=skin_scale)
    if mask_color:
        draw_ellipse(image, face.landmarks[3:].mean(axis=0), (135, 90), mask_color)
    for eye in face.landmarks[: 2 * has_glasses]:
        draw_ellipse(image, eye, (55, 40), (12, 12, 15))
    expected = "occluded" if mask_color and has_glasses else None
    assert find_quality_failure(measure_quality(image, face), limits) == expected


@pytest.mark.parametrize(
    ("confidences", "is_turned"),
    [
        ([0, 0, 0, 0], False),  # a covered head, detected at no rotation
        ([0.62, 0.7, 0, 0], False),
        ([0.93, 0.88, 0.9, 0.87], False),
        ([0.7, 0.93, 0, 0], True),
        ([0.85, 0, 0.92, 0], True),
    ],
)
def test_turned_needs_a_confident_rotated_detection(limits, confidences, is_turned):
    detector, remaining = YuNet.__new__(YuNet), iter(2 * confidences)
    detector._predict_candidates = lambda _: (np.array([*filter(None, [next(remaining)])]), None)
    assert (detector.uprightness(*draw_selfie(**WEBCAM)) < limits["turned"]) == is_turned
