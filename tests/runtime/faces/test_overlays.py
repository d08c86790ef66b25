"""Bars and guide overlays are removed, and real scenes are not."""

import cv2
import numpy as np
import pytest

from fastk import Predictor
from fastk.runtime.faces.overlays import extract_picture
from support.selfies import compress_jpeg, draw_ellipse, draw_selfie


@pytest.fixture(scope="module")
def image():
    return draw_selfie((250, 140, 140, 180), (640, 480))[0]


def add_bars(image, top, bottom, left, right, level=0):
    return np.pad(image, [(top, bottom), (left, right), (0, 0)], constant_values=level)


def add_oval(image, center, size, color):
    mask = draw_ellipse(np.zeros(image.shape[:2], np.uint8), center, size, 255)
    return np.where(mask[..., None] > 127, image, np.uint8(color))


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize(
    "bars", [(61, 61, 0, 0), (0, 0, 107, 108), (30, 90, 0, 0), (45, 45, 70, 70)]
)
def test_bars_are_removed_exactly(image, bars, level):
    picture = extract_picture(add_bars(image, *bars, level))
    assert np.array_equal(picture.image, image)
    assert picture.offset == (bars[2], bars[0])
    assert picture.window_area == (640 * 480 if all(bars) else np.inf)


@pytest.mark.parametrize("quality", [90, 50])
def test_compressed_bars_with_text_are_removed(image, quality):
    frame = add_bars(image, 61, 61, 0, 0)
    cv2.putText(frame, "12:00", (20, 40), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255))
    picture = extract_picture(compress_jpeg(frame, quality))
    assert (picture.image.shape, picture.offset) == (image.shape, (0, 61))


def test_real_bezel_is_kept(image):
    frame = add_bars(image, 61, 61, 0, 0, level=14).astype(float)
    frame += np.linspace(-5, 5, 640)[:, None]  # shading
    assert extract_picture(frame.clip(0, 255).astype(np.uint8)).image.shape == frame.shape


@pytest.mark.parametrize("box", [(250, 140, 140, 180), (200, 80, 240, 320), (60, 200, 90, 120)])
def test_person_before_overexposed_wall_is_kept(box):
    frame = draw_selfie(box, (640, 480), wall=(255, 255, 255))[0]
    frame[frame.min(axis=2) > 240] = 255
    picture = extract_picture(frame)
    assert np.array_equal(picture.image, frame)
    assert picture.window_area == np.inf


@pytest.mark.parametrize("color", [(255, 255, 255), (0, 0, 0), (20, 90, 240)])
@pytest.mark.parametrize("size", [(260, 340), (420, 560)], ids=["inside", "clipped"])
def test_guide_oval_is_cropped_and_extrapolated(image, color, size):
    frame = add_oval(image, (320, 240), size, color)
    picture = extract_picture(compress_jpeg(frame, 90))
    visible_area = (frame != color).any(axis=2).sum()
    assert picture.window_area == pytest.approx(visible_area, rel=0.15)
    assert picture.image.shape[1] == pytest.approx(size[0], abs=12)
    assert np.abs(picture.image - np.array(color)).max(axis=2).min() > 10


@pytest.mark.parametrize("seed", range(40))
def test_any_frame_gives_a_picture_inside_it(seed):
    rng = np.random.default_rng(seed)
    frame = np.full((*rng.integers(1, [3, 40, 300][seed % 3], 2), 3), rng.integers(256), np.uint8)
    for _ in range(rng.integers(4)):
        draw_ellipse(
            frame, rng.uniform(0, 300, 2), rng.uniform(1, 300, 2), rng.integers(256, size=3)
        )
    picture = extract_picture(frame)
    assert picture.image.size
    assert (np.add(picture.offset, picture.image.shape[1::-1]) <= frame.shape[1::-1]).all()


def test_removal_can_be_enabled_for_a_model_that_leaves_it_unset(scene_export):
    predictor = Predictor(scene_export, overrides={"protocol.crop.remove_overlays": True})
    assert predictor.batch_scorer.cropper.settings.remove_overlays
