"""Data that a protocol tests as unseen is absent from training and validation, by file name."""

import re
from itertools import product
from pathlib import Path

import pytest

from fastk.config.loading import list_shipped_protocols, load_config
from fastk.data.splits.protocol import Protocol
from fastk.engine.protocol_folds import build_fold_configs
from fastk.runtime.datasets.configs import make_dataset_config
from support import listed_trees, ocim_trees
from support import public_trees as trees
from support.partitions import build_test_partition, count_classes
from support.training import CCPE_CONFIG, touch_files
from support.wcps_trees import write_wcps

OCIM = dict(o="OULU-NPU", c="CASIA-FASD", i="Replay-Attack", m="MSU-MFSD")
WCS = dict(w="WMCA", c="CeFA", s="CASIA-SURF")
WMCA_CODES = {name: codes.split() for name, (_, codes) in trees.WMCA_ATTACKS.items()}
SIW_VIDEOS = {
    "Live": [f"Live_{n}" for n in range(30)],
    **{
        f"Spoof/{directory}": [f"{stem}_{n}" for n in range(18)]
        for directory, stem in trees.SIW_MV2.items()
    },
}


def write_siw_mv2(root):
    """Lists each species' first 11 videos as train, and omits each attack's last video."""
    touch_files(
        root,
        *(
            f"{directory}/{video}.mov"
            for directory, videos in SIW_VIDEOS.items()
            for video in videos
        ),
    )
    live, *attacks = SIW_VIDEOS.values()
    lists = dict(trainlist_live=live[:11], testlist_live=live[11:])
    lists["trainlist_all"] = [video for videos in attacks for video in videos[:11]]
    lists["testlist_all"] = [video for videos in attacks for video in videos[11:-1]]
    for name, lines in lists.items():
        trees.write_lines(root / f"{name}.txt", lines)


def write_surf(root, release):
    if release == "challenge":
        files = list(
            trees.iterate_surf_challenge(dict.fromkeys(trees.SURF_FRAMES, (30, 60)), people=5)
        )
        trees.write_surf_lists(touch_files(root, *dict(files)), files)
        return root
    for (split_index, split), n in product(enumerate(trees.SURF_FRAMES), range(12)):
        cuts = trees.SURF_CUTS[3:] if split == "Training" else trees.SURF_CUTS[:3]
        for clip in ("real", *(trees.SURF_CUTS if release == "fuller" else cuts)):
            part = "real_part" if clip == "real" else "fake_part"
            touch_files(root, f"{split}/{part}/CLKJ_AS{split_index}{n:03}/{clip}.rssdk/color/1.jpg")
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    users = re.compile(r"_(0[1-3]|21|36)_\d\.avi")
    touch_files(
        root / "OULU-NPU", *(name for name, _ in ocim_trees.iterate_oulu() if users.search(name))
    )
    for dataset in ("casia", "replay", "msu"):
        touch_files(
            root / ocim_trees.DIRECTORIES[dataset],
            *dict(ocim_trees.TREES[dataset](subject_count=3)),
        )
    ocim_trees.write_msu_lists(root / ocim_trees.DIRECTORIES["msu"])
    trees.write_wmca_list(touch_files(root / "WMCA", *dict(trees.iterate_wmca(step=3))))
    touch_files(root / "CeFA", *dict(trees.iterate_cefa([0, 1, 200, 201, 202, 203, 300])))
    write_surf(root / "CASIA-SURF", "challenge")
    write_siw_mv2(root / "SiW-Mv2")
    touch_files(root / "CelebA_Spoof", *dict(trees.iterate_celeba()))
    listed_trees.write_all(root)
    custom_files = product(
        "ab", ("train", "dev", "test"), ("live", "print", "replay", "mask"), "12"
    )
    touch_files(root / "own", *("{}/{}/{}/{}.mp4".format(*fields) for fields in custom_files))
    return root


@pytest.fixture(scope="module")
def wcps_root(tmp_path_factory):
    return write_wcps(tmp_path_factory.mktemp("wcps"))


