"""Frame selection, alignment and caching of face crops."""

import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from fastk.cache import storage as cache
from fastk.data.file_cropper import Frames
from fastk.data.media_files import open_media
from fastk.errors import UserError
from fastk.registry import FACE_DETECTORS
from fastk.runtime.faces.detectors import Face, WholeImage
from fastk.runtime.faces.geometry import TEMPLATE, crop_aligned_face
from support.training import create_cropper, touch_files, write_image, write_video

CODECS = [("a.avi", "mjpeg"), ("a.mov", "prores"), ("a.mp4", "libx264"), ("a.avi", "mpeg4")]


@FACE_DETECTORS.register_module()
class RedIsFace(WholeImage):
    calls = 0

    def __init__(self, level=128):
        self.level = level

    def detect(self, image):
        RedIsFace.calls += image.shape[:2] == (32, 48)  # excludes the cache's probe images
        return super().detect(image) if image[..., 0].mean() > self.level else []


def make_numbered_frames(count, faces=None):
    """Returns frames whose green encodes their index, and whose red is high if in `faces`."""
    faces = range(count) if faces is None else faces
    return [
        np.full((32, 48, 3), (220 if i in faces else 30, 20 + 7 * i, 90), np.uint8)
        for i in range(count)
    ]


def decode_frame_index(image):
    return round((image[..., 1].mean() - 20) / 7)


def crop_file(path, count=2, start=6, size=16, level=128, **options):
    cropper = create_cropper(size, dict(type="RedIsFace", level=level), **options)
    return cropper.crop_files({path: Frames(count, start)})[path].crops


def test_span_limits_the_selection_to_the_first_frames():
    path = write_video(Path("a.avi").absolute(), make_numbered_frames(20))
    cropper = create_cropper(16, dict(type="RedIsFace"))
    for span, expected in ((None, [0, 5, 10, 15]), (8, [0, 2, 4, 6]), (60, [0, 5, 10, 15])):
        crops = cropper.crop_file(path, Frames(4, span=span)).crops
        assert [decode_frame_index(crop.image) for crop in crops] == expected


def count_detections(action):
    before = RedIsFace.calls
    action()
    return RedIsFace.calls - before


@pytest.mark.parametrize(("name", "codec"), CODECS)
@pytest.mark.parametrize(("length", "expected"), [(25, [6, 18]), (10, [6, 9]), (1, [0])])
def test_requested_frames_are_cropped(name, codec, length, expected):
    crops = crop_file(write_video(Path(name), make_numbered_frames(length), codec))
    assert (
        [decode_frame_index(crop.image) for crop in crops]
        == [crop.frame for crop in crops]
        == expected
    )


@pytest.mark.parametrize(("faces", "nearest"), [({2, 9}, 9), ({4, 8}, 4), ({29}, 29), ({0, 13}, 0)])
def test_nearest_frame_with_face_is_used(faces, nearest):
    (face_crop,) = crop_file(
        write_video(Path("a.mp4"), make_numbered_frames(30, faces), "libx264"), count=1
    )
    assert (decode_frame_index(face_crop.image), face_crop.frame, face_crop.fallback) == (
        nearest,
        nearest,
        "",
    )


@pytest.mark.parametrize(
    ("faces", "expected"), [((), []), ({17}, [17]), (range(1501, 1520), [1504])]
)
def test_face_search_is_bounded_in_long_video(faces, expected):
    face, blank = make_numbered_frames(2, faces={0})
    video = write_video(Path("a.avi"), [face if i in faces else blank for i in range(2048)])
    crops = []
    assert count_detections(lambda: crops.extend(crop_file(video, count=1))) < 300
    assert [crop.frame for crop in crops] == expected


def test_no_face_gives_no_crop_or_centre_fallback():
    video = write_video(Path("a.avi"), make_numbered_frames(20, faces=()))
    assert crop_file(video) == []
    assert [
        (decode_frame_index(crop.image), crop.fallback)
        for crop in crop_file(video, no_face="centre")
    ] == [
        (6, "centre"),
        (16, "centre"),
    ]


