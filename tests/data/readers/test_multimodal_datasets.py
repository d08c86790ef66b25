"""Depth and infrared of WMCA, CeFA, PADISI-Face and CASIA-SURF, and the protocols on them."""

import json
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from fastk.data.planes import read_plane
from fastk.data.readers import CasiaCefa, CasiaSurf, PadisiFace, Wmca
from fastk.errors import UserError
from fastk.evaluation.evaluators import FlexibleModal
from fastk.evaluation.metrics import Scores
from support.partitions import build_test_partition, count_by_domain
from support.public_trees import write_lines
from support.training import format_cfg_options, get_tiny_overrides, read_csv, touch_files
from support.wcps_trees import format_list_line, write_padisi_lists, write_wcps

DOMAINS = {"w": "wmca", "c": "cefa", "p": "padisi", "s": "surf"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_wcps(tmp_path_factory.mktemp("wcps"))


@pytest.mark.parametrize("reader", [Wmca, CasiaCefa, PadisiFace, CasiaSurf])
def test_each_sample_has_its_own_depth_and_infrared(root, reader):
    samples = reader(data_root=root).read()
    assert {sample.live for sample in samples} == {True, False}
    for sample in samples:
        planes = {plane.name: read_plane(plane, sample.path) for plane in sample.planes}
        depth, infrared = (planes[name][-12].astype(float) for name in ("depth", "ir"))
        assert depth[-1] > depth[len(depth) // 2]
        assert infrared[-1] < infrared[len(infrared) // 2]
        assert (depth[0] > depth[len(depth) // 2]) == sample.live
        assert {plane.registered for plane in sample.planes} == {reader in (Wmca, PadisiFace)}


def test_absent_modality_is_not_listed(tmp_path):
    touch_files(tmp_path, *(f"Val/0000/00000{name}.jpg" for name in ("1-color", "1-ir", "2-depth")))
    write_lines(tmp_path / "val_private_list.txt", ["Val/0000/000001-color.jpg 1"])
    touch_files(tmp_path, "001_01_000_0_00.hdf5")
    (sample,) = CasiaSurf(tmp_path).read()
    assert [(plane.name, plane.path.name) for plane in sample.planes] == [("ir", "000001-ir.jpg")]
    assert Wmca(tmp_path).read()[0].planes == ()


@pytest.mark.parametrize("letter", DOMAINS)
def test_fixed_protocol_uses_each_list_for_its_own_purpose(root, letter):
    splits = build_test_partition(protocol=f"wcps_leave_{letter}", root=root).splits
    target = DOMAINS[letter]
    sources = {*DOMAINS.values()} - {target}
    scored = dict.fromkeys(DOMAINS.values(), (2, 2)) | {"wmca": (6, 6)}  # three frames a video
    assert count_by_domain(splits["train"]) == dict.fromkeys(sources, (2, 2))
    assert count_by_domain(splits["validation"]) == {name: scored[name] for name in sources}
    assert count_by_domain(splits["target"]) == {target: scored[target]}
    assert [{s.split for s in split} for split in splits.values()] == [{"train"}, {"dev"}, {"test"}]


def test_flexible_modal_protocols_share_their_sources(root):
    within, across = (
        build_test_partition(protocol=name, root=root).splits
        for name in ("flexible_modal", "flexible_modal_to_w")
    )
    assert (within["train"], within["validation"]) == (across["train"], across["validation"])
    assert count_by_domain(within["target"]) == {"surf": (2, 2), "cefa": (2, 2)}
    assert count_by_domain(across["target"]) == {"wmca": (18, 18)}


def test_limited_source_run_pools_targets_and_reads_every_modality(fastk, root):
    config = "vit/ocim_leave_o"
    options = get_tiny_overrides(config) | {"model.modalities": ["rgb", "depth", "ir"]}
    result = fastk(
        *("train", config, "--protocol", "wcps_ps_to_cw", "--data-root", root, "--work-dir", "run"),
        *format_cfg_options(options),
    )
    assert result.code == 0, result.err
    results = json.loads(Path("run/results.json").read_text())
    assert list(results["targets"]) == ["cefa+wmca"]
    assert results["targets"]["cefa+wmca"]["oracle"]["samples"] == {"live": 8, "spoof": 8}
    assert not [note for note in results["notes"] if "masked" in note]
    rows = read_csv(Path("run/scores/target.csv").read_text())
    assert len({row["score"] for row in rows}) == 16
    assert "P&S→C&W" in fastk("report", "run").out


def test_test_frame_in_validation_list_stays_in_test(tmp_path):
    clip = "Race/AF/AF-300/1_300_1_1_1"
    touch_files(tmp_path, f"{clip}/color/0026.jpg")
    with pytest.raises(UserError, match=r"has no C-train\.txt.*MMDG-Benchmark"):
        CasiaCefa(tmp_path, mmdg_lists=True).read()
    touch_files(tmp_path, "C-train.txt", "C-val.txt", "C-test.txt")
    with pytest.raises(UserError, match="name none of the files"):
        CasiaCefa(tmp_path, mmdg_lists=True).read()
    write_lines(tmp_path / "C-val.txt", [format_list_line(clip, "profile", "0026", True)])
    reader = CasiaCefa(tmp_path, mmdg_lists=True)
    assert [sample.split for sample in reader.read()] == ["test"]
    assert reader.notes[0].kind == "incomplete"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("z0000001", "m51001", 1, "train")], "line 2: ground_truth 'm51001' is neither"),
        ([("z0000001", "m00000", 1, "eval")], "line 2: partition_name 'eval' is none of"),
        ([("z0000001", code, 1, "test") for code in ("m00000", "m50101")], "line 3: trial"),
    ],
)
def test_invalid_padisi_row_is_named(tmp_path, rows, message):
    write_padisi_lists(touch_files(tmp_path, "z0000001.npz"), rows)
    with pytest.raises(UserError, match=message):
        PadisiFace(tmp_path).read()


def test_padisi_needs_multispectral_release_and_lists(tmp_path):
    touch_files(tmp_path, "padisi_USC_FACE_preprocessed.bz2")
    with pytest.raises(UserError, match="multi-spectral release"):
        PadisiFace(tmp_path).read()
    with pytest.raises(UserError, match="Copy the directory data/face_partitions"):
        PadisiFace(touch_files(tmp_path, "z0000001.npz")).read()
    with pytest.raises(UserError, match="fold=3"):
        PadisiFace(tmp_path, fold=3)


def test_corrupted_lists_raise_only_user_errors(tmp_path):
    clip = "Race/AF/AF-000/1_000_1_1_1"
    touch_files(tmp_path, "z0000001.npz", f"{clip}/color/0001.jpg", "C-val.txt", "C-test.txt")
    write_lines(tmp_path / "C-train.txt", [format_list_line(clip, "color", "0001", True)])
    write_padisi_lists(tmp_path, [("z0000001", "m50201", 1, "valid")])
    rng = random.Random(0)
    for file in [tmp_path / "C-train.txt", *sorted(tmp_path.glob("*.csv"))]:
        original = file.read_bytes()
        for _ in range(50):
            corrupted = bytearray(original)
            corrupted[rng.randrange(len(original))] = rng.choice(b' ,/.\n"\0\xff7')
            file.write_bytes(corrupted)
            with suppress(UserError):
                assert [s.live for s in CasiaCefa(tmp_path, mmdg_lists=True).read()] == [True]
                assert not any(sample.live for sample in PadisiFace(tmp_path).read())
        file.write_bytes(original)


def test_flexible_modal_metrics_equal_counts():
    spoof, live = np.arange(2000) - 1899.5, np.array([-1, 50, 97, 98, 100])
    scores = Scores([*live, *spoof], np.arange(2005) < 5)
    # Two attacks may pass, at 98.5 and 99.5. At a logit of 0, a hundred do.
    expected = {"tpr_at_fpr01": 2 / 5, "hter_at_half": (100 / 2000 + 1 / 5) / 2}
    assert FlexibleModal().evaluate(scores, threshold=7) == pytest.approx(expected)
    assert FlexibleModal().evaluate(Scores([1, 0], [True, False]), 0)["tpr_at_fpr01"] is None
