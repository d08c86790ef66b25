"""The selection of few-shot samples."""

from collections import Counter
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest

from fastk.errors import UserError
from support.partitions import build_test_partition, count_classes
from support.training import touch_files, write_image


def get_shots(result, domain="new"):
    return {sample for sample in result.splits["train"] if sample.domain == domain}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Two cameras; each split and class has 12 clips of 3 frames."""
    grid = product(("old", "new"), ("train", "test"), ("live", "spoof"), range(12), range(3))
    names = (
        f"{domain}/{split}/{label}/{domain}{split}{n}/{i}.png"
        for domain, split, label, n, i in grid
    )
    return touch_files(tmp_path_factory.mktemp("clips"), *names)


def test_shots_are_nested_and_share_test_set(clips):
    runs = {k: build_test_partition(clips, target="new", reserved=10, shots=k) for k in (0, 5, 10)}
    assert [count_classes(get_shots(run)) for run in runs.values()] == [(0, 0), (5, 5), (10, 10)]
    assert get_shots(runs[5]) < get_shots(runs[10])
    for split in ("target", "validation"):
        assert runs[0].splits[split] == runs[5].splits[split] == runs[10].splits[split]
    assert count_classes(runs[0].splits["target"]) == (42, 42)
    used = {sample.path.parent for sample in get_shots(runs[10])}
    assert len(used) == 20
    assert not used & {sample.path.parent for sample in runs[10].splits["target"]}
    assert {sample.domain for sample in runs[10].splits["validation"]} == {"old"}
    assert "5 live and 5 spoof samples of the target are trained on" in runs[5].caveats[0]


def test_shots_depend_only_on_shot_seed(clips, tmp_path):
    def get_shot_names(root, seed):
        shots = get_shots(build_test_partition(root, target="new", shots=5, shot_seed=seed))
        return {sample.path.relative_to(root) for sample in shots}

    (tmp_path / "moved").symlink_to(clips)
    assert (
        get_shot_names(clips, 1)
        == get_shot_names(tmp_path / "moved", 1)
        != get_shot_names(clips, 2)
    )


def test_small_target_keeps_half_for_testing(clips):
    result = build_test_partition(clips, target="new", shots=100)
    assert count_classes(get_shots(result)) == count_classes(result.splits["target"]) == (36, 36)
    assert "too small for the 100 a class" in result.caveats[0]


@pytest.mark.parametrize(("shots", "expected"), [(0, 0), (5, 5), (20, 20), ("all", 36)])
def test_train_split_shots_preserve_test_split(clips, shots, expected):
    result = build_test_partition(clips, target="new", shots=shots, shots_from="train", reserved=10)
    assert count_classes(get_shots(result)) == (expected, expected)
    assert {sample.split for sample in get_shots(result)} <= {"train"}
    assert Counter(sample.split for sample in result.splits["target"]) == {"test": 72}


def test_test_split_shots_form_separate_domain(clips):
    result = build_test_partition(clips / "new", shots=2)
    assert count_classes(get_shots(result, "shots")) == (2, 2)


def test_near_duplicates_of_shots_are_not_tested(tmp_path):
    rng = np.random.default_rng(0)
    for camera, label, scene in product(("old", "new"), ("live", "spoof"), range(4)):
        image = cv2.resize(rng.uniform(20, 230, (8, 8, 3)), (64, 64))
        for frame in range(3):
            noisy = (image + rng.normal(0, 3, image.shape)).astype(np.uint8)
            write_image(tmp_path / camera / label / f"{frame}_{label}{scene}.png", noisy)
    result = build_test_partition(tmp_path, target="new", shots=1)
    tested = {sample.path.stem[2:] for sample in result.splits["target"]}
    assert len(tested) == 6
    assert not tested & {sample.path.stem[2:] for sample in get_shots(result)}


def test_synthetic_protocol_provides_shots():
    result = build_test_partition(protocol="synthetic", shots=5, **{"datasets.synthetic.size": 32})
    assert count_classes(get_shots(result, "tablet")) == (5, 5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(shots=-1), "protocol.shots is a whole number"),
        (dict(shots="all"), "nothing to test on"),
        (dict(shots=1, shots_from="dev"), "'test' or 'train'"),
        (dict(shots=1), "this data has none"),
        (dict(shots=1, shots_from="train", target="b"), "the target's train split"),
    ],
)
def test_invalid_shot_options_are_rejected(options, cause):
    names = (
        f"{domain}/{label}/{n}.mp4" for domain in "ab" for label in ("live", "spoof") for n in "12"
    )
    with pytest.raises(UserError, match=cause):
        build_test_partition(touch_files(Path("data"), *names), **options)
