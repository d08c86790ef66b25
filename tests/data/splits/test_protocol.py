"""Dividing samples into the train, validation and target splits."""

from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest

from fastk.config.loading import load_config
from fastk.data.splits.holdout import split_holdout
from fastk.data.splits.protocol import Protocol
from fastk.errors import UserError
from fastk.structures import Sample
from support.ocim_trees import DIRECTORIES, write_names
from support.partitions import build_test_partition, count_by_domain
from support.training import CCPE_CONFIG, touch_files, write_image

WITHOUT_DEV = {"oulu": (720, 2880), "casia": (150, 450), "replay": (140, 700), "msu": (70, 210)}
DEV = {"oulu": (270, 1080), "replay": (60, 300)}


@pytest.fixture(scope="module")
def ocim_names(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    for dataset, directory in DIRECTORIES.items():
        write_names(root / directory, dataset)
    return root


@pytest.mark.parametrize(("letter", "target"), list(zip("ocim", WITHOUT_DEV, strict=True)))
def test_ocim_splits_match_published_counts(ocim_names, letter, target):
    result = Protocol(**load_config(f"ccpe/ocim_leave_{letter}").protocol).partition(ocim_names)
    assert count_by_domain(result.splits["train"]) == {
        k: v for k, v in WITHOUT_DEV.items() if k != target
    }
    assert count_by_domain(result.splits["validation"]) == {
        k: v for k, v in DEV.items() if k != target
    }
    assert count_by_domain(result.splits["target"]) == {
        target: tuple(n - 10 for n in WITHOUT_DEV[target])
    }
    assert (result.target_name, len(result.caveats)) == (target, 1)


def test_missing_datasets_share_one_error(fastk, tmp_path):
    write_names(tmp_path / "CASIA-FASD", "casia")
    touch_files(tmp_path, "MSU-MFSD/MSU-MFSD.zip")
    result = fastk("train", CCPE_CONFIG, "--data-root", tmp_path)
    assert (result.code, result.out) == (2, "")
    for name in ("OULU-NPU", "Replay-Attack", "MSU-MFSD"):
        (line,) = (line for line in result.err.splitlines() if line.startswith(f"  {name}:"))
        assert str(tmp_path / name) in line
        assert "http" in line
    assert "CASIA" not in result.err
    assert "make demo" in result.err
    assert not Path("work_dirs").exists()


def test_holdout_takes_whole_subjects_from_each_source(captures):
    result = build_test_partition(captures, target="c")
    train, validation = (
        {sample.subject for sample in result.splits[split]} for split in ("train", "validation")
    )
    assert result.validation == "held-out subjects"
    assert sorted(subject[0] for subject in validation) == ["a", "b"]
    assert len(train - validation) == 6
    assert count_by_domain(result.splits["target"]) == {"c": (8, 8)}


def test_holdout_takes_domain_with_single_subject():
    samples = [
        Sample(Path(f"{domain}{live}"), live, "", domain, domain)
        for domain, live in product("abc", (True, False))
    ]
    train, validation, kind = split_holdout(samples, 0.2)
    assert (len(count_by_domain(train)), len(count_by_domain(validation)), kind) == (
        2,
        1,
        "held-out subjects",
    )


def test_holdout_falls_back_to_clips():
    grid = product((True, False), "12345", range(3))
    samples = [
        Sample(Path(f"{live}{clip}{i}"), live, "", "", "ann", clip) for live, clip, i in grid
    ]
    train, validation, kind = split_holdout(samples, 0.2)
    assert (len(validation), kind) == (6, "held-out clips")
    assert not {(sample.live, sample.video) for sample in train} & {
        (sample.live, sample.video) for sample in validation
    }


def test_near_duplicates_stay_in_one_split(tmp_path):
    rng = np.random.default_rng(0)
    for label, scene in product(("live", "spoof"), range(5)):
        image = cv2.resize(rng.uniform(20, 230, (8, 8, 3)), (64, 64))
        for frame in range(4):
            noisy = (image + rng.normal(0, 3, image.shape)).astype(np.uint8)
            write_image(tmp_path / label / f"{frame}_{label}{scene}.jpg", noisy)
    result = build_test_partition(tmp_path)
    train, validation = (
        {sample.path.stem[2:] for sample in split} for split in result.splits.values()
    )
    assert result.validation == "held-out near-duplicate groups"
    assert (len(train), len(validation), train & validation) == (8, 2, set())


def test_explicit_splits_are_used(tmp_path):
    names = [
        f"{split}/{label}/1.png"
        for split in ("train", "val", "test")
        for label in ("live", "spoof")
    ]
    splits = build_test_partition(touch_files(tmp_path, *names)).splits
    assert {split: {sample.split for sample in samples} for split, samples in splits.items()} == {
        "train": {"train"},
        "validation": {"dev"},
        "target": {"test"},
    }


def test_invalid_partitions_are_rejected(tmp_path, captures):
    with pytest.raises(UserError, match="No domain is named 'd'"):
        build_test_partition(captures, target="d")
    with pytest.raises(UserError, match="no spoof sample in the training data"):
        build_test_partition(touch_files(tmp_path / "one_class", "live/1.png"))
    with pytest.raises(UserError, match="No validation data can be held out"):
        build_test_partition(touch_files(tmp_path / "two_clips", "live/1.mp4", "spoof/1.mp4"))
    rows = "a,live,v1,train\nb,spoof,v2,train\nc,live,v1,test\nd,spoof,v3,test\n"
    Path("leak.csv").write_text("path,label,video,split\n" + rows)
    with pytest.raises(UserError, match="Video 'v1' is in both the train and the target"):
        build_test_partition(Path("leak.csv"), validation=None)


def test_unknown_and_unnamed_attacks_are_reported(tmp_path):
    kinds = "live", "print", "replay", "spoof"
    data = touch_files(
        tmp_path, *(f"{domain}/{kind}/{n}.mp4" for domain, kind, n in product("ab", kinds, "123"))
    )
    with pytest.raises(UserError, match="Did you mean 'replay'"):
        build_test_partition(data, target="a", target_attacks=["print", "replai"])
    result = build_test_partition(data, target="a", unseen_attack="print")
    seen = result.splits["train"] + result.splits["validation"]
    assert {sample.attack for sample in seen if not sample.live} == {"replay"}
    assert "3 attacks outside the target name no species" in result.caveats[0]
