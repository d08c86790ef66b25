"""The readers other than OCIM's, against their official counts and release variants."""

from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastk.errors import UserError
from fastk.registry import DATASETS
from support import public_trees as trees
from support.training import read_csv, touch_files

CEFA = dict(train=(600, 1800), dev=(300, 900), test=(600, 1800))
PUBLISHED = {  # name generator; (live, spoof) by split; subject count
    "wmca": (trees.iterate_wmca, {"": (347, 1332)}, 75),
    "surf": (
        trees.iterate_surf_newer,
        dict(train=(300, 900), dev=(100, 300), test=(600, 1791)),
        1000,
    ),
    "cefa": (trees.iterate_cefa, CEFA, 1500),
    "siw": (trees.iterate_siw, dict(train=(714, 1703), test=(599, 1462)), 165),
    "siw_mv2": (trees.iterate_siw_mv2, {"": (785, 915)}, 0),
    "rose": (trees.iterate_rose, dict(train=(448, 1300), test=(449, 1300)), 20),
}


def read_samples(dataset, files=(), root="data", **options):
    """Creates `files`, and returns the reader's samples and notes."""
    names = [file if isinstance(file, str) else file[0] for file in files]
    reader = DATASETS.build(dict(type=dataset, root=touch_files(Path(root), *names), **options))
    samples = reader.read()
    return samples, " ".join(reader.caveats(samples))


def read_names(dataset, names, root="data", **options):
    """Like `read_samples`, but injects `names` without creating files, which is faster."""
    reader = DATASETS.build(dict(type=dataset, root=root, **options))
    reader.files = [*reader.files, *(reader.root / name for name in names)]
    samples = reader.read()
    return samples, " ".join(reader.caveats(samples))


def count_by_split(samples):
    totals = Counter((sample.split, sample.live) for sample in samples)
    return {split: (totals[split, True], totals[split, False]) for split, _ in totals}


@pytest.mark.parametrize("dataset", PUBLISHED)
def test_complete_dataset_matches_published_counts(dataset):
    tree, splits, subject_count = PUBLISHED[dataset]
    expected_labels = {f"download/unpacked/{name}": live for name, live in tree()}
    samples, notes = read_names(dataset, expected_labels)
    assert (count_by_split(samples), notes) == (splits, "")
    assert {
        str(sample.path.relative_to(Path("data").absolute())): sample.live for sample in samples
    } == expected_labels
    assert (
        len({(sample.subject, sample.split) for sample in samples if sample.subject})
        == subject_count
    )
    assert len({sample.video for sample in samples}) == len(samples)
    assert "is incomplete" in read_names(dataset, list(expected_labels)[1:])[1]


def test_wmca_species_and_splits(fastk):
    names = [name for name, _ in trees.iterate_wmca()]
    others = [names[0].replace("RGB", "CDIT"), "documentation/bonafide_illustration_files.csv"]
    trees.write_wmca_list(touch_files(Path("data"), *names, *others))
    result = fastk("scan", "wmca", "data")
    rows = read_csv(result.out)
    assert (result.code, result.err) == (0, "")
    assert Counter(row["attack"] for row in rows) == {
        "": 347,
        **{species: count for species, (count, _) in trees.WMCA_ATTACKS.items()},
    }
    assert Counter(row["split"] for row in rows) == dict(train=565, dev=557, test=557)


@pytest.mark.parametrize(
    "name", ["preprocessed-face-station_CDIT/1/514_01_035_1_05.hdf5", "1_01_0001_0000_00_00.hdf5"]
)
def test_other_wmca_releases_are_rejected(name):
    with pytest.raises(UserError, match="no file like WMCA_preprocessed_RGB"):
        read_samples("wmca", [name])


def test_surf_challenge_matches_published_counts():
    files = list(trees.iterate_surf_challenge())
    trees.write_surf_lists(Path("data"), files)
    others = ["Val/0000/000000-depth.jpg", files[0][0].replace("color", "ir")]
    samples, notes = read_names("surf", [*dict(files), *others])
    assert list(count_by_split(samples).values()) == list(trees.SURF_FRAMES.values())
    assert ([sample.live for sample in samples], notes) == ([live for _, live in files], "")
    assert not any(sample.subject or sample.video for sample in samples if sample.split != "train")


def test_surf_public_lists_have_no_labels():
    files = list(trees.iterate_surf_challenge({"Training": (1, 1), "Val": (2, 2)}))
    trees.write_lines(Path("data/val_public_list.txt"), (f"{n} {n} {n} " for n, _ in files[2:]))
    samples, notes = read_samples("surf", files)
    assert count_by_split(samples) == {"train": (1, 1)}
    assert "is incomplete" in notes
    assert "4 files of CASIA-SURF are left out" in notes
    Path("data/val_public_list.txt").rename("data/val_private_list.txt")
    with pytest.raises(UserError, match="does not end in the label 0 or 1"):
        read_samples("surf")


