"""Reading manifests and score files in the formats that spreadsheets produce."""

import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastk.data.readers import Manifest
from fastk.errors import UserError
from fastk.evaluation.score_files import read_scores, write_scores
from fastk.runtime.datasets.tables import format_table, read_table
from fastk.structures import Sample

CANONICAL = "path,label,attack,score\n"
CANONICAL += "ä/1.png,live,,2.5\nä/2.png,spoof,print,-1.25\nb 3.png,spoof,replay,0\n"
VARIANTS = {
    "clean": CANONICAL,
    "bom and crlf": "\ufeff" + CANONICAL.replace("\n", "\r\n"),
    "semicolons": CANONICAL.replace(",", ";").replace("2.5", "2,5").replace("1.25", "1,25"),
    "tabs": CANONICAL.replace(",", "\t"),
    "title and empty rows": "My captures,,,\n\n" + CANONICAL.replace("\n", "\n,,,\n") + "\n\n",
    "backslashes": CANONICAL.replace("/", "\\"),
    "spaces": CANONICAL.replace(",", " , "),
    "case": CANONICAL.replace("label", "Label")
    .replace("live", "Bona Fide")
    .replace("print", "PRINT"),
    "species as label": CANONICAL.replace("spoof,print", "print,"),
    "excel's sep line": "sep=;\n" + CANONICAL.replace(",", ";"),
    "attack type": CANONICAL.replace("attack", "Attack Type"),
    "trailing commas": CANONICAL.replace("\n", ",,\n"),
}