def get_unseen_pattern(name, protocol):
    """Returns a regex for the path of every file that this fold reserves for testing."""
    if name.startswith("ocim_only"):
        return "|".join(f"/{title}/" for letter, title in OCIM.items() if letter != name[-1])
    if name.startswith("wcps") or name == "flexible_modal_to_w":
        titles = WCS | {"p": "PADISI-Face"}
        return "|".join(f"/{titles[letter]}/" for letter in name.rpartition("_")[2])
    if name.startswith(("ocim", "wcs")):
        letter = re.search(r"_(leave|to)_(\w)", name)[2]
        return f"/{(OCIM if name.startswith('ocim') else WCS)[letter]}/"
    attack = protocol.unseen_attack
    if name.startswith("oulu"):
        session = r"/\d_3_\d\d_\d\."
        medium = r"_[35]\.avi"
        phone = rf"/{protocol.datasets.oulu.get('phone')}_\d_\d\d_\d\."
        kinds = dict(p1=[session], p2=[medium], p3=[phone], p4=[session, medium, phone])
        kinds["zf"] = [medium, r"/\d_1_\d\d_1\."]
        return "|".join(["/Test_files/", *kinds[name.removeprefix("oulu_")]])
    return {
        "surf_unseen_attacks": lambda: r"/Testing/|/0[1-3]_e|-color\.jpg",
        "wmca_leave_attack": lambda: rf"_({'|'.join(WMCA_CODES[attack])})\.hdf5|/2\d\d_\d\d_000",
        "siw_mv2_leave_attack": lambda: f"(?i)/Spoof/{attack}/",
        "own_leave_attack": lambda: f"/test/|/{attack}/",
        "own_leave_domain": lambda: f"/own/{protocol.target}/",
        "celeba_to_all": lambda: "^(?!.*/CelebA_Spoof/)",
        "rose": lambda: "/ROSE/1[34]/",
        "siw_p1": lambda: "/Test/",
        "siw_p2": lambda: rf"/Test/|-[23]-{protocol.datasets.siw.tested_medium}-1\.mov",
        "siw_p3": lambda: rf"/Test/|-{dict(print=2, replay=3)[attack]}-\d-1\.mov",
        "hifimask_p1": lambda: "/1_2",
        "hifimask_p2": lambda: rf"/1_2|/1_\d\d_{str(protocol.datasets.hifimask.protocol)[-1]}_",
        "hifimask_p3": lambda: r"/1_2|/1_\d\d_2_",
        "uniattack_p1": lambda: "/AF-2",
        "uniattack_p2": lambda: {2.1: "/AF-2|/spoof/", 2.2: "/AF-2|-To-|/adv-"}[
            protocol.datasets.uniattack.protocol
        ],
        "own_data": lambda: "/test/",
        "flexible_modal": lambda: "/CLKJ_AS030|/AF-30",
        "synthetic": lambda: "tablet",
        "synthetic_depth": lambda: "tablet",
    }[name]()


def check_every_fold(name, root, options):
    dataset_config = make_dataset_config(root / "own") if name.startswith("own") else None
    config = load_config(CCPE_CONFIG, options | {"data_root": str(root)}, name, dataset_config)
    for fold in build_fold_configs(config).values() or [config]:
        splits = Protocol(**fold.protocol).partition(root).splits
        train, validation, target = (
            {sample.path.as_posix() for sample in split} for split in splits.values()
        )
        unseen = re.compile(get_unseen_pattern(name, fold.protocol)).search
        assert any(map(unseen, target))
        assert not target & (train | validation)
        assert not [*filter(unseen, validation)]
        assert len([*filter(unseen, train)]) == (10 if name.endswith("_5shot") else 0)


@pytest.mark.parametrize("name", list_shipped_protocols())
def test_shipped_protocol_excludes_unseen_data(root, wcps_root, name):
    overrides = {"protocol.datasets.synthetic.size": 32} if name.startswith("synthetic") else {}
    uses_mmdg_lists = name.startswith(("wcps", "flexible_modal"))
    check_every_fold(name, wcps_root if uses_mmdg_lists else root, overrides)


