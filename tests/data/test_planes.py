"""Depth, infrared and pixel targets: from files to aligned crops and augmented views."""

from pathlib import Path

import av
import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastk.data.file_cropper import FileCropper, Frames
from fastk.data.npz import NpzReader
from fastk.data.planes import read_plane
from fastk.data.views import Views
from fastk.errors import UserError
from fastk.registry import AUGMENTATIONS
from fastk.runtime.datasets.manifest import Manifest
from fastk.runtime.faces.detector_types import register_detector
from fastk.runtime.faces.detectors import Face
from fastk.runtime.media.images import UnreadableError
from fastk.runtime.modalities import PLANES
from fastk.structures import Batch, DatasetAnnotations, PlaneSource
from support.scenes import draw_scene
from support.sensors import FACE_BOX, draw_depth, write_plane
from support.training import write_image, write_video


@register_detector
class TiltedFaceDetector:
    def detect(self, image):
        landmarks = np.array([[65, 30], [95, 38], [78, 50], [60, 60], [86, 67]], float)
        return [Face(np.array([50.0, 15, 60, 64]), landmarks)]


def crop_planes(path, *sources, detector="Patches", framing="scene", frame_count=1, **crop):
    config = {"protocol": {"crop": {"detector": {"type": detector}, "margin": 0, **crop}}}
    cropper = FileCropper.from_config(config, 32, plane_names=PLANES)
    return cropper.crop_file(path, Frames(frame_count), DatasetAnnotations(framing), sources).crops


def crop_plane(name, plane, file_name="plane.png"):
    colour = write_image(Path("a.png"), draw_scene((True, *FACE_BOX)))
    (crop,) = crop_planes(colour, PlaneSource(name, write_plane(file_name, plane)))
    return crop.load_input(name)[..., 0].astype(int)


def draw_pattern(height, width):
    """Returns the same smooth pattern in 0.2..0.8 at any resolution."""
    y, x = (np.mgrid[:height, :width] + 0.5) / np.reshape([height, width], (2, 1, 1))
    return 0.5 + 0.3 * np.sin(17 * x + 5 * y) * np.cos(9 * y)


@pytest.mark.parametrize("plane_shape", [(48, 80), (288, 480)])
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 1.4}, {"scale": 2.5, "square": "reflect"}, {"framing": "crop"}],
    ids=str,
)
def test_plane_is_aligned_with_colour(options, plane_shape):
    grey = (255 * draw_pattern(96, 160)).round().astype(np.uint8)
    colour = write_image(Path("a.png"), np.dstack([grey] * 3))
    target = write_plane("b.png", (65535 * draw_pattern(*plane_shape)).astype(np.uint16))
    source = PlaneSource("pixel_target", target)
    (crop,) = crop_planes(colour, source, detector="TiltedFaceDetector", **options)
    assert crop.image.std() > 20
    assert np.abs(crop.load_input("pixel_target").astype(int) - crop.image).mean() < 1.5


def test_plane_is_aligned_after_bars_are_removed():
    grey = (255 * draw_pattern(120, 160)).astype(np.uint8)
    grey[:20] = grey[-20:] = 0
    colour = write_image(Path("a.png"), np.dstack([grey] * 3))
    source = PlaneSource("pixel_target", write_plane("b.png", grey))
    crops = [
        crop_planes(colour, source, detector="TiltedFaceDetector", remove_overlays=flag)[0]
        for flag in (True, False)
    ]
    assert not np.array_equal(crops[0].image, crops[1].image)
    assert np.abs(crops[0].load_input("pixel_target").astype(int) - crops[0].image).max() <= 1


def test_unregistered_plane_is_trimmed_separately():
    face = (255 * draw_pattern(40, 40)).astype(np.uint8)
    colour = write_image(Path("a.png"), np.dstack([np.pad(face, ((3, 30), (9, 0)))] * 3))
    plane = write_plane("b.png", np.pad(face, ((12, 0), (0, 50))))
    source = PlaneSource("pixel_target", plane, registered=False)
    (crop,) = crop_planes(colour, source, framing="masked")
    assert np.abs(crop.load_input("pixel_target").astype(int) - crop.image).max() <= 1


