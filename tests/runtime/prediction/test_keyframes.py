"""A clip's label from keyframes equals its label from the exact score of every judged frame."""

from pathlib import Path

import numpy as np
import pytest

import fastk as package
from fastk.runtime.faces.inputs import Crop
from fastk.runtime.prediction.captures import Capture, Detection
from fastk.runtime.prediction.decision import CaptureScores
from fastk.runtime.prediction.keyframes import score_clip
from fastk.runtime.prediction.scoring import BatchScorer
from support.scenes import draw_scene
from support.training import get_tiny_backbone_overrides, write_video

FRAME_COUNT = 26
FRAMES = np.arange(FRAME_COUNT)
CONFIG = "pretrained/default"


def compare_labels(scenes, textures=0, grey_levels=100, cut_frames=()):
    """Takes each frame's two terms and colour. Returns its label, and the count of exact scores."""
    scenes, textures, grey_levels, _ = np.broadcast_arrays(scenes, textures, grey_levels, FRAMES)
    capture = Capture(
        None,
        [Detection(int(index), (0, 0, 60, 60)) for index in FRAMES],
        timelines=[FRAMES.tolist()],
        cut_frames=[*cut_frames],
    )
    images = (np.full((32, 32, 3), level, np.uint8) for level in grey_levels)
    crops = [Crop.from_arrays({"image": image}, Path(), i) for i, image in enumerate(images)]
    exact_scores, scored_frames = (scenes + textures).astype(float), []

    def score_crops(batch):
        scored_frames.extend(crop.frame for crop in batch)
        return exact_scores[[crop.frame for crop in batch]]

    scores = score_clip(capture, crops, ["image"], score_crops, lambda _: textures, 0)
    actual, expected = CaptureScores(capture, scores), CaptureScores(capture, exact_scores)
    assert actual.decide(0).label == expected.decide(0).label
    assert actual.find_suspect_frames(0) == expected.find_suspect_frames(0)
    assert len(scored_frames) == len({*scored_frames})
    return actual.decide(0).label, len(scored_frames)


@pytest.mark.parametrize(("scene", "label"), [(6, "live"), (-6, "spoof")])
def test_clear_clip_needs_four_keyframes(scene, label):
    assert compare_labels(scene) == (label, 4)


def test_clip_near_the_threshold_is_scored_exactly():
    assert compare_labels(np.where(FRAMES < 10, 1, -1)) == ("spoof", FRAME_COUNT)


@pytest.mark.parametrize("start", range(0, FRAME_COUNT - 3, 5))
@pytest.mark.parametrize("length", [1, 3])
def test_brief_attack_between_keyframes_is_found(start, length):
    is_attack = np.isin(FRAMES, range(start, start + length))
    attack, label = np.where(is_attack, -14, 0), "spoof" if length == 3 else "live"
    assert compare_labels(6, textures=attack)[0] == label
    assert compare_labels(6 + attack, grey_levels=100 + 20 * is_attack)[0] == label


def test_keyframe_does_not_represent_another_shot():
    assert compare_labels(np.where(FRAMES < 20, 6, -6), cut_frames=[20])[0] == "spoof"


def test_labels_match_for_random_clips():
    rng = np.random.default_rng(0)
    results = [
        compare_labels(
            rng.uniform(-6, 6) + rng.uniform(-1.2, 1.2, FRAME_COUNT),
            rng.normal(0, 1.5, FRAME_COUNT),
            rng.integers(90, 130, FRAME_COUNT),
        )
        for _ in range(100)
    ]
    assert {label for label, count in results if count < FRAME_COUNT} == {"live", "spoof"}


@pytest.mark.usefixtures("shallow_minifasnet")
def test_run_and_export_estimate_only_the_scene_term():
    overrides = get_tiny_backbone_overrides(CONFIG) | {"protocol.crop.detector.type": "Patches"}
    overrides |= {"model.head.texture": 1000}
    run = package.load(CONFIG, overrides)
    clip = write_video(Path("a.avi"), [draw_scene((True, 40, 25, 40), seed=i) for i in range(30)])
    without_scene = package.Predictor(CONFIG, overrides=overrides | {"model.head.scene": 0})
    crops = without_scene.batch_scorer.reader.read_capture(clip).crops
    expected_textures = without_scene.batch_scorer.score_crops(crops)
    for model in (run, run.export("export")):
        predictor = package.Predictor(model, threshold=-1e4)
        textures = predictor.model.create_texture_scorer()(crops)
        assert textures == pytest.approx(expected_textures, abs=1e-3)
        exact = BatchScorer(predictor.model, exact=True).score_source(clip).scores
        is_exact = np.isclose([face.score for face in predictor(clip).faces], exact, 0, 1e-4)
        assert 4 <= is_exact.sum() < len(exact)
        at_threshold = package.Predictor(model, threshold=float(np.median(exact)))(clip)
        assert [face.score for face in at_threshold.faces] == pytest.approx(exact, abs=1e-3)