@pytest.mark.parametrize(
    ("dataset", "name", "listed"),
    [
        ("surf", "Data/Val/real_part/CLKJ_AS0005/real.rssdk/color/0015.jpg", "SURF@p1_image_dev"),
        ("cefa", "Ethnicity/AF/AF-200/1_200_1_1_1/color/0001.jpg", "CeFA@p4.1_image_dev"),
    ],
)
def test_inverted_lists_are_ignored(dataset, name, listed):
    trees.write_lines(Path(f"data/protocol/CASIA_{listed}.txt"), [f"{name} 0"])
    assert count_by_split(read_samples(dataset, [name])[0]) == {"dev": (1, 0)}


def test_surf_extended_release_is_read():
    name = "Training/fake_train_part/CLKJ_CS0110/01_e_s.rssdk/color/91.jpg"
    assert [sample.attack for sample in read_samples("surf", [name])[0]] == ["01_e_s"]


def test_cefa_masks_are_always_attacks():
    masks = [
        f"CeFA-Mask/{kind}-Mask/1/3_1_1_1_1_1_1/profile/0001.jpg" for kind in ("3D", "Silicone")
    ]
    older = [name for name, _ in trees.iterate_cefa(top="CeFA-Race", colour="profile")]
    names = [*older, *masks, older[0].replace("profile", "depth")]
    samples, notes = read_names("cefa", names)
    assert (count_by_split(samples), notes) == (CEFA | dict(test=(600, 1802)), "")
    assert count_by_split(read_names("cefa", names, masks=False)[0]) == CEFA


def test_cefa_challenge_reads_only_labeled_clips():
    clips = ["train/1_000_1_1_1", "train/1_000_3_1_4", "dev/003000", "dev/003001"]
    names = [*(f"phase1/{clip}" for clip in clips), "phase2/test/000001"]
    trees.write_lines(Path("data/phase1/4@1_dev_ref.txt"), ["dev/003000 1", "dev/003001 0"])
    trees.write_lines(Path("data/phase2/4@1_test_res.txt"), ["test/000001 1"])  # a prediction
    samples, notes = read_samples("cefa", [f"{name}/profile/0001.jpg" for name in names])
    assert {sample.video: sample.live for sample in samples} == {
        **{"1_000_1_1_1": True, "1_000_3_1_4": False},
        **{"dev/003000": True, "dev/003001": False},
    }
    assert "CASIA-CeFA is incomplete" in notes


@pytest.mark.parametrize(("length", "expected"), [(50, list(range(1, 50, 5))), (3, [1, 2, 3])])
def test_cefa_selects_evenly_spaced_frames(length, expected):
    names = [f"1_000_1_1_1/color/{n}.jpg" for n in range(1, length + 1)]
    assert [
        int(sample.path.stem) for sample in read_samples("cefa", names, frames=10)[0]
    ] == expected


@pytest.mark.parametrize("form", ["json", "txt"])
def test_celeba_lists_override_directories(form):
    files = [*trees.iterate_celeba(), ("Data/train/7/live/000100.jpg", False)]
    if form == "json":
        trees.write_celeba_lists(Path("data"), files)
    else:
        lines = (f"{name} {int(not live)}" for name, live in files)
        trees.write_lines(Path("data/metas/intra_test/train_label.txt"), lines)
    samples, notes = read_samples("celeba", [*files, "Data/train_2/1/live/000001.jpg"])
    assert {"/".join(sample.path.parts[-5:]): sample.live for sample in samples} == dict(files)
    assert {sample.attack for sample in samples} == {"", "phone" if form == "json" else ""}
    assert "train 61 of 494405, test 7/13 of 19923/47247" in notes


def test_celeba_subset_is_deterministic():
    read_subset = partial(read_samples, "celeba", list(trees.iterate_celeba()), per_class=8)
    samples, notes = read_subset()
    assert count_by_split(samples) == {"train": (8, 8)}
    assert [sample.path.name for sample in samples] == [
        sample.path.name for sample in read_subset(root="elsewhere")[0]
    ]
    assert "its folders give the labels" in notes


