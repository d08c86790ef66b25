"""In `watch`, `live` needs frames that are new and recent."""

import time
from pathlib import Path

import cv2
import numpy as np
import pytest

import fastk
from fastk.runtime.export import OnnxScorer
from support.scenes import draw_scene
from support.training import write_video

LIVE = (True, 10, 20, 60)


def render_face(shift=0.0):
    """A smooth live patch, moved sideways by `shift` pixels."""
    texture = np.random.default_rng(0).integers(40, 160, (12, 12, 3)) + np.array([70, 0, 0])
    matrix = np.array([[6, 0, shift - 3], [0, 6, -3]])
    image = np.zeros((96, 160, 3), np.uint8)
    image[20:80, 10:70] = cv2.warpAffine(texture.astype(np.float32), matrix, (60, 60))
    return image


def reencode_frame(image, quality):
    jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cv2.imdecode(jpeg, cv2.IMREAD_COLOR)


def watch_frames(model, frames, codec="ffv1"):
    events = fastk.watch(model, write_video(Path("a.mkv"), frames, codec))
    return [event.reason or event.label for event in events if event.face]


FROZEN_FRAMES = {
    "identical": lambda index: render_face(),
    "re-encoded": lambda index: reencode_frame(render_face(), 70 + 7 * index % 26),
    "exposure drift": lambda index: cv2.convertScaleAbs(render_face(), alpha=1 - index / 500),
    "clock overlay": lambda index: cv2.putText(
        render_face(), str(index), (90, 90), 0, 1, (25,) * 3
    ),
    "two alternating": lambda index: draw_scene(LIVE, seed=index % 2),
}


@pytest.mark.parametrize("create_frame", FROZEN_FRAMES.values(), ids=FROZEN_FRAMES)
def test_frozen_source_is_never_live(scene_export, create_frame):
    assert watch_frames(scene_export, [*map(create_frame, range(45))]) == ["frozen", "no_face"]


def test_live_is_withdrawn_when_the_source_freezes_and_returns_when_it_moves(scene_export):
    seeds = [*range(25), *[24] * 45, *range(25, 50)]
    states = watch_frames(scene_export, [draw_scene(LIVE, seed=seed) for seed in seeds], "libx264")
    assert states == ["live", "frozen", "live", "no_face"]


def test_subpixel_sway_stays_live(scene_export):
    frames = [render_face(shift=0.3 * np.sin(index / 6)) for index in range(75)]
    assert watch_frames(scene_export, frames) == ["live", "no_face"]


def test_live_expires_while_a_frame_is_being_scored(scene_export, monkeypatch):
    slow_calls = []

    def score_crops(graph, crops, captions, score=OnnxScorer.__call__):
        if len(crops) > 1:
            slow_calls.append("started")
            time.sleep(2)
            slow_calls.append("finished")
        return score(graph, crops, captions)

    monkeypatch.setattr(OnnxScorer, "__call__", score_crops)
    crowd = draw_scene(*[(True, 20 * index, 0, 16) for index in range(8)])
    frames = [draw_scene(LIVE, seed=index) for index in range(25)] + [crowd] * 50
    events = fastk.watch(scene_export, write_video(Path("a.avi"), frames))
    assert next(events).label == "live"
    assert (next(events).label, slow_calls) == ("retry", ["started"])
    events.close()


def test_model_slower_than_the_timeout_is_never_live(scene_export, monkeypatch):
    def score_crops(graph, crops, captions, score=OnnxScorer.__call__):
        time.sleep(0.7)
        return score(graph, crops, captions)

    monkeypatch.setattr(OnnxScorer, "__call__", score_crops)
    frames = [draw_scene(LIVE, seed=index) for index in range(80)]
    assert watch_frames(scene_export, frames) == ["too_slow", "no_face"]
