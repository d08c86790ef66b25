"""The shipped protocols, against their published counts."""

from itertools import product
from pathlib import Path

import pytest

from fastk.config.loading import list_shipped_protocols, load_config
from fastk.data.splits.protocol import Protocol
from fastk.errors import UserError
from support import public_trees as trees
from support.ocim_trees import DIRECTORIES, write_names
from support.partitions import build_test_partition, count_by_domain, count_classes
from support.training import CCPE_CONFIG, touch_files

OULU = {  # live and spoof videos in train, dev and test
    1: [(240, 960), (180, 720), (120, 480)],
    2: [(360, 720), (270, 540), (360, 720)],
    3: [(300, 1200), (225, 900), (60, 240)],
    4: [(200, 400), (150, 300), (20, 40)],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """All of OCIM and WMCA, and a few subjects of CeFA, CASIA-SURF and CelebA-Spoof."""
    root = tmp_path_factory.mktemp("names")
    for dataset, directory in DIRECTORIES.items():
        write_names(root / directory, dataset)
    trees.write_wmca_list(touch_files(root / "WMCA", *dict(trees.iterate_wmca())))
    cefa = dict(trees.iterate_cefa([*range(4), *range(200, 208), 300], range(1, 13)))
    touch_files(root / "CeFA", *cefa, "Mask/3D-Mask/1/3_1_1_1_1_1_1/color/0001.jpg")
    surf = list(trees.iterate_surf_challenge(dict.fromkeys(trees.SURF_FRAMES, (30, 60)), people=5))
    trees.write_surf_lists(touch_files(root / "CASIA-SURF", *dict(surf)), surf)
    touch_files(root / "CelebA_Spoof", *dict(trees.iterate_celeba()))
    return root


def get_name_fields(samples, index):
    """Returns the distinct values of field `index` of OULU-NPU's phone_session_user_file."""
    return {int(sample.path.stem.split("_")[index]) for sample in samples}


@pytest.mark.parametrize("name", list_shipped_protocols())
def test_shipped_protocol_is_valid(name):
    options = load_config(CCPE_CONFIG, protocol=name).protocol
    protocol = Protocol(**options | {"datasets": options["datasets"] or {"data": {}}})
    assert protocol.shots.count == (5 if name.endswith("_5shot") else 0)
    assert ("celeba" in protocol.datasets) == ("celeba" in name)


@pytest.mark.parametrize("number", OULU)
def test_oulu_protocols_match_published_counts(root, number):
    phone = {"datasets.oulu.phone": 5} if number > 2 else {}
    result = build_test_partition(protocol=f"oulu_p{number}", root=root, **phone)
    train, dev, test = result.splits.values()
    assert [count_classes(split) for split in (train, dev, test)] == OULU[number]
    assert (result.validation, result.caveats) == ("the dev split of oulu", [])
    assert (
        (get_name_fields(test, 1) == {3})
        == (3 not in get_name_fields(train + dev, 1))
        == (number in (1, 4))
    )
    assert (
        (get_name_fields(test, 3) == {1, 3, 5})
        == (get_name_fields(dev, 3) == {1, 2, 4})
        == (number in (2, 4))
    )
    assert (
        (get_name_fields(test, 0) == {5})
        == (5 not in get_name_fields(train + dev, 0))
        == (number > 2)
    )


def test_oulu_zf_matches_published_counts(root):
    result = build_test_partition(protocol="oulu_zf", root=root, reserved=0)
    kinds = {
        split: len(
            {(sample.video[:3], sample.video[-1]) for sample in samples}
        )  # phone, session and file
        for split, samples in result.splits.items()
    }
    assert kinds == dict(train=40, validation=8, target=35)
    assert [len(split) for split in result.splits.values()] == [800, 120 * 3, 700 * 3]
    assert result.caveats == [
        "20 subjects, such as 'oulu_01', are in both the train and the target data."
    ]
    with pytest.raises(UserError, match="This protocol forbids that"):
        build_test_partition(protocol="oulu_zf", root=root, shared_subjects=False)


@pytest.mark.parametrize(("letter", "target"), [("c", (140, 440)), ("o", (710, 2870))])
def test_limited_source_uses_msu_and_replay(root, letter, target):
    splits = build_test_partition(protocol=f"ocim_mi_to_{letter}", root=root).splits
    assert count_by_domain(splits["train"]) == dict(msu=(70, 210), replay=(140, 700))
    assert count_classes(splits["target"]) == target


SOURCES = dict(wmca=(347, 1332), cefa=(390, 1170), surf=(90, 180))
TARGETS = dict(wmca=(3470 - 100, 5480 - 100), cefa=(240 - 100, 720 - 100), surf=(20, 50))


@pytest.mark.parametrize("target", TARGETS)
def test_wcs_splits_match_published_counts(root, target):
    result = build_test_partition(protocol=f"wcs_leave_{target[0]}_celeba_5shot", root=root)
    train, validation, test = result.splits.values()
    held_out = {sample.path: sample for sample in validation}.values()
    assert count_by_domain([*train, *held_out]) == SOURCES | {target: (5, 5), "celeba": (20, 40)}
    assert count_by_domain(test) == {target: TARGETS[target]}
    assert {sample.domain for sample in held_out} == SOURCES.keys() - {target}
    assert all(
        sample.subject for sample in held_out
    )  # an anonymised frame could share a clip with training
    assert not {sample.subject for sample in held_out} & {sample.subject for sample in train}
    shots = [sample for sample in train if sample.domain == target]
    assert not {sample.video for sample in shots} & {sample.video for sample in test} - {""}
    assert {sample.position for sample in shots} == {0 if target == "wmca" else None}
    assert any("may remain in the test set" in n for n in result.caveats) == (target == "surf")


def test_train_split_shots_use_official_test_split(root):
    splits = build_test_partition(
        protocol="ocim_leave_i", root=root, shots="all", shots_from="train"
    ).splits
    assert (count_by_domain(splits["train"])["replay"], count_classes(splits["target"])) == (
        (60, 300),
        (80, 400),
    )


def test_unseen_attack_is_trained_on_only_as_shots(root):
    result = build_test_partition(
        protocol="wmca_leave_attack", root=root, unseen_attack="print", shots=2
    )
    train, validation, test = result.splits.values()
    assert count_by_domain(
        [sample for sample in train + validation if sample.attack == "print"]
    ) == {"wmca shots": (0, 2)}
    assert {(sample.attack, sample.split) for sample in test} == {("", "test"), ("print", "test")}
    assert result.target_name == "print"


@pytest.mark.parametrize("has_subjects", [True, False])
def test_unseen_attack_creates_missing_test_split(has_subjects):
    captures = [*product(range(9), ("live", "print")), (8, "mask")]
    touch_files(
        Path("data"), *(f"{label}/{n}{'/1' if has_subjects else ''}.mp4" for n, label in captures)
    )
    result = build_test_partition(Path("data"), unseen_attack="mask", shared_subjects=False)
    train, validation, test = result.splits.values()
    assert ({sample.attack for sample in train + validation}, count_classes(test)[1]) == (
        {"", "print"},
        1,
    )
    assert not {sample.path.parent.name for sample in test if has_subjects} & {
        sample.path.parent.name for sample in train
    }
    with pytest.raises(UserError, match="Did you mean 'mask'"):
        build_test_partition(Path("data"), unseen_attack="masc")


def test_file_in_two_splits_is_rejected():
    for split in ("train", "test"):
        Path(f"{split}.csv").write_text(f"path,label,split\na,live,{split}\nb,spoof,{split}\n")
    datasets = {split: dict(type="manifest", root=f"{split}.csv") for split in ("train", "test")}
    with pytest.raises(UserError, match="a is in both the train and the target"):
        build_test_partition(protocol="own_data", datasets=datasets, validation=None)


OCIM_SOURCES = dict(oulu=(720, 2880), casia=(150, 450), replay=(140, 700), msu=(70, 210))


@pytest.mark.parametrize(
    ("letter", "source"), [("o", "oulu"), ("c", "casia"), ("i", "replay"), ("m", "msu")]
)
def test_single_source_tests_the_other_three(root, letter, source):
    result = build_test_partition(protocol=f"ocim_only_{letter}", root=root, validation=None)
    assert count_by_domain(result.splits["train"]) == {source: OCIM_SOURCES[source]}
    assert count_by_domain(result.splits["target"]) == {
        name: (live - 10, spoof - 10)
        for name, (live, spoof) in OCIM_SOURCES.items()
        if name != source
    }


def test_celeba_protocol_reads_only_the_listed_targets(root):
    result = build_test_partition(protocol="celeba_to_all", root=root, target=["msu", "casia"])
    train, validation, test = result.splits.values()
    assert count_by_domain(train + validation) == {"celeba": (20, 40)}
    assert count_by_domain(test) == {name: OCIM_SOURCES[name] for name in ("msu", "casia")}
    with pytest.raises(UserError, match=r"(?s)Missing datasets.*SiW.*HiFiMask.*UniAttackData"):
        build_test_partition(protocol="celeba_to_all", root=root)
