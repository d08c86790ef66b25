"""Training on WCS datasets of valid HDF5 and JPEG files."""

import json
from collections import Counter
from pathlib import Path

import pytest

from support.public_trees import write_wcs
from support.training import format_cfg_options, get_tiny_overrides, read_csv


@pytest.fixture(scope="module")
def wcs(tmp_path_factory):
    root = write_wcs(tmp_path_factory.mktemp("wcs"))
    (root / "CASIA-SURF/Testing/0000/000000-color.jpg").write_text("a broken download")
    return root


@pytest.mark.parametrize(
    ("config", "target"),
    [("ccpe/wcs_leave_w", "wmca"), ("vitaf/wcs_leave_c", "cefa")],
)
def test_wcs_training_end_to_end(fastk, wcs, config, target):
    options = {
        key: 20 if key.endswith(".steps") else value
        for key, value in get_tiny_overrides(config).items()
    }
    options |= {"train_cfg.val_interval": 20, "protocol.crop.detector.type": "YuNet"}  # not built
    result = fastk(
        "train", config, "--data-root", wcs, "--work-dir", "run", *format_cfg_options(options)
    )
    assert result.code == 0, result.err
    results = json.loads(Path("run/results.json").read_text())
    metrics = results["targets"][target]["source_selected"]
    assert metrics["auc"] > 0.95

    rows = read_csv(Path("run/scores/target.csv").read_text())
    assert set(Counter(row["video"] for row in rows).values()) == {10}
    assert len({row["score"] for row in rows}) > len(rows) / 2  # frames are scored separately
    assert sum(metrics["samples"].values()) == len(rows)
    for text in (result.out, Path("run/train.log").read_text(), " ".join(results["notes"])):
        for name in ("WMCA", "CASIA-CeFA", "CASIA-SURF"):
            assert f"{name} is incomplete" in text
        assert "000000-color.jpg" in text
        assert ("Few-shot: " in text) == config.startswith("vitaf")
    assert results["data"]["train"]["unreadable"] == 1
    assert json.loads(fastk("test", "run", "--json").out)["auc"] == pytest.approx(metrics["auc"])
