"""The OCIM, directory and synthetic readers."""

from collections import Counter
from pathlib import Path

import pytest

from fastk.data.readers import CasiaFasd, Folder, Manifest, MsuMfsd, OuluNpu, Synthetic
from fastk.errors import UserError
from fastk.registry import DATASETS
from support.ocim_trees import TREES, write_names
from support.training import read_csv, touch_files

PUBLISHED = {  # (live, spoof) by split; subject count; attack count by species
    "oulu": (
        dict(train=(360, 1440), dev=(270, 1080), test=(360, 1440)),
        55,
        dict(print=1980, replay=1980),
    ),
    "casia": (
        dict(train=(60, 180), test=(90, 270)),
        50,
        dict(warped_photo=150, cut_photo=150, replay=150),
    ),
    "replay": (
        dict(train=(60, 300), dev=(60, 300), test=(80, 400)),
        50,
        dict(print=200, mobile=400, highdef=400),
    ),
    "msu": (
        dict(train=(30, 90), test=(40, 120)),
        35,
        dict(ipad_video=70, iphone_video=70, printed_photo=70),
    ),
}


@pytest.mark.parametrize("dataset", TREES)
def test_scan_matches_published_counts(fastk, tmp_path, dataset):
    root = write_names(tmp_path / "download" / "unpacked", dataset)
    first = Path(next(TREES[dataset]())[0])
    touch_files(
        root, first.with_name(f"._{first.name}"), first.with_suffix(".txt"), "ffmpeg/sample.mp4"
    )
    result = fastk("scan", dataset, tmp_path)
    rows = read_csv(result.out)
    splits, subject_count, species = PUBLISHED[dataset]
    assert (result.code, result.err) == (0, "")
    assert Counter((row["split"], row["label"]) for row in rows) == {
        (split, label): count
        for split, counts in splits.items()
        for label, count in zip(("live", "spoof"), counts, strict=True)
    }
    expected_labels = {str(root / name): live for name, live in TREES[dataset]()}
    assert all(expected_labels[row["path"]] == (row["label"] == "live") for row in rows)
    assert Counter(row["attack"] for row in rows if row["label"] == "spoof") == species
    assert len({row["subject"] for row in rows}) == subject_count
    assert len({(row["subject"], row["split"]) for row in rows}) == subject_count
    assert len({row["video"] for row in rows}) == len(rows)

    Path("scanned.csv").write_text(result.out)
    assert (
        Manifest("scanned.csv").read() == DATASETS.build(dict(type=dataset, root=tmp_path)).read()
    )


def test_incomplete_dataset_is_reported(fastk, tmp_path):
    (write_names(tmp_path, "casia") / "test_release/3/HR_1.avi").unlink()
    assert (
        "incomplete (live/spoof videos): test 89/270 of 90/270"
        in fastk("scan", "casia", tmp_path).err
    )


def test_dataset_directory_name_variants_are_found(tmp_path):
    touch_files(tmp_path, "casia_mfsd/train_release/1/1.avi", "CASIA-SURF/train_release/2/1.avi")
    assert [sample.subject for sample in CasiaFasd(data_root=tmp_path).read()] == ["casia_01"]


def test_duplicate_video_is_rejected(tmp_path):
    with pytest.raises(UserError, match="twice"):
        OuluNpu(touch_files(tmp_path, "Train_files/1_1_01_1.avi", "backup/1_1_01_1.avi")).read()


def test_msu_requires_subject_lists(tmp_path):
    with pytest.raises(UserError, match=r"lacks train_sub_list\.txt"):
        MsuMfsd(touch_files(tmp_path, "scene01/real/real_client001_android_SD_scene01.mp4")).read()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("live/1.png", (True, "", "", "", "")),
        ("FAKE/1.JPG", (False, "", "", "", "")),
        ("cam 1/Bona_Fide/Zoë/take/1.mp4", (True, "", "cam 1", "Zoë", "")),
        ("val/cam/spoof/Print/ann/1.png", (False, "print", "cam", "ann", "dev")),
        ("cam/test/replay/1.mov", (False, "replay", "cam", "", "test")),
        ("replay/real/train/1.png", (True, "", "replay", "", "train")),
    ],
)
def test_directory_names_give_sample_fields(tmp_path, name, expected):
    ignored_files = [
        f"{Path(name).parent}/{file_name}" for file_name in ("Thumbs.db", "._1.png", "notes.txt")
    ]
    (sample,) = Folder(
        touch_files(tmp_path, name, ".DS_Store", "__MACOSX/live/1.png", *ignored_files)
    ).read()
    assert (sample.live, sample.attack, sample.domain, sample.subject, sample.split) == expected


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("other/1.png", "is in no live or spoof directory"),
        ("spoof/live/1.png", "is in both"),
        ("train/test/live/1.png", "is in two splits"),
    ],
)
def test_unlabeled_or_ambiguous_path_is_rejected(tmp_path, name, cause):
    with pytest.raises(UserError, match=f"{name} {cause}"):
        Folder(touch_files(tmp_path, "live/1.png", name)).read()


def test_symlinked_directories_are_visited_once(tmp_path):
    touch_files(tmp_path, "elsewhere/1.png", "data/spoof/2.png")
    (tmp_path / "data/live").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/spoof/loop").symlink_to(tmp_path / "data")
    assert [sample.path.name for sample in Folder(tmp_path / "data").read()] == ["1.png", "2.png"]


def test_synthetic_data_is_balanced_and_reproducible(monkeypatch, tmp_path):
    reader = Synthetic(subjects=2, size=32)
    samples = reader.read()
    assert list(Counter((sample.domain, sample.live) for sample in samples).values()) == [4] * 8
    assert "synthetic" in reader.caveats(samples)[0]
    images = [sample.path.read_bytes() for sample in samples]
    monkeypatch.setenv("FASTK_CACHE", str(tmp_path))
    assert [sample.path.read_bytes() for sample in reader.read()] == images
    assert len(set(images)) == len(images)