def test_celeba_subset_cache_follows_files_and_lists(monkeypatch):
    files = list(trees.iterate_celeba())
    trees.write_celeba_lists(touch_files(Path("data"), "Data/train/0/live/000000_BB.txt"), files)
    first = read_samples("celeba", files, per_class=50)
    with monkeypatch.context() as patch:
        patch.setattr(DATASETS.get("celeba"), "parse_sample", None)
        assert repr(read_samples("celeba", per_class=50)) == repr(first)
    assert count_by_split(read_samples("celeba", per_class=3)[0]) == {"train": (3, 3)}
    Path("data", files[1][0]).unlink()
    assert "train 59 of" in read_samples("celeba", per_class=50)[1]
    trees.write_celeba_lists(Path("data"), [(name, True) for name, _ in files])
    assert count_by_split(read_samples("celeba", per_class=50)[0]) == {"train": (50, 0)}


def test_siw_mv2_splits_follow_lists():
    lists = {
        "trainlist_live": ["Live_1", "Live_900"],
        "trainlist_all": ["Paper_3", "Paper_3"],
        "testlist_live": ["Live_2"],
        "testlist_all": ["Mask_Paper_4"],
    }
    for name, lines in lists.items():
        trees.write_lines(Path(f"data/pro_3_text/{name}.txt"), lines)
    samples, notes = read_names("siw_mv2", dict(trees.iterate_siw_mv2()))
    assert [(sample.attack, sample.split) for sample in samples] == [
        *(("", "train"), ("", "test")),
        *(("print", "train"), ("mask_papermask", "test")),
    ]
    assert notes == "1696 videos of SiW-Mv2 are in no list and are left out."


def test_rose_split_follows_file_name():
    (sample,), _ = read_samples("rose", ["test/_13/Vl_NT_HW_g_E_5_30.mp4"])
    assert (sample.subject, sample.split, sample.attack) == ("rose_05", "train", "replay")


def test_similar_dataset_names_are_distinguished():
    directories = dict(
        siw="SiW_release", siw_mv2="SiW-Mv2", surf="CASIA_SURF", cefa="CASIA-SURF CeFA"
    )
    touch_files(
        Path("data"), *(f"{name}/readme" for name in (*directories.values(), "HQ-WMCA", "CelebA"))
    )
    for dataset, name in (directories | dict(wmca="WMCA", celeba="CelebA-Spoof")).items():
        assert DATASETS.build(dict(type=dataset)).root.name == name


def get_split(subject, last_train, last_dev):
    if subject <= last_train:
        return "train"
    return "dev" if subject <= last_dev else "test"


PARENT_DIRECTORIES = st.lists(
    st.sampled_from(["live", "spoof", "test", "Train", "é x", "1_000_1_1_1"])
)
CASES = st.sampled_from([str, str.upper, str.lower])
NAMED_FILES = st.one_of(
    st.builds(
        lambda phone, session, user, file: (
            ("oulu", f"Dev_files/{phone}_{session}_{user:02}_{file}.avi"),
            (file == 1, user, get_split(user, last_train=20, last_dev=35)),
        ),
        *(st.integers(1, maximum) for maximum in (6, 3, 55, 5)),
    ),
    st.builds(
        lambda race, person, clip: (
            ("cefa", f"{race}_{person:03}_{clip}/profile/0007.jpg"),
            (clip == "1_1_1", person, get_split(person, last_train=199, last_dev=299)),
        ),
        st.integers(1, 3),
        st.integers(0, 499),
        st.sampled_from(trees.CEFA_CLIPS),
    ),
    st.builds(
        lambda client, kind, instrument: (
            ("wmca", f"01.02.18/{client:03}_01_035_{kind}_{instrument:02}.hdf5"),
            (kind == 0, client, ""),
        ),
        st.integers(0, 999),
        st.integers(0, 4),
        st.integers(1, 2),
    ),
    st.builds(
        lambda person, kind, tail: (
            ("siw", f"Test/{'spoof' if kind > 1 else 'live'}/001/{person:03}-2-{kind}-1-2{tail}"),
            (kind == 1, person, "test"),
        ),
        st.integers(1, 165),
        st.integers(1, 3),
        st.sampled_from([".mov", ".m.mov", ".mp4"]),
    ),
    st.builds(
        lambda kind, glasses, person: (
            ("rose", f"{kind}_NT_IP_{glasses}_E_{person}_12.mp4"),
            (kind == "G", person, "train" if person < 13 else "test"),
        ),
        st.sampled_from(["G", "Ps", "Vm", "Mf"]),
        st.sampled_from(["g", "wg"]),
        st.integers(2, 23),
    ),
)


@given(NAMED_FILES, PARENT_DIRECTORIES, CASES)
def test_names_parse_in_any_case_and_directory(named_file, parents, case):
    (dataset, name), expected = named_file
    (sample,), _ = read_names(dataset, ["/".join([*parents, case(name)])])
    assert (sample.live, int(sample.subject.rpartition("_")[2]), sample.split) == expected