def write_csv(text, name="table.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_parse_identically(variant):
    file = write_csv(VARIANTS[variant])
    directory = Path.cwd()
    assert Manifest(file).read() == [
        Sample(directory / "ä" / "1.png", True),
        Sample(directory / "ä" / "2.png", False, "print"),
        Sample(directory / "b 3.png", False, "replay"),
    ]
    scores = read_scores(file)
    assert scores.live.scores.tolist() == [2.5]
    assert {name: group.scores.tolist() for name, group in scores.species.items()} == {
        "print": [-1.25],
        "replay": [0],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.png,1\n", "line 2: label '1' could mean live or spoof"),
        ("path,label\na.png,live\n\nb.png,liev\n", "line 4: label 'liev' is not a label"),
        ("path,label\na.png,live\n./a.png,spoof\n", "already on line 2"),
        ("path,label,split\na.png,live,holdout\n", "'holdout' is not a split"),
        ("path,label\n,live\n", "path '' is empty"),
        ("path,label\na,b.png,live\n", "3 cells under a header of 2"),
        ('path,label\n"a.png,live\nb.png,live\n', "unexpected end"),
        ("path,label,Label\na.png,live,spoof\n", "two columns named 'label'"),
        ("file,class\na.png,live\n", "columns path,label"),
        ("path,label\n", "no rows"),
        ("path,label\nC:\\data\\a.png,live\n", "line 2: .* names a Windows drive"),
        ("path,label\na.png,live\n".encode("utf-16"), "Save it as 'CSV UTF-8'"),
        ("path,label\né.png,live\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_invalid_manifest_error_message(text, message):
    with pytest.raises(UserError, match=message):
        Manifest(write_csv(text)).read()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label;score\nlive;1,234\nspoof;2\n", "decimals or thousands"),
        ("label;score\nlive;1,5\nspoof;2.000\n", "decimals or thousands"),
        ("label,score\nlive,0,5\nspoof,0\n", "3 cells"),
        ("label,score\nlive,high\nspoof,0\n", "line 2: score 'high'"),
        ("label,score\nlive,1\nspoof,inf\n", "line 3: score 'inf'"),
        ("label,score\nlive,1\nspoof\n", "1 cells"),
        ("label,score\nlive,1\n", "No spoof sample"),
        ("is_bonafide,score\n1,1\n0,0\n", "neither True nor False"),
    ],
)
def test_invalid_score_file_error_message(text, message):
    with pytest.raises(UserError, match=message):
        read_scores(write_csv(text))


@pytest.mark.parametrize(("live_label", "expected"), [(1, [True, False]), ("-1", [False, True])])
def test_numeric_labels_follow_live_label(live_label, expected):
    samples = Manifest(write_csv("path,label\na.png,+1\nb.png,-1.0\n"), live_label).read()
    assert [sample.live for sample in samples] == expected


def test_subject_names_are_unicode_normalized():
    file = write_csv("path,label,subject\na.png,live,Zo\u00eb\nb.png,spoof,Zoe\u0308\n")
    assert {sample.subject for sample in Manifest(file).read()} == {"Zo\u00eb"}


@pytest.mark.parametrize("cell", ["", "nan", "NA", "n/a"])
def test_missing_score_counts_as_unscored(cell):
    assert (
        read_scores(write_csv(f"label,score\nlive,1\nspoof,0\nspoof,{cell}\n")).spoof.unscored == 1
    )


def test_bob_frame_scores_are_averaged_per_video():
    rows = "True,,v1,1\nTrue,,v1,nan\nTrue,,v1,2\nFALSE,print,v2,0.5\nFalse,print,v3,nan\n"
    scores = read_scores(write_csv("is_bonafide,attack_type,video_key,score\n" + rows))
    assert scores.live.scores.tolist() == [1.5]
    assert (scores.species["print"].scores.tolist(), scores.spoof.unscored) == ([0.5], 1)


def test_score_uses_dev_or_oracle_threshold(fastk):
    dev = write_csv("label,score\nlive,4\nspoof,2\n", "dev.csv")
    test = write_csv("label,score\nlive,5\nlive,2.5\nspoof,0\nspoof,1\n")
    selected = json.loads(fastk("score", test, "--dev", dev, "--json").out)
    assert selected["selection"] == "source_selected"
    assert (selected["threshold"], selected["hter"]) == (3, 0.25)
    for arguments in ([], ["--dev", test]):
        oracle = json.loads(fastk("score", test, *arguments, "--json").out)
        assert (oracle["selection"], oracle["threshold"], oracle["hter"]) == ("oracle", 1.75, 0)
    assert "25.00" in fastk("score", test, "--dev", dev).out


def test_scores_round_trip_exactly():
    values = np.array([1 / 3, -1e-30, np.nan], np.float32)
    write_scores(Path("s.csv"), [Sample(Path(f"{i}.png"), i == 0) for i in range(3)], values)
    scores = read_scores(Path("s.csv"))
    assert [*scores.live.scores, *scores.spoof.scores] == values[:2].tolist()


cells = st.text(" a1é=+-@',;\"\n\t|", max_size=6).map(str.strip)


@given(st.lists(st.tuples(cells.filter(bool), cells), min_size=1, max_size=5))
def test_cells_round_trip_with_formulas_escaped(rows):
    text = format_table(["a", "b"], rows)
    assert not any(
        cell.startswith(tuple("=+-@")) for row in csv.reader(text.splitlines(True)) for cell in row
    )
    with tempfile.TemporaryDirectory() as directory:
        table = read_table(write_csv(text, f"{directory}/t.csv"), ["a", "b"])
    assert list(zip(table.get_column("a"), table.get_column("b"), strict=True)) == rows


@given(
    scores=st.lists(st.floats(-99, 99), min_size=2, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    decimal=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    title_rows=st.lists(st.sampled_from([[], ["", ""], ["Scores; by label, 1 May"]]), max_size=3),
)
def test_scores_are_independent_of_csv_dialect(
    scores, delimiter, decimal, quoting, line_ending, encoding, title_rows
):
    rows = [[f"{score:.17e}".replace(".", decimal), "Spoof"] for score in scores]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "t.csv")
        with path.open("w", encoding=encoding, newline="") as file:
            writer = csv.writer(
                file, delimiter=delimiter, quoting=quoting, lineterminator=line_ending
            )
            writer.writerows([*title_rows, ["Score", "Label"], *rows, [], [7, "LIVE"]])
        assert read_scores(path).spoof.scores.tolist() == sorted(scores)


csv_fragments = st.sampled_from(
    ["live", "spoof", "1", "-2.5", "nan", ",", ",", ";", '"', "\n", "\n", "\r", "\0", "é"]
)


@given(st.lists(csv_fragments, max_size=12).map("".join))
def test_corrupt_score_file_parses_or_raises_user_error(suffix):
    with tempfile.TemporaryDirectory() as directory:
        file = write_csv("label,score\nlive,7\nspoof,-7\n" + suffix, f"{directory}/t.csv")
        try:
            outcome = f"{read_scores(file).live.scores.max()}"
        except UserError as error:
            outcome = str(error)
    assert outcome.startswith(str(file)) or float(outcome) >= 7
