"""Cropping with the annotations of public datasets, and handling unreadable files."""

import gc
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from fastk.cache.storage import get_cache_root
from fastk.data.dataset import collect_caveats, prepare_splits
from fastk.data.file_cropper import Frames
from fastk.errors import UserError
from fastk.registry import DATASETS, FACE_DETECTORS
from fastk.runtime.common.hashing import hash_values
from fastk.structures import DatasetAnnotations, Sample
from support.ocim_trees import write_msu_lists
from support.public_trees import write_lines, write_recording
from support.training import create_cropper, draw_image, touch_files, write_image, write_video

REPLAY = "train/real/client001_session01_webcam_authenticate_adverse_1"
MSU = "scene01/real/real_client002_laptop_SD_scene01"
SIW = "Train/live/003/003-1-1-1-1"
CELEBA = "Data/train/1/live/000001"
BOXES = {  # an image's name, its box file, and a face that spans x 112 to 176 and y 32 to 96
    "oulu": ("1_1_01_1.avi", "1_1_01_1.txt", ["0,0,0,0,0", "1,156,52,132,52"]),
    "replay": (f"{REPLAY}.mov", f"face-locations/{REPLAY}.face", ["0 0 0 0 0", "1 112 32 64 64"]),
    "msu": (f"{MSU}.mov", f"{MSU}.face", ["1, 112, 32, 176, 96, 132.5, 52.0, 156.5, 52.0"]),
    "siw": (f"{SIW}.m.mov", f"{SIW}.face", ["0 0 0 0", "112 32 176 96"]),
    "celeba": (f"{CELEBA}.jpg", f"{CELEBA}_BB.txt", ["112 64 64 128 0.99"]),
}


@FACE_DETECTORS.register_module()
class NoFaceDetector:
    def detect(self, image):
        return []


def prepare_split(samples, frames=1, size=32, detector="NoFaceDetector", split="train"):
    cropper = create_cropper(size, dict(type=detector), no_face="centre")
    return prepare_splits({split: samples}, cropper, {split: Frames(frames)})


def crop_with_box_lines(dataset, lines):
    name, box_file, _ = BOXES[dataset]
    scene = np.zeros((112, 224, 3), np.uint8)
    scene[32:96, 112:176] = 255
    path = Path("data", name)
    if dataset == "celeba":
        write_image(path, scene)
    else:
        write_video(path, [scene] * 2)
    write_msu_lists(Path("data"))
    write_lines(Path("data", box_file), lines)
    (sample,) = DATASETS.build(dict(type=dataset, root="data")).read()
    cropper = create_cropper(32, dict(type="NoFaceDetector"), no_face="centre")
    return cropper.crop_file(sample.path, Frames(1), sample.shipped).crops[0]


@pytest.mark.parametrize("dataset", BOXES)
def test_fallback_uses_annotated_box_then_centre(dataset):
    assert crop_with_box_lines(dataset, []).fallback == "centre"
    crop = crop_with_box_lines(dataset, BOXES[dataset][2])
    face = np.argwhere(crop.image[..., 0] > 127)
    assert (crop.fallback, crop.frame) == ("box", int(dataset != "celeba"))
    assert face.mean(axis=0) == pytest.approx([15.5, 15.5], abs=1)
    assert np.ptp(face, axis=0) == pytest.approx([26, 26], abs=2)


@pytest.mark.parametrize(
    ("line", "fallback"), [("-8 -4 90 90 1", "box"), ("400 0 9 9 1", "centre")]
)
def test_box_centre_must_be_inside_image(line, fallback):
    assert crop_with_box_lines("celeba", [line]).fallback == fallback


def test_masked_framing_trims_and_crop_framing_does_not():
    face = draw_image(True, np.random.default_rng(0))
    padded = write_image(Path("a.png"), np.pad(face, ((3, 9), (20, 0), (0, 0))))
    black = write_image(Path("b.png"), np.zeros_like(face))
    face[:8] = 0
    samples = [
        Sample(padded, True, shipped=DatasetAnnotations("masked")),
        Sample(black, True, shipped=DatasetAnnotations("masked")),
        Sample(write_image(Path("c.png"), face), False, shipped=DatasetAnnotations("crop")),
    ]
    trimmed, empty, whole = (crop.image for crop in prepare_split(samples)["train"].crops)
    assert (trimmed[8:] == face[8:]).all()
    assert not empty.any()
    assert (whole == face).all()


def test_hdf5_frames_are_in_numeric_order():
    frames = [np.full((8, 8, 3), (200, 20 + i, 30), np.uint8) for i in range(50)]
    long_path = write_recording(Path("a.hdf5"), frames)
    short_path = write_recording(Path("b.hdf5"), frames[:2])
    samples = [
        Sample(path, path == long_path, position=i, shipped=DatasetAnnotations("masked"))
        for path in (long_path, short_path)
        for i in range(10)
    ]
    result = prepare_split(samples, frames=10)["train"]
    assert result.sample_indices.tolist() == list(range(20))
    assert [crop.image[0, 0].tolist() for crop in result.crops] == [
        [200, 20 + i, 30] for i in (*range(0, 50, 5), *[0] * 5, *[1] * 5)
    ]


def write_valid_samples(count, domain="a"):
    rng = np.random.default_rng(0)
    return [
        Sample(write_image(Path(f"{domain}{i}.png"), draw_image(i % 2, rng)), i % 2, "", domain)
        for i in range(count)
    ]


def test_few_unreadable_files_are_reported():
    Path("text.hdf5").write_text("not HDF5")
    write_recording(Path("cdit.hdf5"), [np.zeros((8, 8, 4), np.uint8)])
    unreadable = [Sample(Path(name), False) for name in ("text.hdf5", "cdit.hdf5", "absent.png")]
    result = prepare_split(
        [*unreadable, *write_valid_samples(4)], detector="WholeImage", split="target"
    )["target"]
    assert (result.sample_indices.tolist(), result.build_record()["unreadable"]) == (
        [3, 4, 5, 6],
        3,
    )
    (note,) = result.collect_caveats("target", {""})
    assert note.startswith("3 target files cannot be read and count as rejected:")
    for reason in ("text.hdf5: it is not an HDF5", "RGB release", "absent.png: No such file"):
        assert reason in note


def test_failure_limit_applies_per_domain():
    names = [f"{i}.png" for i in range(4)]
    unreadable = [Sample(touch_files(Path(), name) / name, False, "", "b") for name in names]
    with pytest.raises(UserError, match="4 of 204 files cannot be read"):
        prepare_split([*write_valid_samples(200), *unreadable])
    same_domain = [Sample(sample.path, i % 2, "", "a") for i, sample in enumerate(unreadable)]
    assert (
        "4 train files cannot be read"
        in collect_caveats(prepare_split([*write_valid_samples(200), *same_domain]))[-1]
    )


def test_crops_do_not_retain_pixels():
    samples = write_valid_samples(40)
    prepare_split(samples[:2])  # so that lazy imports are not measured
    tracemalloc.start()
    crops = prepare_split(samples, size=224)["train"].crops
    gc.collect()
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes < 0.1 * sum(crop.image.nbytes for crop in crops)
    assert [crop.content for crop in crops] == [hash_values(crop.image) for crop in crops]
    shutil.rmtree(get_cache_root())
    with pytest.raises(UserError, match="changed during the run"):
        crops[0].load_input("image")
