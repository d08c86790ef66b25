"""`sources`, lists of targets and species, `unlabeled` and `one_class`, on file names alone."""

from itertools import product
from pathlib import Path

import pytest

from fastk.config.loading import load_config
from fastk.engine.protocol_folds import build_fold_configs
from fastk.errors import UserError
from support.partitions import build_test_partition, count_classes
from support.training import CCPE_CONFIG, touch_files

SPECIES = ("live", "print", "replay", "mask")


def write_manifest(has_splits=True):
    """Lists three cameras with six subjects each. The last two subjects are the test split."""
    lines = ["path,label,domain,subject,split"]
    for camera, subject, label in product("abc", range(6), SPECIES):
        split = ("train" if subject < 4 else "test") if has_splits else ""
        lines.append(f"{camera}/{label}{subject}.mp4,{label},{camera},{camera}{subject},{split}")
    Path("data.csv").write_text("\n".join(lines))
    return Path("data.csv")


def get_values(samples, field):
    return {getattr(sample, field) for sample in samples}


def test_each_target_has_the_shots_and_test_set_of_its_own_run():
    data = write_manifest()
    both = build_test_partition(data, target=["b", "c"], shots=1)
    assert both.target_domains == ("b", "c")
    for domain in "bc":
        alone = build_test_partition(data, target=[domain], sources="a", shots=1)
        assert (alone.target_name, alone.target_domains) == (domain, ())
        for split, samples in alone.splits.items():
            assert [s for s in both.splits[split] if s.domain in ("a", domain)] == samples


@pytest.mark.parametrize("has_splits", [True, False])
def test_several_species_are_held_out_together(has_splits):
    result = build_test_partition(write_manifest(has_splits), unseen_attack=["mask", "replay"])
    train, validation, test = result.splits.values()
    assert get_values(train + validation, "attack") == {"", "print"}
    assert get_values(test, "attack") == {"", "mask", "replay"}
    assert not get_values(test, "subject") & get_values(train + validation, "subject")
    assert result.target_name == "mask+replay"


def test_fold_values_may_be_lists_of_species():
    options = {"protocol.fold_values": [["print", "replay"], "glasses"]}
    folds = build_fold_configs(load_config(CCPE_CONFIG, options, "wmca_leave_attack"))
    assert {name: config.protocol.unseen_attack for name, config in folds.items()} == {
        "unseen_attack_print_replay": ["print", "replay"],
        "unseen_attack_glasses": "glasses",
    }


@pytest.mark.parametrize(
    ("origin", "file_count", "tested_splits"),
    [(True, 24, {"train", "test"}), ("train", 16, {"test"})],
)
def test_unlabeled_samples_have_no_label(origin, file_count, tested_splits):
    splits = build_test_partition(write_manifest(), target="c", unlabeled=origin).splits
    unlabeled = splits["unlabeled"]
    assert len(unlabeled) == file_count
    assert {(s.live, s.attack, s.subject, s.domain) for s in unlabeled} == {(False, "", "", "c")}
    assert get_values(splits["target"], "split") == tested_splits


@pytest.mark.parametrize(("directory", "split"), [("a", "train|validation"), ("c", "target")])
def test_unlabeled_directory_may_not_overlap_a_split(directory, split):
    touch_files(Path(directory), "print0.mp4")
    with pytest.raises(UserError, match=f"in both the ({split}) and the unlabeled data"):
        build_test_partition(write_manifest(), target="c", unlabeled=directory)


def test_unlabeled_subjects_are_checked_against_the_test_set():
    data = write_manifest()
    data.write_text(data.read_text().replace("c0,train", "c5,train"))
    options = dict(target="c", unlabeled="train")
    note = "such as 'c5', are in both the target and the unlabeled data"
    assert any(note in caveat for caveat in build_test_partition(data, **options).caveats)
    with pytest.raises(UserError, match=note):
        build_test_partition(data, **options, shared_subjects=False)


def test_one_class_keeps_attacks_only_in_the_target():
    splits = build_test_partition(write_manifest(), target="c", one_class=True).splits
    assert [*map(count_classes, splits.values())] == [(9, 0), (3, 0), (6, 18)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(target=["b", "cc"]), "No domain is named 'cc'"),
        (dict(target=["b", "b"]), "repeats a name"),
        (dict(target=[["b"]]), "a list of names"),
        (dict(target=["b", "mean"]), "Rename that domain"),
        (dict(target="b", sources=["b"]), "both list 'b'"),
        (dict(target="b", sources=["aa"]), "No domain is named 'aa'"),
        (dict(unseen_attack=["mask", "prnt"]), "Did you mean 'print'"),
        (dict(unlabeled="train"), "the target has no such sample"),
        (dict(unlabeled="tset"), "is not 'test', 'train', or a directory"),
        (dict(unlabeled=3), "a directory or None; not 3"),
        (dict(one_class=True, shots=1), "would train on attacks"),
        (dict(one_class=True, validation=None), "cannot be None"),
        (dict(one_class=True, one_class_bpcer=5), "between 0 and 1"),
        (dict(one_class_bpcer=0.1), "needs it to be True"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        build_test_partition(write_manifest(), **options)
