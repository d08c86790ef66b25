"""A report pools and ranks only runs whose code and data agree, and its sentences are true."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from sklearn.metrics import roc_auc_score

from support.fake_runs import make_samples, write_run
from support.training import CCPE_CONFIG, TINY, format_cfg_options, read_csv

CAMERAS = ("door", "gate", "hall", "lift")
OLD_CODE, NEW_CODE = {"digest": "a" * 64}, {"digest": "b" * 64}


def write_report(fastk, *sources):
    """Returns the report in every format."""
    result = fastk("report", *sources, "--out", "out")
    assert result.code == 0, result.err
    texts = {
        suffix: Path(f"out/report.{suffix}").read_text() for suffix in ("html", "md", "tex", "csv")
    }
    texts["tex"] = re.sub(r"(?m)^%.*", "", texts["tex"])
    return texts | {"text": result.out}


def select_records(texts, metric="auc", selection="oracle"):
    records = read_csv(texts["csv"])
    return [row for row in records if (row["metric"], row["selection"]) == (metric, selection)]


def assert_no_winner(texts):
    assert "lowest HTER" not in texts["html"]
    assert 'class="best"' not in texts["html"]
    assert r"\textbf" not in texts["tex"]
    assert not re.search(r"\*\*\d+\.\d", texts["md"])


def write_score_file(name, gap, unscored_count=0, unscored_class="spoof", directory="data"):
    """Writes 30 live samples and 30 attacks, whose mean scores are `gap` apart."""
    random, lines = np.random.default_rng(0), ["path,label,score"]
    for label, mean in (("live", gap), ("spoof", 0)):
        for index in range(30):
            is_unscored = label == unscored_class and index < unscored_count
            score = "nan" if is_unscored else random.normal(mean)
            lines.append(f"{directory}/{label}/{index}.mp4,{label},{score}")
    Path(name).write_text("\n".join(lines))
    return name


def update_results(run, change):
    results = json.loads((run / "results.json").read_text())
    change(results)
    (run / "results.json").write_text(json.dumps(results))


@pytest.mark.parametrize("first_results", [{"code": OLD_CODE}, {}])
@pytest.mark.parametrize("second_seed", [0, 1])
def test_runs_of_different_code_get_separate_rows(fastk, first_results, second_seed):
    runs = [
        write_run("runs/a", gap=0.5, **first_results),
        write_run("runs/b", gap=4, seed=second_seed, code=NEW_CODE),
    ]
    expected = []
    for run in runs:
        rows = read_csv((run / "scores/target_oracle.csv").read_text())
        labels = [row["label"] == "live" for row in rows]
        expected.append(roc_auc_score(labels, [float(row["score"]) for row in rows]))
    texts = write_report(fastk, "runs")
    records = select_records(texts)
    assert [float(record["mean"]) for record in records] == pytest.approx(expected)
    assert records[1]["training"] == "code bbbbbbbb"
    assert_no_winner(texts)


def test_mean_over_targets_does_not_mix_code(fastk):
    write_run("runs/o", "ccpe/ocim_leave_o", code=OLD_CODE)
    write_run("runs/m", "ccpe/ocim_leave_m", code=NEW_CODE)
    records = select_records(write_report(fastk, "runs"))
    assert len({record["training"] for record in records}) == 2


def test_runs_of_equal_code_and_data_are_pooled_and_ranked(fastk):
    for seed in (0, 1):
        write_run(f"runs/ccpe{seed}", seed=seed, gap=4, code=NEW_CODE)
        write_run(f"runs/ssdg{seed}", "ssdg/ocim_leave_o", seed=seed, gap=1, code=NEW_CODE)
    texts = write_report(fastk, "runs")
    assert [(row["training"], row["runs"]) for row in select_records(texts)] == [("", "2")] * 2
    assert "ccpe has the lowest HTER of 2 rows" in texts["html"]
    assert r"\textbf" in texts["tex"]


@pytest.mark.parametrize(("fastk_digest", "is_ranked"), [("1", True), ("2", False)])
def test_plugin_that_only_one_method_uses_does_not_prevent_ranking(fastk, fastk_digest, is_ranked):
    write_run("runs/a", gap=4, code=OLD_CODE | {"fastk": "1", "plugins": {}})
    code = NEW_CODE | {"fastk": fastk_digest, "plugins": {"centre": "3"}}
    write_run("runs/b", "ssdg/ocim_leave_o", gap=1, code=code)
    assert ("lowest HTER" in write_report(fastk, "runs")["html"]) == is_ranked


def test_hyperparameters_are_not_chosen_across_code(fastk):
    write_run("runs/a", options={"train_cfg.optimizer.lr": 0.1}, code=OLD_CODE)
    write_run("runs/b", options={"train_cfg.optimizer.lr": 0.2}, code=NEW_CODE)
    assert {row["chosen"] for row in select_records(write_report(fastk, "runs"))} == {""}


@pytest.mark.parametrize(("count", "label"), [(28, "spoof"), (6, "spoof"), (6, "live")])
def test_score_file_with_many_unscored_samples_is_noted_and_not_ranked(fastk, count, label):
    partial_file = write_score_file("partial.csv", 9, count, label)
    rate = f"{label} {100 * count / 30:.2f}"
    assert rate in fastk("score", partial_file).out
    texts = write_report(fastk, f"X={partial_file}", f"Y={write_score_file('full.csv', 1)}")
    assert all(rate in text and "not ranked" in text for text in texts.values())
    assert_no_winner(texts)
    assert f"no score for {count / 30:.0%}" in texts["html"]  # in the curves' legend


def test_lone_score_file_with_many_unscored_samples_has_no_headline(fastk):
    page = write_report(fastk, f"X={write_score_file('partial.csv', 9, 28)}")["html"]
    assert "<dd>0.00%" not in page
    assert "28 of 30 attacks" in page


def test_rows_with_the_same_few_unscored_samples_are_ranked(fastk):
    files = [f"{gap}={write_score_file(f'{gap}.csv', gap, 3)}" for gap in (1, 3)]
    assert "3 has the lowest HTER of 2 rows" in write_report(fastk, *files)["html"]


@pytest.mark.parametrize(
    "changes",
    [
        {"target": make_samples(21, domain="oulu")},
        {"notes": ["MSU-MFSD is incomplete (live/spoof videos): all 1/2 of 70/210."]},
        {"protocol": "ocim_leave_o_celeba_5shot"},
        {"code": NEW_CODE},
    ],
)
def test_runs_of_different_data_or_code_have_no_winner(fastk, changes):
    write_run("runs/a", gap=1)
    write_run("runs/b", "ssdg/ocim_leave_o", gap=4, **changes)
    assert_no_winner(write_report(fastk, "runs"))


def test_runs_of_different_training_files_have_no_winner(fastk):
    write_run("runs/a", gap=1)
    run = write_run("runs/b", "ssdg/ocim_leave_o", gap=4)
    update_results(run, lambda results: results["data"]["train"].update(fingerprint="other"))
    texts = write_report(fastk, "runs")
    assert_no_winner(texts)
    assert "their training data differs" in texts["tex"]


def test_tied_runs_have_no_winner(fastk):
    scores = np.random.default_rng(0).normal([2 * sample.live for sample in make_samples()])
    for method in ("ccpe", "ssdg"):
        write_run(f"runs/{method}", f"{method}/ocim_leave_o", scores=scores, gap=0.1)
    assert_no_winner(write_report(fastk, "runs", "--selection", "oracle"))


def test_score_files_of_different_samples_are_not_ranked_or_pooled(fastk):
    first, second = write_score_file("a.csv", 1), write_score_file("b.csv", 4, directory="other")
    assert_no_winner(write_report(fastk, f"A={first}", f"B={second}"))
    records = select_records(write_report(fastk, f"A={first}", f"A={second}"))
    assert [record["runs"] for record in records] == ["1", "1"]


def test_configs_that_split_one_manifest_differently_have_plain_names(fastk, captures):
    Path("list.csv").write_text(fastk("scan", "folder", captures).out)
    for name, fold_count in (("held_out", None), ("folds", 2)):
        options = TINY | {"name": name, "cross_validation": fold_count, "protocol.target": "c"}
        arguments = "--data", "list.csv", "--work-dir", f"runs/{name}", *format_cfg_options(options)
        assert fastk("train", CCPE_CONFIG, *arguments).code == 0
    texts = write_report(fastk, "runs")
    assert [record["training"] for record in select_records(texts)] == ["", ""]
    assert "not ranked" not in texts["text"]


def test_option_that_selects_test_samples_is_named_instead_of_a_data_version(fastk):
    write_run("runs/a")
    prints = [sample for sample in make_samples(domain="oulu") if sample.attack != "replay"]
    write_run("runs/b", options={"protocol.target_attacks": ["print"]}, target=prints)
    records = select_records(write_report(fastk, "runs"))
    assert [record["training"] for record in records] == ["", "target_attacks=['print']"]


def make_camera_runs(method, gap, cameras=CAMERAS, seed_count=1):
    for camera in cameras:
        for seed in range(seed_count):
            path, options = f"runs/{method}/{camera}{seed}", {"protocol.target": camera}
            write_run(path, f"{method}/ocim_leave_o", "synthetic", options, gap=gap, seed=seed)


def test_sentences_match_the_table(fastk):
    make_camera_runs("ccpe", 5)
    make_camera_runs("ssdg", 1)
    texts = write_report(fastk, "runs")
    assert all("one camera" not in text and "underlined" not in text for text in texts.values())
    assert "its band" not in texts["html"]
    make_camera_runs("coop", 2, CAMERAS[:1])
    texts = write_report(fastk, "runs")
    assert "lowest HTER of the ranked rows (2 of 3)" in texts["html"]
    for table in texts["tex"].split(r"\begin{table")[1:]:
        assert ("underlined" in table) == (r"\underline" in table)
    assert "one camera" in write_report(fastk, "runs/coop")["text"]


def test_caveat_of_one_row_names_that_row(fastk):
    write_run("runs/a")
    write_run("runs/b", "ssdg/ocim_leave_o", target=make_samples(4, domain="oulu"))
    printed = write_report(fastk, "runs")["text"]
    assert re.search(r"(?m)^ssdg .*: The sample is too small", printed)


def test_learning_chart_needs_two_points(fastk):
    write_run("once", steps=1, training=[])
    assert "against Step" not in write_report(fastk, "once")["html"]
    assert fastk("visualize", "learning", "once").code == 2
    assert "Loss against Step" in write_report(fastk, write_run("twice"))["html"]


MEASURE_PAGE = """() => {
    document.querySelectorAll("details").forEach(element => element.open = true);
    const sizes = [...document.querySelectorAll("main *")]
        .filter(element => [...element.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
        .filter(element => element.getBoundingClientRect().height)
        .map(element => {
            const matrix = element.getScreenCTM?.() ?? {a: 1, b: 0};
            return parseFloat(getComputedStyle(element).fontSize) * Math.hypot(matrix.a, matrix.b);
        });
    const boxes = [document.documentElement, ...document.querySelectorAll(".scroll, td")];
    return {
        fontSize: Math.min(...sizes),
        overflow: Math.max(...boxes.map(box => box.scrollWidth - box.clientWidth)),
        banners: [...document.querySelectorAll(".warning")].map(banner => banner.offsetHeight),
    };
}"""


def test_report_of_four_cameras_is_readable_on_a_phone(fastk, chromium):
    for method, gap in (("ccpe", 2), ("ssdg", -1), ("coop", 0)):
        make_camera_runs(method, gap, seed_count=2)
    write_report(fastk, "runs")
    flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.goto(Path("out/report.html").absolute().as_uri())
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            measures = page.evaluate(MEASURE_PAGE)
            assert measures["overflow"] <= 0
            assert measures["fontSize"] >= 12
            assert len(measures["banners"]) == 1
            assert measures["banners"][0] < 300
