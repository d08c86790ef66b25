"""--data and --protocol keep the protocol keys that a user's config files set."""

import json
from pathlib import Path

import pytest
from mmengine.config import Config

from fastk.config.loading import PROTOCOL_DIRECTORY, apply_defaults, load_config, load_protocol
from fastk.data.splits.protocol import build_partition
from support.training import format_cfg_options, get_tiny_overrides

DATASET = dict(type="folder", root="captures")
OCIM = "ssdg/ocim_leave_o"
USER_SETTINGS = dict(
    column_synonyms=False,
    target="tablet",  # equal to the inherited value
    target_splits=["test"],
    target_attacks=["print"],
    sources=["webcam"],
    source_splits=["train"],
    pool_targets=True,
    test_modalities=[["rgb"]],
    unseen_attack="replay",
    unlabeled="train",
    test_time_adaptation=dict(type="Tent", lr=0.1),
    one_class=True,
    one_class_bpcer=0.1,
    validation=0.4,
    train_on_dev=True,
    shared_subjects=False,
    per_frame=True,
    shots=2,
    shot_seed=3,
    shots_from="train",
    reserved=4,
    fold_over="shot_seed",
    fold_values=[1, 2],
    train_frames=dict(start=1, count=2),
    test_frames=dict(start=3, count=4),
    crop=dict(detector=dict(type="WholeImage"), margin=0.1, no_face="centre"),
)


def write_config(body, base="fastk::ssdg/demo.py", name="mine.py"):
    Path(name).write_text(f"_base_ = {base!r}\n{body}\n")
    return name


def load_user_protocol(name, protocol=None, dataset=None):
    return load_config(name, protocol=protocol, dataset=dataset).to_dict()["protocol"]


def test_dataset_argument_keeps_configured_target(captures):
    name = write_config("protocol = dict(target='c', validation=0.5, crop=dict(margin=0.1))")
    config = load_config(name, dataset=DATASET | {"root": str(captures)}).to_dict()
    splits = build_partition(config).splits
    assert {sample.domain for sample in splits["train"]} == {"a", "b"}
    assert {sample.domain for sample in splits["target"]} == {"c"}
    assert len(splits["validation"]) == len(splits["train"])
    expected_crop = dict(detector=dict(type="YuNet"), margin=0.1, no_face="reject")
    assert config["protocol"]["crop"] == expected_crop


@pytest.mark.parametrize("protocol", [None, "own_data"])
@pytest.mark.parametrize("base", ["ssdg/demo", OCIM, "recommended/tiny"])
def test_every_key_survives_inheritance_chain(base, protocol):
    assert {"datasets", *USER_SETTINGS} == load_protocol("own_data").keys()
    name = f"fastk::{base}.py"
    for index, (key, value) in enumerate(USER_SETTINGS.items()):
        name = write_config(f"protocol = dict({key}={value!r})", name, f"level_{index}.py")
    actual = load_user_protocol(name, protocol, DATASET)
    for key in ("scale", "remove_overlays"):  # set by recommended/tiny
        actual["crop"].pop(key, None)
    assert actual == USER_SETTINGS | {"datasets": {"data": DATASET}}


def test_base_assignments_are_kept():
    body = "_base_.protocol.validation = 0.3\n_base_.protocol.datasets.msu.root = 'elsewhere'"
    actual = load_user_protocol(write_config(body, f"fastk::{OCIM}.py"), "wcs_leave_c")
    assert actual == load_protocol("wcs_leave_c") | {"validation": 0.3}


def test_protocol_keeps_options_and_overrides_target():
    datasets = dict(oulu=dict(root="elsewhere"), msu=None, extra=DATASET)
    settings = dict(target="replay", datasets=datasets, train_frames=dict(count=3))
    name = write_config(f"protocol = {settings!r}", f"fastk::{OCIM}.py")
    expected = load_protocol("ocim_leave_c_celeba")
    expected["datasets"]["oulu"]["root"] = "elsewhere"
    expected["datasets"]["extra"] = DATASET
    expected["train_frames"]["count"] = 3
    del expected["datasets"]["msu"]
    assert load_user_protocol(name, "ocim_leave_c_celeba") == expected


def test_fold_protocol_overrides_target_and_warns(capsys):
    name = write_config("protocol = dict(target='side_door', validation=0.3)")
    actual = load_user_protocol(name, "own_leave_domain", DATASET)
    assert (actual["target"], actual["fold_over"], actual["validation"]) == (None, "target", 0.3)
    assert "overrides the config's 'side_door'" in capsys.readouterr().err


def test_benchmark_protocol_drops_unrelated_datasets():
    body = f"protocol = dict(datasets=dict(mine={DATASET}), target='door', validation=0.3)"
    actual = load_user_protocol(write_config(body), "oulu_p1")
    assert actual == load_protocol("oulu_p1") | {"validation": 0.3}


def test_protocol_file_overrides_only_its_keys():
    base = str(PROTOCOL_DIRECTORY / "ocim_leave_c.py")
    protocol = write_config("protocol = dict(validation=0.1)", base, "protocol.py")
    name = write_config("protocol = dict(validation=0.3, reserved=2)", f"fastk::{OCIM}.py")
    actual = load_user_protocol(name, protocol)
    assert actual == load_protocol("ocim_leave_c") | {"validation": 0.1, "reserved": 2}


def test_string_validation_fraction_is_rejected(fastk, captures):
    result = fastk("train", write_config("protocol = dict(validation='0.3')"), "--data", captures)
    assert result.code == 2
    assert "not '0.3'" in result.err


def test_none_removes_dataset():
    name = write_config(
        "protocol = dict(datasets=dict(msu=None))",
        str(PROTOCOL_DIRECTORY.parents[1] / f"{OCIM}.py"),
    )
    configs = [
        load_config(OCIM, {"protocol.datasets.msu": None}),
        load_config(name),
        apply_defaults(Config.fromfile(name)),
    ]
    for config in configs:
        assert [*config.protocol.datasets] == ["oulu", "casia", "replay"]


@pytest.mark.parametrize("stores_launch_keys", [False, True])
def test_stored_config_starts_new_run(fastk, captures, stores_launch_keys):
    launch = {"work_dir": "first", "resume": True, "share_weights": "store"}
    options = format_cfg_options(get_tiny_overrides("vit/frozen") | launch)
    assert fastk("train", "vit/frozen", "--data", captures, *options).code == 0
    if stores_launch_keys:  # as earlier versions did
        file = Path("first/config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | launch))
    assert fastk("train", "first/config.json").code == 0
    scores = Path("work_dirs/vit/frozen/scores/validation.csv").read_text()
    assert scores == Path("first/scores/validation.csv").read_text()


def test_inherited_dataset_options_do_not_reach_the_new_protocol():
    config = load_config("flip_mcl/wcs_leave_w", protocol="wcps_leave_p")
    assert config.protocol.datasets.cefa == dict(type="cefa", mmdg_lists=True)
