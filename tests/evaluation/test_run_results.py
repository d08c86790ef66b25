"""The `kind` of a result: how it is built, and how it is derived for files that lack it."""

import json

import pytest

from fastk.evaluation.run_results import build_results, is_adapted, restore_notes
from fastk.runs.directory import RunDirectory
from fastk.runs.migrations import derive_result_kind
from fastk.structures import Note
from support.paths import TESTS_DIRECTORY


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("format_1/vitaf", "trained"),
        ("format_1/adapted", "adapted"),
        ("format_2/run", "trained"),
        ("format_2/adapted", "adapted"),
        ("format_2/live_only", "live_only"),
    ],
)
def test_kind_is_derived_for_stored_runs(name, expected):
    directory = RunDirectory(TESTS_DIRECTORY / "stored" / name)
    assert "kind" not in json.loads(directory.results.read_text())
    assert directory.read_results()["kind"] == expected


def test_kind_is_derived_for_folds():
    assert derive_result_kind({"format": 1, "folds": {"target_a": {}}}) == "folds"


def test_live_only_check_preserves_an_earlier_adaptation():
    adapted = build_results("adapted", adapted={"name": "door"})
    checked = build_results("live_only", adapted, live_only=["Checked."])
    assert derive_result_kind(checked) == "live_only"
    assert is_adapted(checked)
    assert not is_adapted(build_results("live_only", build_results("trained"), live_only=[]))
    assert "live_only" not in build_results("adapted", checked)


def test_note_kinds_survive_serialization():
    results = build_results("trained", notes=[Note.from_text("incomplete", "A."), "B."])
    notes = restore_notes(json.loads(json.dumps(results)))
    assert [(note, note.kind) for note in notes] == [("A.", "incomplete"), ("B.", "")]