@pytest.mark.parametrize("release", ["newer", "fuller"])
def test_surf_test_cuts_are_unseen_in_every_release(tmp_path, release):
    write_surf(tmp_path / "CASIA-SURF", release)
    check_every_fold("surf_unseen_attacks", tmp_path, {})


@pytest.mark.parametrize(
    ("dev", "options", "kind"),
    [
        (["print", "mask"], {}, "the dev split of the data, without its unseen attacks"),
        (["print", "mask", "spoof"], dict(target_attacks=["mask"]), "the dev split"),
        (["mask"], {}, "held-out clips"),
        (["mask"], dict(unseen_attack="mask"), "held-out clips"),
    ],
)
def test_dev_split_excludes_unseen_attacks(dev, options, kind):
    for split, attacks in dict(train=["print"], dev=dev, test=["print", "mask"]).items():
        touch_files(
            Path("data", split),
            *(f"{attack}/{n}.mp4" for attack in ("live", *attacks) for n in "123"),
        )
    result = build_test_partition(Path("data"), **options)
    assert {sample.path.parent.name for sample in result.splits["validation"]} == {"live", "print"}
    assert result.validation.startswith(kind)


def test_unseen_attack_aliases_are_excluded(root):
    splits = build_test_partition(protocol="ocim_leave_o", root=root, unseen_attack="print").splits
    prints = re.compile(r"attack_print|printed_photo|/([3-6]|HR_[23])\.avi")
    assert not [
        sample
        for sample in splits["train"] + splits["validation"]
        if prints.search(str(sample.path))
    ]
    assert {sample.domain for sample in splits["train"] if not sample.live} == {
        "casia",
        "replay",
        "msu",
    }


def get_test_names(protocol, root, **options):
    return {
        sample.path.stem
        for sample in build_test_partition(protocol=protocol, root=root, **options).splits["target"]
    }


def test_siw_mv2_tests_all_attack_and_listed_live_videos(root):
    tested = get_test_names("siw_mv2_leave_attack", root, unseen_attack="mask_papermask")
    assert tested == {*SIW_VIDEOS["Live"][11:], *SIW_VIDEOS["Spoof/Mask_PaperMask"]}


@pytest.mark.parametrize("listed", ["grandtest", "LOO_prints"])
def test_wmca_tests_listed_eval_rows(tmp_path, listed):
    rows = [
        (name, split)
        for name, live, split in trees.iterate_wmca_rows(step=3)
        if listed == "grandtest" or live or (name[-4:] in WMCA_CODES["print"]) == (split == "eval")
    ]
    touch_files(tmp_path / "WMCA", *dict(trees.iterate_wmca(step=3)))
    trees.write_lines(
        tmp_path / f"WMCA/PROTOCOL-{listed}.csv", (f"{n},0,x,{sample}" for n, sample in rows)
    )
    kinds = "0_00", *WMCA_CODES["print"]
    expected = {Path(name).name for name, split in rows if split == "eval" and name.endswith(kinds)}
    assert get_test_names("wmca_leave_attack", tmp_path, unseen_attack="print") == expected


def test_zero_shot_protocols_test_whole_split(root):
    assert count_classes(
        build_test_partition(protocol="surf_unseen_attacks", root=root).splits["target"]
    ) == (
        30,
        60,
    )
    # Of the 35 published kinds, 14 are of the one test user and 21 of the three train users.
    assert len(get_test_names("oulu_zf", root)) == 14 + 21 * 3


def test_leave_one_out_is_disabled_by_default(root):
    stored = dict(datasets=dict(siw_mv2=dict(type="siw_mv2")), unseen_attack="print", reserved=5)
    target = build_test_partition(protocol="own_data", root=root, **stored).splits["target"]
    assert count_classes(target) == (19 - 5, 6 - 3)
