"""Directories and manifests with the case, Unicode forms and system files of Windows and macOS."""

import os
from pathlib import Path

import pytest

from fastk.data.readers import Folder, Manifest
from fastk.errors import UserError
from support.training import touch_files

COMPOSED, DECOMPOSED = "Zo\u00eb", "Zoe\u0308"


def write_manifest(*lines):
    Path("m.csv").write_text("\n".join(lines), encoding="utf-8")
    return Manifest("m.csv")


@pytest.mark.parametrize(
    ("listed", "stored"),
    [
        ("LIVE\\Ann 1.JPG", "live/ann 1.jpg"),
        (f"{COMPOSED}/{COMPOSED}.png", f"{DECOMPOSED}/{DECOMPOSED}.png"),
        (f".\\x\\..\\{DECOMPOSED}.png", f"{COMPOSED.upper()}.png"),
    ],
)
def test_path_matches_across_case_and_unicode_form(listed, stored):
    touch_files(Path(), stored)
    (sample,) = write_manifest("path,label", f"{listed},live").read()
    assert sample.path.samefile(stored)


def test_exact_path_is_preferred_and_ambiguous_path_rejected():
    if len(os.listdir(touch_files(Path(), "ab.png", "AB.png"))) == 1:  # noqa: PTH208
        pytest.skip("this file system ignores case")
    samples = write_manifest("path,label", "AB.png,live", "ab.png,spoof").read()
    assert [sample.path.name for sample in samples] == ["AB.png", "ab.png"]
    with pytest.raises(UserError, match=r"line 2: path 'Ab\.png' could mean"):
        write_manifest("path,label", "Ab.png,live").read()


def test_path_differing_in_case_is_duplicate():
    touch_files(Path(), "a.png")
    with pytest.raises(UserError, match="already on line 2"):
        write_manifest("path,label", "a.png,live", "A.PNG,spoof").read()


def test_system_files_in_manifest_are_ignored():
    system_files = ["live/._a.png,live", "live\\Thumbs.db,live", ".DS_Store,"]
    (sample,) = write_manifest("path,label", *system_files, "live/a.png,live").read()
    assert sample.path.name == "a.png"
    with pytest.raises(UserError, match="line 5: label 'liev'"):
        write_manifest("path,label", *system_files, "live/a.png,liev").read()


def test_domain_and_subject_ignore_case():
    touch_files(Path("data"), "test/Door/live/Ann/1.png", "train/door/spoof/ANN/1.png")
    touch_files(Path("data"), "@eaDir/1.png", "$RECYCLE.BIN/1.png")
    listed = write_manifest("path,label,domain,subject", "1,live,Door,Ann", "2,spoof,door,ANN")
    for reader in (Folder("data"), listed):
        assert [(sample.domain, sample.subject) for sample in reader.read()] == [
            ("Door", "Ann")
        ] * 2


@pytest.mark.parametrize(
    ("columns", "hints"),
    [
        ("camera,notes", ["gives the domain"]),
        ("subject,subject_age", []),
        ("notes,offset", []),
    ],
)
def test_unused_grouping_column_produces_warning(fastk, columns, hints):
    write_manifest(f"path,label,{columns}", "a.png,live,1,test")
    warnings = fastk("scan", "manifest", "m.csv").err
    assert warnings.count("divides no data") == len(hints)
    assert all(hint in warnings for hint in hints)


def test_scan_preserves_extra_columns(fastk):
    listed = write_manifest("path,label,Skin type,=x", "a.png,live,VI,", "b.png,spoof,,=1")
    output = fastk("scan", "manifest", "m.csv").out
    assert output.startswith("path,label,attack,domain,subject,video,split,skin_type,'=x\n")
    Path("again.csv").write_text(output)
    assert [sample.extra for sample in Manifest("again.csv").read()] == [
        sample.extra for sample in listed.read()
    ]


@pytest.mark.parametrize(
    ("column", "cells"), [("split", ["train", "", "test", ""]), ("domain", ["a", "", "b", ""])]
)
def test_empty_merged_cells_are_rejected(column, cells):
    rows = (f"{n}.png,live,{cell}" for n, cell in enumerate(cells))
    with pytest.raises(UserError, match=f"line 3: the {column} is empty"):
        write_manifest(f"path,label,{column}", *rows).read()


def test_unambiguous_empty_split_is_accepted():
    rows = "1,live,a,", "2,live,a,test", "3,live,b,train", "4,live,c,"
    assert len(write_manifest("path,label,domain,split", *rows).read()) == 4


def test_live_label_contradicting_attack_is_rejected():
    write_manifest("path,label,attack", "a.png,0,none", "b.png,1,Print")
    assert [sample.live for sample in Manifest("m.csv", live_label=0).read()] == [True, False]
    with pytest.raises(UserError, match="line 3: --live-label 1 makes this print attack live"):
        Manifest("m.csv", live_label=1).read()


def test_directory_of_subjects_under_spoof_is_species():
    names = "live/Ann/1.png", "spoof/Phone/ann/1.png", "spoof/Phone/bob/1.png", "spoof/cy/x/1.png"
    samples = Folder(touch_files(Path("data"), *names)).read()
    assert [(sample.attack, sample.subject) for sample in samples] == [
        *(("", "Ann"), ("phone", "Ann")),
        *(("phone", "bob"), ("", "cy")),
    ]


def test_split_directory_synonyms_are_not_domains():
    samples = Folder(
        touch_files(Path("data"), "Test Set/live/1.png", "train_data/live/1.png")
    ).read()
    assert [(sample.domain, sample.split) for sample in samples] == [("", "test"), ("", "train")]
