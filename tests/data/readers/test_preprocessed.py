"""The preprocessed crops and lists of FLIP and ViTAF."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest

from fastk.data.dataset import prepare_splits
from fastk.data.file_cropper import Frames
from fastk.registry import DATASETS
from support import ocim_trees
from support.partitions import build_test_partition, count_by_domain, count_classes
from support.public_trees import write_lines
from support.training import create_cropper, draw_image, touch_files, write_image


def iterate_frame_names(dataset, subject_count=None):
    """Yields the name of the first frame of each official train and test video."""
    for name, live in ocim_trees.TREES[dataset](subject_count):
        path = Path(name)
        split = path.parts[0].lower().partition("_")[0]
        if dataset == "msu":
            client = int(path.stem.split("client")[1][:3])
            split = "train" if client in ocim_trees.MSU_TRAIN else "test"
        prefix = f"{path.parent.name}_" if dataset in ("casia", "replay") else ""
        if split in ("train", "test"):
            yield f"{dataset}/{split}/{'real' if live else 'fake'}/{prefix}{path.stem}_frame0.png"


def write_frames(directory, names):
    return touch_files(directory, *names, *(name.replace("frame0", "frame1") for name in names))


def read_samples(dataset, data_root="data"):
    reader = DATASETS.build(dict(type=dataset), data_root=data_root)
    samples = reader.read()
    return samples, " ".join(reader.caveats(samples))


def test_crops_match_official_releases():
    for dataset, directory in ocim_trees.DIRECTORIES.items():
        write_frames(Path("FLIP/data/MCIO/frame"), list(iterate_frame_names(dataset)))
        ocim_trees.write_names(Path("raw", directory), dataset)
    crops, raw = (
        build_test_partition(protocol="ocim_leave_c_5shot", root=root, validation=None)
        for root in ("FLIP", "raw")
    )
    for split in ("train", "target"):
        actual, expected = (
            {
                (
                    sample.live,
                    sample.attack,
                    sample.domain,
                    sample.subject,
                    sample.video,
                    sample.split,
                )
                for sample in result.splits[split]
            }
            for result in (crops, raw)
        )
        assert actual == expected
    assert not any("incomplete" in note for note in crops.caveats)


@pytest.mark.parametrize("data_root", [".", "data", "data/MCIO", "data/MCIO/frame"])
def test_data_root_may_be_any_ancestor(data_root):
    write_frames(Path("data/MCIO/frame"), ["casia/test/real/1_HR_1_frame0.png"])
    samples, notes = read_samples("casia", data_root)
    assert [sample.subject for sample in samples] == ["casia_21"]
    assert "preprocessed crops" in notes
    touch_files(Path(data_root), "CASIA-FASD/train_release/2/1.avi")
    assert [sample.subject for sample in read_samples("casia", data_root)[0]] == ["casia_02"]


def test_shot_lists_apply_unless_seeded():
    for dataset in ocim_trees.TREES:
        write_frames(Path("data/MCIO/frame"), list(iterate_frame_names(dataset, subject_count=4)))
    lists = {
        label: [n for n in iterate_frame_names("casia", 4) if label in n][:-11:-1]
        for label in ("real", "fake")
    }
    for label, names in lists.items():
        write_lines(Path(f"data/MCIO/txt/casia_{label}_shot.txt"), names)

    def select_shots(**options):
        splits = build_test_partition(protocol="ocim_leave_c_5shot", **options).splits
        return [
            {
                "/".join(sample.path.parts[-4:])
                for sample in splits[split]
                if sample.domain == "casia"
            }
            for split in ("train", "target")
        ]

    shots, test = select_shots()
    assert shots == {*lists["real"][:5], *lists["fake"][:5]} != select_shots(shot_seed=0)[0]
    assert test == set(iterate_frame_names("casia", 4)) - {*lists["real"], *lists["fake"]}


def test_lists_filter_celeba_files():
    real, fake = "celeb/real/1_live_000001.jpg", "celeb/fake/2_live_000002.jpg"
    touch_files(Path("data/MCIO/frame"), real, fake, "celeb/real/3_live_000003.jpg")
    write_lines(Path("data/MCIO/txt/celeb_real_train.txt"), [real])
    write_lines(Path("data/MCIO/txt/celeb_fake_train.txt"), [fake, "celeb/fake/4_spoof_000004.jpg"])
    samples, notes = read_samples("celeba")
    assert {sample.subject: sample.live for sample in samples} == dict(
        celeba_1=True, celeba_2=False
    )
    assert "1 files that its lists name are absent" in notes


def test_wmca_test_frames_are_only_used_as_target():
    videos = ("real", "0_00", 1), ("real", "0_00", 2), ("fake", "3_13", 1), ("fake", "4_01", 2)
    names = [
        f"wmca/{split}/{label}/31.01.18_{n:03}_01_000_{code}_{frame:02}.jpg"
        for split, frames in (("train", (0, 5, 10)), ("test", (0, 1)))
        for (label, code, n), frame in product(videos, frames)
    ]
    names += [f"cefa/test/real/3_299_1_1_1_{n:02}.jpg" for n in (0, 1)]
    names += ["cefa/train/real/3_499_1_1_1_00.jpg", "cefa/test/fake/3_299_3_2_2_00.jpg"]
    names += [
        "surf/test/real/Val_0007_007243-color.jpg",
        "surf/train/fake/Testing_0007_007243-color.jpg",
    ]
    names += ["surf/train/fake/Training_fake_part_CLKJ_CS0110_06_enm_b.rssdk_color_91.jpg"]
    touch_files(Path("data/WCS/frame"), *names)
    wmca_splits, cefa_splits = (
        build_test_partition(protocol=f"wcs_leave_{t}", validation=None, reserved=0).splits
        for t in "wc"
    )
    assert count_classes(wmca_splits["target"]) == (4, 4)
    assert count_classes(cefa_splits["target"]) == (2, 1)
    assert count_by_domain(cefa_splits["train"]) == dict(wmca=(6, 6), surf=(1, 2))


def test_frame0_trains_and_both_frames_are_scored():
    rng = np.random.default_rng(0)
    images = {
        Path(f"data/MCIO/frame/casia/train/{video}_frame{frame}.png"): draw_image(True, rng)
        for video, frame in product(("fake/1_3", "real/1_1"), (0, 1))
    }
    for path, pixels in images.items():
        write_image(path, pixels)
    cropper = create_cropper(32, dict(type="YuNet"))  # never built
    for count, owners, step in ((1, [0, 1], 2), (2, [0, 0, 1, 1], 1)):
        result = prepare_splits({"s": read_samples("casia")[0]}, cropper, {"s": Frames(count, 6)})[
            "s"
        ]
        assert result.sample_indices.tolist() == owners
        assert np.array_equal([crop.image for crop in result.crops], [*images.values()][::step])
    [*images][1].unlink()
    assert "1 videos have a frame0 and no frame1" in read_samples("casia")[1]
