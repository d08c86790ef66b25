"""`fastk adapt`: the fitted correction, its evaluation, and the inputs that it rejects."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from fastk.adaptation.correction import RIDGE_PENALTY, Correction, fit_correction
from support.new_camera import write_camera
from support.scenes import LONGER_TRAINING, parse_predictions, train_run
from support.training import approximate_metrics, read_csv


def parse_json_output(result):
    assert result.code == 0, result.err
    return json.loads(result.out)


def run_adapt(fastk, run="run", data="new", work_dir="adapted"):
    return parse_json_output(fastk("adapt", run, "--data", data, "--work-dir", work_dir, "--json"))


def test_correction_matches_sklearn_ridge():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(9, 20)) * rng.uniform(1, 9, 20) + 3
    scores = np.array([-1.0, 9, 2, -9])
    live = np.array([True, True, False, False])
    correction = fit_correction(rows[:4], scores, live, rows[4:], threshold=1, margin=3)
    scaled = (rows - rows.mean(0)) / np.sqrt(20 * (rows.var(0) + 0.1 * rows.var(0).mean()))
    scaled = np.c_[scaled, np.ones(9)]
    expected = (
        Ridge(RIDGE_PENALTY, fit_intercept=False)
        .fit(scaled, [5, 0, -4, 0, *[0] * 5])
        .predict(scaled)
    )
    assert correction(rows) == pytest.approx(expected)
    assert correction.threshold == pytest.approx(0.8 + 0.2 * (scores + expected[:4]).mean())


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ("ccpe/demo", LONGER_TRAINING),
        ("flip_it/ocim_leave_o", LONGER_TRAINING),  # its head has no parameters
        ("recommended/default", {"train_cfg.stages.main.steps": 30}),
    ],
)
def test_adapt_improves_new_camera_without_source_regression(fastk, captures, config, changes):
    run = train_run(captures, "run", changes, config)
    files = {file: file.read_bytes() for file in run.rglob("*.*")}
    write_camera("new")
    report = run_adapt(fastk)
    assert {file: file.read_bytes() for file in files} == files
    assert json.loads(Path("adapted/results.json").read_text())["kind"] == "adapted"
    assert report["validation_kind"] == "3-fold cross-validation over subjects of new"
    assert report["new"]["before"]["hter"] == 0.5
    assert report["new"]["after"]["hter"] <= 0.1
    assert report["source"]["after"]["hter"] <= report["source"]["before"]["hter"]

    before, after = (
        parse_json_output(fastk("test", name, "--data", write_camera("later", seed=1), "--json"))
        for name in ("run", "adapted")
    )
    assert (before["hter"], after["hter"]) == (0.5, pytest.approx(0, abs=0.1))
    assert before["threshold"] != after["threshold"] == report["threshold"]
    assert after["selection"] == "adapted"
    assert parse_json_output(fastk("test", "adapted", "--json"))["hter"] == 0
    assert "12 of 12 test files" in fastk("test", "adapted", "--data", "new").out


def test_uninformative_labels_are_rejected(fastk, captures):
    train_run(captures, "run", LONGER_TRAINING)
    for seed, name in enumerate(("live", "spoof")):
        write_camera("one", subject_count=8, seed=seed, classes=[True])
        shutil.copytree("one/live", Path("new", name))
    result = fastk("adapt", "run", "--data", "new", "--work-dir", "adapted")
    assert (result.code, Path("adapted").exists()) == (2, False)
    assert "after adapting: The model is no better than chance" in result.err


def test_swapped_labels_are_rejected(fastk, captures):
    train_run(captures, "run", LONGER_TRAINING)
    for old, new in (("live", "spoof"), ("spoof", "live")):
        shutil.copytree(captures / "c" / old, Path("new", new))
    result = fastk("adapt", "run", "--data", "new", "--work-dir", "adapted")
    assert (result.code, Path("adapted").exists()) == (2, False)
    assert "labels swapped" in result.err


def test_regressed_model_is_not_written(fastk, captures, monkeypatch):
    train_run(captures, "run", LONGER_TRAINING)
    monkeypatch.setattr(
        "fastk.adaptation.adapt.fit_correction",
        lambda features, *_: Correction(np.zeros(features.shape[1]), bias=1e3, threshold=0),
    )
    result = fastk("adapt", "run", "--data", captures / "c", "--work-dir", "adapted")
    assert (result.code, Path("adapted").exists()) == (2, False)
    assert "worse on c: HTER goes from 0.0%" in result.err


def test_test_split_is_evaluated_but_not_fitted(fastk, captures):
    train_run(captures, "run", LONGER_TRAINING)
    write_camera("new/train")
    run_adapt(fastk, work_dir="without")
    write_camera("new/test", seed=1)
    report = run_adapt(fastk)
    weights = [Path(name, "model.safetensors").read_bytes() for name in ("adapted", "without")]
    assert weights[0] == weights[1]
    tested = parse_json_output(fastk("test", "adapted", "--data", "new", "--json"))
    assert tested == tested | approximate_metrics(report["new"]["after"])

    assert fastk("export", "adapted", "--out", "export").code == 0
    written = read_csv(Path("adapted/scores/validation.csv").read_text())
    scores = [
        row["score"] for row in parse_predictions(fastk("predict", "export", "new/test", "--json"))
    ]
    assert scores == pytest.approx([float(row["score"]) for row in written], abs=1e-3)


def test_adapt_supports_adapted_run_and_missing_source_data(fastk, captures):
    data = Path(shutil.copytree(captures, "data")).absolute()
    train_run(data, "run", {"train_cfg.stages.main.steps": 30}, "recommended/default")
    write_camera("new", subject_count=1)
    first = run_adapt(fastk)
    assert "overstated" in first["notes"][0]
    second = run_adapt(fastk, "adapted", write_camera("later", seed=1), "twice")
    assert second["source"]["before"] == approximate_metrics(first["source"]["after"])
    assert second["new"]["before"]["hter"] < 0.5

    shutil.rmtree(data)
    result = fastk("adapt", "run", "--data", "later", "--work-dir", "alone")
    assert [line.split()[:2] for line in result.out.splitlines()[2:4]] == [
        ["later", "before"],
        ["later", "after"],
    ]
    assert "source validation" not in result.out
    assert "not at hand" in result.out


def test_invalid_input_exits_2_and_writes_nothing(fastk, captures):
    train_run(captures, "run")
    write_camera("new")
    write_camera("only", classes=[False])
    rows = [f"{'ab'[i % 2]}{i}.mp4,{('live', 'spoof')[i % 2]}" for i in range(64)]
    for row in rows:
        Path(row.split(",")[0]).touch()
    Path("many.csv").write_text("\n".join(["path,label", *rows]))
    for arguments, cause in [
        (["--work-dir", "out"], "--data"),
        (["--work-dir", "run", "--data", "new"], "not empty"),
        (
            ["--work-dir", "out", "--data", "only"],
            "2 live and 2 spoof files, and there are 0 and 6",
        ),
        (["--work-dir", "out", "--data", "many.csv"], "up to 500 crops"),
    ]:
        result = fastk("adapt", "run", *arguments)
        assert (result.code, result.out) == (2, ""), arguments
        assert cause in result.err
    assert not [*Path().glob("out"), *Path().glob(".*")]