def test_depth_matches_median_absolute_deviation_formula():
    depth = np.random.default_rng(0).normal(700, 20, (32, 32)).astype(np.uint16)
    colour = write_image(Path("a.png"), np.full((32, 32, 3), 99, np.uint8))
    (crop,) = crop_planes(colour, PlaneSource("depth", write_plane("b.png", depth)), framing="crop")
    center = depth[4:28, 4:28]
    median = np.median(center)
    limit = 3 * np.median(np.abs(center - median))
    expected = np.interp(depth, [median - limit, median + limit], [1, 255])
    assert np.abs(crop.load_input("depth")[..., 0] - expected).max() <= 0.51


def test_depth_is_independent_of_distance_and_unit():
    near = crop_plane("depth", draw_depth(True, 400))
    assert np.array_equal(near, crop_plane("depth", draw_depth(True, 1500)))
    metres = draw_depth(True, 800).astype(np.float32) / 1000
    assert np.abs(near - crop_plane("depth", metres, "plane.tiff")).max() <= 1
    assert np.abs(near - crop_plane("depth", draw_depth(False, 400))).mean() > 20


@pytest.mark.parametrize("hole_value", [0, 65535])
def test_depth_hole_is_zero_and_does_not_spread(hole_value):
    depth = draw_depth(True)
    whole = crop_plane("depth", depth)
    depth[20:24, 30:34] = hole_value
    holed = crop_plane("depth", depth)
    assert whole.min() > 0
    assert (holed[12:16, 6:10] == 0).all()
    assert (holed == 0).sum() == 16
    assert np.abs(holed - whole)[holed > 0].max() <= 20


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (500, 128)])
def test_constant_depth_is_finite(value, expected):
    assert (crop_plane("depth", np.full((48, 80), value, np.uint16)) == expected).all()


def test_infrared_is_independent_of_bit_depth_and_gain():
    pattern = draw_pattern(48, 80)
    eight_bit = crop_plane("ir", (255 * pattern).round().astype(np.uint8))
    ten_bit = crop_plane("ir", (600 * pattern).round().astype(np.uint16))
    assert eight_bit.std() > 20
    assert np.abs(eight_bit - ten_bit).max() <= 2


def write_depth_video(path, frames):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=25, pix_fmt="gray16le")
        stream.height, stream.width = frames[0].shape
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="gray16le")))
        container.mux(stream.encode())
    return path


def test_video_plane_keeps_16_bits_and_frame_order():
    colour = write_video(Path("a.avi"), [draw_scene((True, *FACE_BOX))] * 4)
    frames = [draw_depth(index == 2, 500 + index) for index in range(4)]
    source = PlaneSource("depth", write_depth_video(Path("b.mkv"), frames))
    assert np.array_equal(read_plane(source, colour, 3), frames[3])
    sheet, dome = (crop.load_input("depth") for crop in crop_planes(colour, source, frame_count=2))
    assert dome[16, 16] < 60 < sheet[16, 16]
    write_depth_video(source.path, frames[:3])
    with pytest.raises(UserError, match="has 3 frames, and the colour has 4"):
        crop_planes(colour, source)


def test_hdf5_frames_are_paired_by_nearest_number():
    for name, numbers, channel_count in (("a", (0, 5, 10), 3), ("b", (1, 2, 3, 9), 4)):
        with h5py.File(f"{name}.hdf5", "w") as file:
            for number in numbers:
                values = 10 * number + np.arange(channel_count, dtype=np.uint8)
                file[f"Frame_{number}/array"] = np.tile(values[:, None, None], (1, 8, 8))
    source = PlaneSource("depth", Path("b.hdf5"), channel=1)
    assert [read_plane(source, Path("a.hdf5"), i)[0, 0] for i in range(3)] == [11, 31, 91]


