"""Synonyms of a manifest's column names."""

from itertools import product
from pathlib import Path

import pytest

from fastk.data.readers import Manifest
from fastk.data.splits.protocol import Protocol
from fastk.errors import UserError
from fastk.runtime.datasets.configs import make_dataset_config
from support.partitions import build_test_partition


def write_manifest(columns, *rows):
    lines = [f"{n}.mp4,{('live', 'spoof')[n % 2]},{row}" for n, row in enumerate(rows)]
    Path("m.csv").write_text("\n".join([f"path,label,{columns}", *lines]))
    return Path("m.csv")


@pytest.mark.parametrize(
    ("column", "field", "cells"),
    [
        *((name, "subject", "ab") for name in ("subject_id", "Person", "clientID", "User-Name")),
        *((name, "video", "ab") for name in ("video_id", "Clip", "video path")),
        *((name, "split", ["train", "test"]) for name in ("partition", "Set", "usage")),
        ("domain_id", "domain", "ab"),
        ("spoof_type", "attack", ["", "mask"]),
    ],
)
def test_synonym_replaces_missing_or_empty_column(column, field, cells):
    for header, ending in ((column, ""), (f"{column},{field}", ",")):
        samples = Manifest(write_manifest(header, *(cell + ending for cell in cells))).read()
        assert [getattr(sample, field) for sample in samples] == [*cells]


def test_synonyms_keep_subjects_and_test_rows_out_of_training():
    rows = [f"{n},{'test' if n > 4 else 'train'}" for n, _ in product(range(7), range(4))]
    splits = build_test_partition(write_manifest("person_id,partition", *rows)).splits
    train, validation, test = (
        {int(sample.path.stem) // 4 for sample in split} for split in splits.values()
    )
    assert (len(train), len(validation), train & validation, test) == (4, 1, set(), {5, 6})


@pytest.mark.parametrize(
    ("columns", "field"),
    [
        ("person,client_id", "subject"),
        ("notes,source_video", "video"),
        ("notes,is_test", "split"),
        ("notes,partition", "split"),
    ],
)
def test_ambiguous_grouping_column_is_rejected(columns, field):
    with pytest.raises(UserError, match=f"Name the column that does '{field}'"):
        Manifest(write_manifest(columns, "1,0", "2,1")).read()
    suffixed_columns = ",".join(f"{name}_note" for name in columns.split(","))
    assert not any(
        getattr(sample, field)
        for sample in Manifest(write_manifest(suffixed_columns, "1,0", "2,1")).read()
    )


@pytest.mark.parametrize("columns", ["subject_age,video_length", "offset,subject_note"])
def test_descriptive_column_is_extra(columns):
    (sample,) = Manifest(write_manifest(columns, "1,2")).read()
    assert (sample.subject, sample.video, sample.split, len(sample.extra)) == ("", "", "", 2)


def test_synonyms_are_disabled_by_default():
    data = make_dataset_config(write_manifest("partition", "train", "train", "test", "test"))
    protocol = Protocol({"data": data}, {}, dict(count=1), dict(count=1), validation=None)
    assert [*protocol.partition("data").splits] == ["train"]


def test_misnamed_sensor_column_produces_note(fastk):
    result = fastk("scan", "manifest", write_manifest("depth,IR path,hair", "d.png,i.png,red"))
    assert result.err.count("is not given to the model") == 1
    assert "'ir_path'" in result.err
