"""Tables for a paper: external scores, further metrics and selections, marks and widths."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy.special import expit
from sklearn.metrics import roc_auc_score, roc_curve

from fastk.engine.selection import Selection
from fastk.evaluation.evaluators import Evaluation
from fastk.registry import EVALUATORS
from fastk.reporting.report import Report
from support.fake_runs import make_samples, write_run
from support.training import CCPE_CONFIG, TINY, format_cfg_options, read_csv

TARGETS = dict(m="msu", c="casia", i="replay", o="oulu")


@EVALUATORS.register_module()
class Separation:
    def __init__(self):
        self.better = {"gap": "higher"}

    def evaluate(self, scores, threshold):
        return {"gap": float(scores.live.scores.mean() - scores.spoof.scores.mean())}


def make_sweep(*gaps, letters="mcio", seeds=2, **options):
    for method, gap in zip(("ssdg", "ccpe", "coop", "vit"), gaps, strict=False):
        for letter in letters:
            for seed in range(seeds):
                config = f"{method}/ocim_leave_{letter}"
                write_run(f"runs/{config}/{seed}", config, seed=seed, gap=gap, **options)


def write_external_scores(name, *domains, columns="path,label,score", seed=0):
    """Lists the samples of `domains` shuffled, under another root and with another suffix."""
    random, lines = np.random.default_rng(seed), []
    for s in (s for domain in domains for s in make_samples(domain=domain)):
        path = f"D:\\faces\\{s.domain}\\{s.path.parent.name}\\{s.path.stem}.png"
        cells = dict(path=path, label="live" if s.live else "spoof", domain=s.domain)
        cells |= dict(score=random.normal(2 * s.live), number=int(s.live))
        lines.append(",".join(str(cells[column]) for column in columns.split(",")))
    header = columns.replace("number", "label")
    Path(name).write_text("\n".join([header, *random.permutation(lines)]))
    return name


def get_records(fastk, *arguments, **filters):
    result = fastk("report", *arguments, "--json")
    assert result.code == 0, result.err
    return [f for f in json.loads(result.out)["figures"] if filters.items() <= f.items()]


@pytest.mark.parametrize("columns", ["path,label,score", "label,score", "number,score,domain"])
def test_external_row_matches_score_command(fastk, columns):
    make_sweep(3, letters="o")
    test = write_external_scores("a=b.csv", "oulu", columns=columns)
    dev = write_external_scores("dev.csv", "x", columns=columns, seed=1)
    label = ["--live-label", 1] * ("number" in columns)
    for selection, dev_options in (("oracle", []), ("source_selected", ["--dev", dev])):
        expected = json.loads(fastk("score", test, *dev_options, *label, "--json").out)
        actual = get_records(
            fastk, "runs", f"External={test},{dev}", *label, method="External", selection=selection
        )
        assert len(actual) == 12
        if "path" in columns:  # then the runs' data shows that each species has too few attacks
            expected["bpcer100"] = None
        assert {f["metric"]: f["mean"] for f in actual} == {
            f["metric"]: expected[f["metric"]] for f in actual
        }
    result = fastk("report", "runs", f"External={test}", *label).out
    assert ("names no files" in result) == ("path" not in columns)
    assert ("not tested on the same" in result) == ("path" not in columns)


def test_score_file_spans_targets_and_files_of_one_name_are_seeds(fastk):
    make_sweep(3)
    first_file = write_external_scores("a.csv", "msu", "oulu")
    second_file = write_external_scores("b.csv", "oulu", seed=1)
    actual = get_records(
        fastk, "runs", f"T={first_file}", f"T={second_file}", method="T", metric="auc"
    )
    assert [(f["target"], f["runs"]) for f in actual] == [("msu", 1), ("oulu", 2)]
    rows = [row for row in read_csv(Path(first_file).read_text()) if "msu" in row["path"]]
    expected = roc_auc_score(
        [r["label"] == "live" for r in rows], [float(r["score"]) for r in rows]
    )
    assert actual[0]["mean"] == pytest.approx(expected)
    assert fastk("visualize", "roc", "runs", f"T={first_file}").code == 0
    records = get_records(fastk, f"A={first_file}", f"B={second_file}", metric="auc")
    assert [(f["method"], f["target"]) for f in records] == [("A", "test"), ("B", "test")]


def test_copy_of_run_scores_has_zero_paired_difference(fastk):
    run = write_run("run", gap=1)
    header, *lines = (run / "scores/target_oracle.csv").read_text().splitlines()
    Path("copy.csv").write_text("\n".join([header, *reversed(lines)]))
    actual = json.loads(fastk("report", run, "Copy=copy.csv", "--json").out)["comparisons"]
    (paired,) = (record for record in actual if record["selection"] == "oracle")
    assert (paired["value"], paired["p"], paired["reason"]) == (0, 1, None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda lines: lines[:-3], "lacks 3 of the 160 test samples of oulu"),
        (lambda lines: [*lines, "other.png,live,1"], "line 162: other.png is a repeat, or no test"),
        (lambda lines: [*lines, lines[1]], "is a repeat"),
        (
            lambda lines: [re.sub("live(?=,2)", "spoof", line) for line in lines],
            "label is not that",
        ),
        (
            lambda lines: [line.replace("D:\\faces\\oulu\\", "") for line in lines],
            "several targets",
        ),
        (lambda lines: [line.partition(",")[2] for line in lines], "a column `domain`"),
    ],
)
def test_score_file_with_mismatched_samples_is_rejected(fastk, change, cause):
    make_sweep(3, letters="mo", seeds=1)
    file = Path(write_external_scores("a.csv", "oulu"))
    file.write_text("\n".join(change(file.read_text().splitlines())))
    result = fastk("report", "runs", "T=a.csv")
    assert (result.code, cause in result.err) == (2, True), result.err


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_ece_and_tpr_at_five_percent_match_reference(fastk, as_probabilities):
    random = np.random.default_rng(0)
    live = random.random(500) < 0.3
    logits = random.normal(3 * live - 1, 2)
    p, gap = expit(logits), 0
    confidence, is_correct = np.maximum(p, 1 - p), (p >= 0.5) == live
    for low in np.arange(15) / 15:
        if (inside := (confidence > low) & (confidence <= low + 1 / 15)).any():
            gap += inside.mean() * abs(is_correct[inside].mean() - confidence[inside].mean())
    pairs = zip(live, p if as_probabilities else logits, strict=True)
    Path("a.csv").write_text("label,score\n" + "".join(f"{int(y)},{x}\n" for y, x in pairs))
    actual = json.loads(fastk("score", "a.csv", "--live-label", 1, "--json").out)
    fpr, tpr, _ = roc_curve(live, logits, drop_intermediate=False)
    assert (actual["ece"], actual["tpr_at_fpr5"]) == pytest.approx((gap, tpr[fpr <= 0.05].max()))


def test_last_ten_is_mean_of_last_ten_evaluations():
    samples, random, rates = make_samples(), np.random.default_rng(0), []
    selection = Selection({"target": samples}, Evaluation())
    live = np.array([sample.live for sample in samples])
    for step in range(14):
        selections = selection.collect_results("t")["targets"]["t"] if step else {}
        assert ("last_ten" in selections) == (step >= 10)
        selection.record_evaluation(step, {"target": (x := random.normal(step / 4 * live))}, dict)
        fpr, tpr, _ = roc_curve(live, x, drop_intermediate=False)
        equal = np.abs(fpr - 1 + tpr).round(9).argmin()
        rates.append([roc_auc_score(live, x), (fpr[equal] + 1 - tpr[equal]) / 2])
    actual = selection.collect_results("t")["targets"]["t"]["last_ten"]
    assert [actual["auc"], actual["hter"]] == pytest.approx(np.mean(rates[4:], axis=0))
    assert actual["steps"] == [*range(4, 14)]


def test_plugin_metric_and_last_ten_appear_in_every_format(fastk, captures):
    options = TINY | {"train_cfg.stages.main.steps": 10, "train_cfg.val_interval": 1}
    options |= {"evaluators.gap": dict(type="Separation"), "protocol.fold_over": "target"}
    trained = fastk(
        "train", CCPE_CONFIG, "--data", captures, "--work-dir", "run", *format_cfg_options(options)
    )
    assert re.search(r"ECE +gap\n(.*\n)*mean +last_ten", trained.out), trained.err
    results = json.loads(Path("run/results.json").read_text())
    (actual,) = get_records(fastk, "run", target="c", selection="last_ten", metric="gap")
    assert actual["mean"] == results["folds"]["target_c"]["last_ten"]["gap"]
    for suffix in ("html", "md", "tex"):
        assert f"{actual['mean']:.4g}".lstrip("-") in Path(f"run/report.{suffix}").read_text()
    assert {f["selection"] for f in get_records(fastk, "run", "--selection", "last_ten")} == {
        "last_ten"
    }
    assert "oracle" not in fastk("report", "run", "--selection", "source_selected").out


def test_best_two_are_marked_and_each_metric_has_a_mean(fastk):
    make_sweep(2, 5, 3, 1)
    grid = Report(["runs"], metrics=["hter", "auc"], selection="source_selected").grids[0]
    assert [*grid.groups] == ["O&C&I→M", "O&M&I→C", "O&C&M→I", "I&C&M→O", "Mean"]
    marks = {row.labels[0]: {cell.mark for cell in row.cells} for row in grid.rows}
    assert marks == dict(ccpe={"best"}, coop={"second"}, ssdg={None}, vit={None})
    areas = [float(cell.value) for cell in grid.rows[-1].cells[1::2]]
    assert areas[-1] == pytest.approx(np.mean(areas[:-1]), abs=0.011)
    assert "needs ten evaluations" in fastk("report", "runs", "--selection", "last_ten").err


def test_settings_that_differ_only_by_target_share_a_labelled_row():
    for letter, rate in zip("mo", (1e-3, 1e-4), strict=True):
        write_run(letter, f"ssdg/ocim_leave_{letter}", options={"train_cfg.optimizer.lr": rate})
    (row,) = Report(["m", "o"]).sections[0].table.rows
    assert (row.label, [*row.cells]) == ("ssdg (settings by target)", ["msu", "oulu"])


@pytest.mark.parametrize("options", [[], ["--selection", "oracle", "--metrics", "hter", "auc"]])
def test_tables_and_figures_fit_a_two_column_paper(fastk, pdflatex, options):
    make_sweep(2, 5, 3)
    score_file = write_external_scores("a.csv", *TARGETS.values())
    fastk("report", "runs", f"External={score_file}", "--out", "t", *options)
    body = r"\input{t/report}"
    for kind in ("roc", "learning"):
        fastk("visualize", kind, "runs", "--out", kind)
        body += rf"\begin{{figure}}\includegraphics{{{kind}.pdf}}\end{{figure}}"
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\setlength{\textwidth}{6.875in}\setlength{\columnsep}{0.3125in}"  # CVPR's
        r"\setlength{\textheight}{8.875in}\let\fit\resizebox"
        r"\renewcommand{\resizebox}[3]{\sbox0{#3}\typeout{wide \the\wd0}\fit{#1}{#2}{#3}}"
        rf"\begin{{document}}Text.{body}\end{{document}}"
    )
    command = [pdflatex, "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.run(
        command, capture_output=True, text=True, errors="replace", check=True
    ).stdout
    assert not re.search("Overfull|too large", log)
    assert max(map(float, re.findall(r"wide ([\d.]+)pt", log))) < 497 / 0.85
    table = Path("t/report.tex").read_text()
    assert all(text in table for text in (r"I\&C\&M$\to$O", r"\textbf", r"\underline", "OULU-NPU"))


def test_page_shows_headline_and_every_mean(fastk, chromium):
    make_sweep(1, 2)
    fastk("report", "runs")
    results = [json.loads(path.read_text()) for path in Path("runs/ccpe").rglob("results.json")]
    hter = np.mean([t["source_selected"]["hter"] for r in results for t in r["targets"].values()])
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.goto(Path("runs/report.html").absolute().as_uri())
        headline = page.locator(".headline").inner_text()
        min_threshold = min(result["threshold"] for result in results)
        for part in (
            "ccpe",
            f"{100 * hter:.2f}%",
            "95% interval",
            "160 live",
            f"{min_threshold:.3f}",
        ):
            assert part in headline
        for width, media in ((390, "screen"), (1280, "screen"), (1920, "screen"), (700, "print")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(media=media)
            means = page.locator("thead th", has_text="Mean").all()
            elements = means if width == 390 else page.locator("section > .blocks table").all()
            assert len(means) == 3
            assert all(
                (box := element.bounding_box())["x"] + box["width"] <= width for element in elements
            )
        assert page.locator("tbody th.stub").first.inner_text().split() == [
            "ccpe",
            "source_selected",
        ]
        details = page.locator("details").first.text_content()
    assert "runs/ccpe/ocim_leave_m/1" in details
    result = json.loads(Path("runs/ccpe/ocim_leave_m/0/results.json").read_text())
    bpcer = result["targets"]["msu"]["source_selected"]["bpcer"]
    assert f"False rejects: {round(40 * bpcer)} " in details