def test_npz_gives_rgb_and_channels():
    data = np.tile(np.array([0.2, 0.4, 1, 0.5, 0.25])[:, None, None], (1, 1, 10, 8))
    np.savez("a.npz", data=data)
    source = PlaneSource("depth", Path("a.npz"), channel=4)
    (crop,) = crop_planes(Path("a.npz"), source, framing="crop")
    assert crop.image[0, 0].tolist() == [255, 102, 51]
    assert (read_plane(source, Path("a.npz")) == 0.25).all()
    np.savez("a.npz", data=np.array([{}]))
    with pytest.raises(UnreadableError, match="allow_pickle"):
        len(NpzReader(Path("a.npz")))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damaged_npz_is_unreadable_or_unchanged(save):
    data = np.random.default_rng(0).random((1, 5, 2, 2), np.float32)
    save("a.npz", data=data)
    content = Path("a.npz").read_bytes()

    @settings(max_examples=150)
    @given(st.integers(0, len(content) - 1), st.binary(min_size=1, max_size=3))
    def check_mutation(offset, replacement):
        Path("b.npz").write_bytes(content[:offset] + replacement + content[offset + 1 :])
        try:
            frames = dict(NpzReader(Path("b.npz"), 4).read_frames([0]))
        except UnreadableError:
            return
        assert np.array_equal(frames[0], data[0, 4])

    check_mutation()


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("absent.png", "No such file"),
        ("square.png", "it is 48 x 48, and the colour frame is 160 x 96"),
        ("text.png", "damaged"),
        ("C:\\depth\\a.png", "No such file"),
    ],
)
def test_bad_plane_error_names_manifest_row(cell, message):
    write_image(Path("a.png"), draw_scene((True, *FACE_BOX)))
    write_plane("square.png", np.zeros((48, 48), np.uint8))
    Path("text.png").write_text("text")
    Path("list.csv").write_text(f"path,label,depth\nb.png,live,\na.png,spoof,{cell}\n")
    without_depth, sample = Manifest("list.csv").read()
    assert without_depth.planes == ()
    with pytest.raises(UserError, match=rf"list.csv, line 3: its depth .*{message}"):
        crop_planes(sample.path, *sample.planes)
    config = {"protocol": {"crop": {"detector": {"type": "Patches"}}}}
    rgb_cropper = FileCropper.from_config(config, 32)
    assert rgb_cropper.crop_file(sample.path, Frames(1), planes=sample.planes).crops[0].planes == ()


def test_changed_plane_file_invalidates_cached_crop():
    first = crop_plane("depth", draw_depth(True))
    assert not np.array_equal(first, crop_plane("depth", draw_depth(False)))


def augment_planes(config):
    """Returns the input image, and the batch after `config`. Each plane starts as its red."""
    torch.manual_seed(0)
    images = torch.rand(1, 6, 3, 16, 16)
    present = dict.fromkeys(PLANES, torch.arange(6) > 0)
    batch = Batch(images, planes=dict.fromkeys(PLANES, images[:, :, :1]), present=present)
    views, targets = Views({"main": [config]}), torch.ones(6, 2, dtype=torch.int64)
    views.check_planes(PLANES)
    torch.manual_seed(1)
    rgb_only, _ = views(images[0], targets)
    torch.manual_seed(1)
    batch, _ = views.augment_batch(batch, targets)
    assert torch.allclose(batch.images, rgb_only, atol=1e-6)
    assert not torch.equal(batch.images[:, 1:], images[:, 1:])
    assert not any(plane[:, 0].any() for plane in batch.planes.values())
    return images, batch


BUILT_IN_AUGMENTATIONS = [
    name
    for name in AUGMENTATIONS.list_names()
    if AUGMENTATIONS.get(name).__module__.startswith("fastk.")
]
MOVED_PLANES = dict.fromkeys(("Flip", "ResizedCrop", "Rotation"), PLANES)
MOVED_PLANES["Erasing"] = ("depth", "ir")


@pytest.mark.parametrize("name", BUILT_IN_AUGMENTATIONS)
def test_only_geometric_augmentations_change_planes(name):
    options = {} if name == "ResizedCrop" else {"probability": 0.99}
    images, batch = augment_planes({"type": name, **options})
    for plane_name, plane in batch.planes.items():
        expected = batch.images if plane_name in MOVED_PLANES.get(name, ()) else images
        assert torch.allclose(plane[:, 1:], expected[:, 1:, :1], atol=1e-6)


@AUGMENTATIONS.register_module()
class UndeclaredTranspose(nn.Module):
    def forward(self, images):
        return images.mT


def test_augmentation_without_acts_on_is_rejected_only_with_planes():
    views = Views({"main": [{"type": "UndeclaredTranspose"}]})
    views.check_planes(())
    with pytest.raises(UserError, match="UndeclaredTranspose needs the attribute acts_on"):
        views.check_planes(["depth"])