def test_wrong_declared_length_is_ignored():
    video = write_video(Path("a.avi"), make_numbered_frames(30))
    data = video.read_bytes()
    video.write_bytes(data[: data.index(b"idx1") * 9 // 10])
    capture = cv2.VideoCapture(str(video))
    declared = capture.get(cv2.CAP_PROP_FRAME_COUNT)
    decoded = len(list(iter(capture.grab, False)))
    assert decoded < declared == 30
    assert decoded - 1 <= len(open_media(video)) <= decoded  # the truncated frame may be dropped


@pytest.mark.parametrize(("name", "codec"), CODECS[1:3])
@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_video_rotation_matches_opencv(name, codec, rotation):
    frame = np.zeros((32, 48, 3), np.uint8)
    frame[:16, :16] = 255
    video = write_video(Path(name), [frame] * 2, codec, rotation)
    ((_, actual),) = open_media(video).read_frames({0})
    expected = cv2.VideoCapture(str(video)).read()[1]
    assert actual[4, 4].mean() < 50
    assert np.abs(actual.astype(int) - expected).mean() < 5


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[274] = 6  # rotate 90 degrees clockwise
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :16, 0] = 255
    Image.fromarray(stored).save("é.jpg", exif=exif)
    ((_, image),) = open_media(Path("é.jpg")).read_frames({0})
    assert image.shape == (48, 32, 3)
    assert image[4, -4].tolist() == pytest.approx([255, 0, 0], abs=10)


@pytest.mark.parametrize("margin", [0.0, 0.37, 0.6])
@pytest.mark.parametrize("scale", [40, 300])
def test_alignment_maps_landmarks_to_template(margin, scale):
    points = (TEMPLATE - 0.5 - 0.5j) * scale * np.exp(0.5j) + 500 + 400j
    landmarks = np.c_[points.real, points.imag]
    image = np.zeros((800, 1000, 3), np.uint8)
    for channel, point in enumerate(landmarks[[0, 1, 4]]):
        cv2.circle(image, point.round().astype(int), scale // 12, np.eye(3)[channel] * 255, -1)
    face = crop_aligned_face(image, Face(np.zeros(4), landmarks), 100, margin)
    for channel, (x, y) in enumerate([(0.23, 0.21), (0.77, 0.21), (0.74, 0.78)]):
        centroid = np.argwhere(face[..., channel] > 127).mean(axis=0)[::-1]
        assert centroid == pytest.approx(
            100 * (np.array([x, y]) + margin) / (1 + 2 * margin), abs=2
        )


def test_crop_is_shifted_inside_frame():
    ramps = np.dstack([*np.meshgrid(np.arange(100) * 2, np.arange(120) * 2), np.zeros((120, 100))])
    points = TEMPLATE * 80 + 25 + 35j
    face = Face(np.zeros(4), np.c_[points.real, points.imag])
    assert (crop_aligned_face(ramps.astype(np.uint8), face, 100, 0.37) == ramps[20:]).all()


def test_downscaling_is_antialiased():
    stripes = np.zeros((1000, 1000, 3), np.uint8)
    stripes[:, ::2] = 255
    points = TEMPLATE * 530 + 200 + 200j
    assert (
        crop_aligned_face(
            stripes, Face(np.zeros(4), np.c_[points.real, points.imag]), 64, 0.1
        ).std()
        < 10
    )


def test_cache_hits_for_copied_file_and_shared_frame():
    video = write_video(Path("a.avi"), make_numbered_frames(20))
    assert count_detections(lambda: crop_file(video, count=1)) == 1
    assert count_detections(lambda: crop_file(video)) == 1
    assert count_detections(lambda: crop_file(shutil.copy(video, Path("b.avi")))) == 0


@pytest.mark.parametrize("change", [dict(size=8), dict(margin=0.5), dict(level=99), dict(start=7)])
def test_changed_setting_misses_cache(change):
    video = write_video(Path("a.avi"), make_numbered_frames(20))
    crop_file(video)
    assert count_detections(lambda: crop_file(video, **change)) == 2


def test_changed_file_with_same_size_and_mtime_misses_cache(monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES_TO_CACHE_DIGEST", 0)
    monkeypatch.setattr(cache, "MIN_FILE_AGE_SECONDS", -1)
    first, second = make_numbered_frames(2)
    file = write_image(Path("a.bmp"), first)
    assert decode_frame_index(crop_file(file)[0].image) == 0
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write_image(file, second), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert decode_frame_index(crop_file(file)[0].image) == 1


def test_corrupt_entry_is_recomputed():
    file = write_image(Path("a.png"), make_numbered_frames(4)[3])
    crop_file(file)
    for entry in cache.get_cache_root().rglob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert decode_frame_index(crop_file(file)[0].image) == 3


def test_other_cache_format_is_ignored_and_preserved(monkeypatch):
    file = write_image(Path("a.png"), make_numbered_frames(1)[0])
    with monkeypatch.context() as patch:
        patch.setattr(cache, "FORMAT", cache.FORMAT + 1)
        (newer,) = crop_file(file)
    assert count_detections(lambda: crop_file(file)) == 1
    assert decode_frame_index(newer.image) == 0


def test_unreadable_files_share_one_error():
    valid_file = write_image(Path("good.png"), make_numbered_frames(1)[0])
    touch_files(Path(), "empty.png", "empty.mp4")
    Path("text.jpg").write_text("not a picture")
    Path("text.avi").write_text("not a video")
    unreadable_names = ["empty.png", "empty.mp4", "text.jpg", "text.avi", "absent.png"]
    cropper = create_cropper(16, dict(type="RedIsFace"))
    with pytest.raises(UserError, match="5 of 6 files") as error:
        cropper.crop_files(dict.fromkeys([*map(Path, unreadable_names), valid_file], Frames(1)))
    assert all(name in str(error.value) for name in unreadable_names)
    assert count_detections(lambda: crop_file(valid_file)) == 0
