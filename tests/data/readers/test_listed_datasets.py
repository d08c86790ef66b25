"""HiFiMask, UniAttackData, SiW and ROSE-Youtu, under their shipped protocols."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastk.data.readers import HiFiMask, UniAttackData
from fastk.data.splits import protocol as protocol_module
from fastk.errors import UserError
from support import public_trees as trees
from support.listed_trees import SPLITS, UNIATTACK_IMAGES, write_all, write_hifimask
from support.partitions import build_test_partition, count_classes
from support.training import touch_files


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("listed"))


def list_species(partition):
    return [sorted({s.attack for s in samples} - {""}) for samples in partition.splits.values()]


def test_hifimask_follows_the_lists_of_its_protocol(root):
    options = {"datasets.hifimask.protocol": 2.3, "datasets.hifimask.frames": 2}
    result = build_test_partition(protocol="hifimask_p2", root=root, **options)
    seen = ["plaster_mask", "transparent_mask"]
    assert list_species(result) == [seen, seen, ["resin_mask"]]
    test = result.splits["target"]
    assert count_classes(test) == (4, 4)
    assert {(s.subject[-2:], s.path.stem) for s in test} == {
        *product(("21", "22"), ("0000", "0002"))
    }
    assert dict(test[0].extra) == dict(skin="1", scene="2", light="6", sensor="1")
    assert "train 2/4 of 8108/16233" in result.caveats[0]


def test_uniattack_takes_species_from_paths_and_ignores_unlisted_images(root):
    samples = UniAttackData(data_root=root).read()
    actual = {
        (
            s.path.relative_to(root / "UniAttackData/Data").as_posix(),
            s.attack,
            s.extra[0][1],
            s.split,
        )
        for s in samples
    }
    assert actual == {
        (path.format(f"AF-{index}0{n}"), *labels, split)
        for (path, labels), (index, split), n in product(
            UNIATTACK_IMAGES.items(), enumerate(SPLITS), (1, 2)
        )
    }
    assert len({sample.subject for sample in samples}) == 6


def test_missing_or_overlapping_list_is_rejected():
    root = write_hifimask(Path("HiFiMask"))
    (root / "protocol/CASIA_HiFiMask@p2.1_video_train.txt").unlink()
    with pytest.raises(UserError, match=r"has no CASIA_HiFiMask@p2\.1_video_train\.txt"):
        HiFiMask(root, protocol=2.1).read()
    with pytest.raises(UserError, match=r"one of 1, 2\.1, 2\.2, 2\.3, 3; not 2"):
        HiFiMask(root, protocol=2)
    trees.write_lines(root / "protocol/CASIA_HiFiMask@p1_video_dev.txt", ["x/Data/1_01_0_2_6_1 0"])
    with pytest.raises(UserError, match="also in the train list"):
        HiFiMask(root).read()


@pytest.fixture(scope="module")
def editable_root(tmp_path_factory):
    return write_hifimask(tmp_path_factory.mktemp("editable"))


@given(content=st.binary(max_size=200))
def test_damaged_list_affects_only_its_split(editable_root, content):
    (editable_root / "protocol/CASIA_HiFiMask@p1_video_dev.txt").write_bytes(content)
    reader = HiFiMask(editable_root)
    assert {sample.split for sample in reader.read()} == {"train", "test"}
    assert "dev 0/0 of 1084/3263" in reader.notes[0]


def test_siw_protocol_2_tests_only_the_unseen_medium(root):
    options = {"datasets.siw.tested_medium": 3}
    train, validation, test = build_test_partition(None, "siw_p2", root, **options).splits.values()
    assert {s.video[6:9] for s in train + validation} == {"1-1", "3-1", "3-2", "3-4"}
    assert {s.video[6:9] for s in test} == {"1-1", "3-3"}


def test_rose_protocol_matches_published_counts():
    touch_files(Path("data/ROSE"), *dict(trees.iterate_rose()))
    train, validation, test = build_test_partition(protocol="rose").splits.values()
    assert (count_classes(train + validation), count_classes(test)) == ((448, 1300), (449, 1300))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("hifimask_p1", {}),
        ("hifimask_p2", {"datasets.hifimask.protocol": 2.3}),
        ("hifimask_p3", {}),
        ("uniattack_p1", {}),
        ("uniattack_p2", {"datasets.uniattack.protocol": 2.1}),
        ("siw_p1", {}),
        ("siw_p2", {"datasets.siw.tested_medium": 1}),
        ("siw_p3", {"unseen_attack": "print"}),
        ("rose", {}),
    ],
)
def test_target_labels_change_no_source_split(root, monkeypatch, name, options):
    expected = build_test_partition(protocol=name, root=root, **options).splits
    read_datasets = protocol_module.read_datasets

    def read_with_inverted_test_labels(*arguments):
        samples, caveats = read_datasets(*arguments)
        return [
            replace(s, live=not s.live, attack="print" * s.live) if s.split == "test" else s
            for s in samples
        ], caveats

    monkeypatch.setattr(protocol_module, "read_datasets", read_with_inverted_test_labels)
    actual = build_test_partition(protocol=name, root=root, **options).splits
    assert actual.pop("target") != expected.pop("target")
    assert actual == expected
