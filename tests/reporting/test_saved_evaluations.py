"""`fastk test --out`: its files, its rates, and its row in a report."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy.stats import binomtest

from fastk import Predictor, load
from fastk.evaluation.presentation_rates import estimate_rate
from fastk.structures import Sample
from support.browser import FLAGS
from support.scenes import draw_scene
from support.training import read_csv, write_image

SPECIES = "=<b>mask</b>"


@pytest.fixture(scope="module")
def manifest(site, tmp_path_factory):
    """The site, with two live files that show no face, and a species of which none does."""
    root = tmp_path_factory.mktemp("manifest")
    rows = [f"{file},{file.parent.name},,mine" for file in sorted(site.glob("*/*.png"))]
    for index, labels in enumerate(["live,", "live,", f"spoof,{SPECIES}"]):
        rows.append(f"{write_image(root / f'{index}.png', draw_scene() + index)},{labels},mine")
    (root / "door.csv").write_text("\n".join(["path,label,attack,decision", *rows]))
    return root / "door.csv"


@pytest.fixture(scope="module")
def directory(scene_export, manifest):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTK_CACHE", str(manifest.with_name("cache")))
        load(scene_export).evaluate(manifest, out=manifest.with_name("tested"))
    return manifest.with_name("tested")


def read_figures(result, metric="hter"):
    assert result.code == 0, result.err
    return {
        (row["method"], row["training"], row["selection"]): row["mean"]
        for row in json.loads(result.out)["figures"]
        if row["metric"] == metric
    }


def test_scores_and_decisions_are_those_of_predict(scene_export, directory):
    rows = read_csv((directory / "scores.csv").read_text("utf-8"))
    predictions = Predictor(scene_export)([row["path"] for row in rows])
    assert [row["decision"] for row in rows] == [item.label for item in predictions]
    expected = np.array([item.score for item in predictions], float)
    assert [float(row["score"]) for row in rows] == pytest.approx(expected, abs=1e-5, nan_ok=True)
    assert (len(rows), rows[-1]["attack"], rows[0]["manifest_decision"]) == (
        60,
        f"'{SPECIES}",
        "mine",
    )


def test_rates_have_counts_and_exact_intervals(scene_export, site, directory):
    record = json.loads((directory / "test.json").read_text())
    predictor = Predictor(scene_export)
    accepted = {name: sum(map(bool, predictor(site / name))) for name in ("live", "replay")}
    bona_fide, species = record["bona_fide"], record["species"]
    cases = [
        (species["replay"]["error"], accepted["replay"], 19),
        (species[SPECIES]["error"], 0, 1),
        (species[SPECIES]["non_response"], 1, 1),
        (bona_fide["error"], 21 - accepted["live"], 21),
        (bona_fide["non_response"], 2, 21),
        (bona_fide["error_among_responses"], 19 - accepted["live"], 19),
    ]
    page = (directory / "report.html").read_text("utf-8")
    for rate, count, total in cases:
        low, high = binomtest(count, total).proportion_ci()
        assert (rate["count"], rate["total"]) == (count, total)
        assert (rate["low"], rate["high"]) == pytest.approx((low, high), abs=1e-6)
        assert f"{100 * low:.2f} to {100 * high:.2f}" in page
        assert f">{count} of {total}<" in page
    assert record["model_id"] == predictor.model.model_id
    assert record["model_id"] in page
    assert species[SPECIES]["error_among_responses"] is None
    assert record["metrics"]["bpcer"] == pytest.approx(1 - accepted["live"] / 21)


def test_interval_covers_the_rate_when_errors_cluster_by_subject():
    rng = np.random.default_rng(0)
    samples = [Sample(Path(str(index)), True, subject=str(index // 20)) for index in range(300)]
    subject_rates = rng.beta(1, 4, (300, 15)).repeat(20, axis=1)  # their mean is 0.2
    rates = [estimate_rate(samples, row) for row in rng.random((300, 300)) < subject_rates]
    assert 0.92 <= np.mean([rate.low <= 0.2 <= rate.high for rate in rates]) < 1


def test_page_fits_a_phone_and_keeps_names_as_text(chromium, directory):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.goto((directory / "report.html").as_uri())
        text = page.inner_text("main")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    for expected in (f"APCER, {SPECIES}", "APNRR, print", "BPNRR", "no certification", "30107-3"):
        assert expected in text


def test_report_has_a_row_for_each_test(fastk, scene_export, manifest, directory):
    strict = load(scene_export, threshold=99).evaluate(manifest, out="strict")
    stored = json.loads((directory / "test.json").read_text())["metrics"]
    figures = read_figures(fastk("report", directory, "strict", "--json"))
    assert figures["scenes", "", "source_selected"] == stored["hter"] < 0.4
    assert figures["scenes", "strict", "source_selected"] == strict.metrics["hter"] == 0.5

    page = Path("strict/report.html").read_bytes()
    assert fastk("report", "strict").code == 0
    assert fastk("report", "strict", "--out", "strict").code == 2
    assert Path("strict/report.html").read_bytes() == page


def test_report_puts_a_test_beside_the_run_with_its_samples(fastk, scene_export, directory):
    run = scene_export.with_name("run")
    assert fastk("test", run, "--out", "tested").code == 0
    result = fastk("report", run, "again=tested", directory, "--json")
    rows = json.loads(result.out)["figures"]
    targets = {row["method"]: row["target"] for row in rows}
    assert targets == {"vit": "c", "again": "c", "scenes": "door.csv"}


def test_report_never_ranks_a_test_on_calibration_captures_as_held_out(fastk, scene_export, site):
    load(scene_export).calibrate(site, "tuned", apcer=0.2).evaluate(site, out="tested")
    result = fastk("report", "tested", "--json")
    assert {*read_figures(result)} == {("tuned", "", "validation")}
    assert "not an independent test" in result.out


@pytest.mark.parametrize("name", ["scores.csv", "test.json"])
def test_report_refuses_a_damaged_test(fastk, directory, name):
    file = shutil.copytree(directory, Path("copy")) / name
    file.write_bytes(file.read_bytes()[:-20])
    result = fastk("report", "copy")
    assert (result.code, f"{name} is damaged" in result.err) == (2, True)


def test_out_needs_captures_and_a_new_directory(fastk, scene_export, directory):
    result = fastk("test", scene_export, "--out", "tested")
    assert (result.code, "--data" in result.err, Path("tested").exists()) == (2, True, False)
    result = fastk("test", scene_export, "--out", directory)
    assert (result.code, "not empty" in result.err) == (2, True)
