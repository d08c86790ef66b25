"""The paired test of each metric, and the marks of rows that had access to the target."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from fastk.registry import EVALUATORS
from fastk.reporting.report import Report
from support.fake_runs import make_samples, write_run

SAMPLES = make_samples(60)
IS_LIVE = np.array([sample.live for sample in SAMPLES])


@EVALUATORS.register_module()
class MeanLiveScoreEvaluator:
    def evaluate(self, scores, threshold):
        return {"live_mean": float(scores.live.scores.mean())}


def write_pair(**arguments):
    """Writes two runs whose scores share most of their noise. Returns the scores, [2, N]."""
    rng = np.random.default_rng(0)
    shared = np.repeat(rng.normal(size=60), 8) + rng.normal(size=len(SAMPLES))
    noise = 0.5 * (rng.normal(size=(2, len(SAMPLES))) + np.repeat(rng.normal(size=(2, 60)), 8, 1))
    scores = np.outer([2.0, 2.4], IS_LIVE - 0.5) + shared + noise
    for name, values in zip(("ccpe", "ssdg"), scores, strict=True):
        write_run(
            f"runs/{name}", f"{name}/ocim_leave_o", target=SAMPLES, scores=values, **arguments
        )
    return scores


def compute_auc(values, is_live):
    return (values[is_live, None] > values[~is_live]).mean()


def test_auc_difference_matches_the_jackknife_over_subjects(fastk):
    scores = write_pair()
    actual = json.loads(fastk("report", "runs", "--json").out)["comparisons"][0]["metrics"]["auc"]

    def compute_difference(mask):
        first, second = (compute_auc(values[mask], IS_LIVE[mask]) for values in scores)
        return first - second

    subjects = np.repeat(np.arange(60), 8)
    estimates = [compute_difference(subjects != subject) for subject in range(60)]
    half_width = stats.t.ppf(0.975, 59) * np.sqrt(59 * np.var(estimates))
    assert actual["value"] == pytest.approx(compute_difference(subjects >= 0))
    assert actual["high"] - actual["value"] == pytest.approx(half_width, rel=0.15)


def test_every_shown_metric_is_compared(fastk):
    scores = write_pair()
    names = ["eer", "tpr_at_fpr1", "apcer", "bpcer", "acer", "bpcer20", "ece"]
    report = json.loads(fastk("report", "runs", "--json", "--metrics", *names).out)
    means = {(r["method"], r["selection"], r["metric"]): r["mean"] for r in report["figures"]}
    for comparison in report["comparisons"]:
        assert [*comparison["metrics"]] == ["hter", *names]
        for name, result in comparison["metrics"].items():
            first, second = (means[row, comparison["selection"], name] for row in ("ccpe", "ssdg"))
            assert result["value"] == pytest.approx(first - second)
            assert result["low"] < result["value"] < result["high"]

    thresholds = [
        json.loads(Path("runs", name, "results.json").read_text())["threshold"]
        for name in ("ccpe", "ssdg")
    ]
    is_rejected = scores[:, IS_LIVE] < np.array(thresholds)[:, None]
    expected = stats.ttest_rel(*is_rejected.reshape(2, 60, 2).mean(axis=2)).confidence_interval()
    actual = report["comparisons"][0]["metrics"]["bpcer"]
    assert (actual["low"], actual["high"]) == pytest.approx(expected, abs=0.012)
    assert "ECE of ccpe minus that of ssdg" in fastk("report", "runs", "--metrics", "ece").out


@pytest.mark.parametrize("evaluator", ["MeanLiveScoreEvaluator", "NotImportedEvaluator"])
def test_plugin_metric_is_compared_if_its_evaluator_is_loaded(fastk, evaluator):
    scores = write_pair(options={"evaluators": {"mean": {"type": evaluator}}})
    for name, values in zip(("ccpe", "ssdg"), scores, strict=True):
        file = Path("runs", name, "results.json")
        results = json.loads(file.read_text())
        results["targets"]["oulu"]["source_selected"]["live_mean"] = values[IS_LIVE].mean()
        file.write_text(json.dumps(results))
    selected, oracle = json.loads(fastk("report", "runs", "--json").out)["comparisons"]
    actual = selected["metrics"]["live_mean"]
    expected = stats.ttest_rel(*scores[:, IS_LIVE].reshape(2, 60, 2).mean(axis=2))
    bounds = expected.confidence_interval()
    assert actual["value"] == pytest.approx(np.mean(bounds))
    if evaluator == "NotImportedEvaluator":
        assert (actual["p"], actual["reason"]) == (None, "no_evaluator")
    else:
        assert (actual["low"], actual["high"]) == pytest.approx(bounds, abs=0.04)
    assert oracle["metrics"]["live_mean"]["reason"] == "no_value"


@pytest.mark.parametrize(
    ("option", "value", "mark"),
    [
        ("unlabeled", "test", "unlabelled target test split"),
        ("test_time_adaptation", {"type": "Tent"}, "test-time adaptation"),
        ("one_class", True, "live only"),
    ],
)
def test_marked_row_is_not_ranked_with_the_others(option, value, mark):
    write_run("runs/a", "ccpe/ocim_leave_o", gap=1)
    write_run("runs/b", "ssdg/ocim_leave_o", gap=2)
    write_run("runs/c", "ssdg/ocim_leave_o", options={f"protocol.{option}": value}, gap=9)
    (section,) = Report(["runs"], metrics=["auc"], selection="oracle").sections
    marks = {row.labels[0]: row.cells[0].mark for row in section.grids[0].rows}
    assert marks == {"ccpe": None, "ssdg": "best", f"ssdg ({mark})": None}
    assert any(f"marked '{mark}'" in note for note in section.grids[0].notes)
    assert {row.training for row in section.published_rows} == {""}


def test_each_single_source_has_its_own_table():
    for letter in "cm":
        options = {"protocol.target": "replay"}
        write_run(f"runs/{letter}", protocol=f"ocim_only_{letter}", options=options)
    tables = [section.table for section in Report(["runs"]).sections]
    assert [table.get_heading("replay") for table in tables] == ["C→I", "M→I"]
