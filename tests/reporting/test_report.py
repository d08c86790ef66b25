import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from scipy import stats
from sklearn.metrics import roc_curve
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastk.evaluation import intervals
from fastk.evaluation.score_files import (
    parse_score_table,
    read_score_table,
    read_scores,
    write_scores,
)
from fastk.evaluation.summary import MISSING_VALUE
from fastk.registry import DATASETS
from fastk.reporting.page import curves, errors
from fastk.reporting.page.faces import FaceReader
from fastk.reporting.page.page import render_page
from fastk.reporting.report import Report
from fastk.reporting.sample_table import SampleTable
from fastk.reporting.tables import published
from fastk.sweeps.definition import list_shipped_sweeps, load_sweep
from support.fake_runs import make_samples, write_run
from support.training import CCPE_CONFIG, TINY, format_cfg_options, read_csv, touch_files

SPECIAL_TEXT = "=1+1 <script>alert(1)</script> \\input{x} $50% & #_^~ [a]|*b* é中\n"


def get_records(fastk, *runs, **filters):
    result = fastk("report", *runs, "--json")
    assert result.code == 0, result.err
    filters = {"metric": "hter", "selection": "source_selected"} | filters
    return [
        record for record in json.loads(result.out)["figures"] if filters.items() <= record.items()
    ]


def read_hter(run, selection):
    (target,) = json.loads((run / "results.json").read_text())["targets"].values()
    return target[selection]["hter"]


def test_table_has_methods_by_targets_and_a_line_per_selection(fastk):
    runs = {
        (method, letter): [
            write_run(f"runs/{method}/{letter}{seed}", f"{method}/ocim_leave_{letter}", seed=seed)
            for seed in range(3)
        ]
        for method in ("ccpe", "ssdg")
        for letter in "om"
    }
    output = fastk("report", "runs", "--format", "markdown").out
    assert output == Path("runs/report.md").read_text()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    rows = [[re.sub(r"\*\*|\\", "", cell) for cell in row] for row in rows if len(row) == 11]
    table = {tuple(row[:2]): row[2:] for row in rows}
    assert table["Method", "Selection"][::3] == ["O&C&I→M HTER", "I&C&M→O HTER", "Mean HTER"]
    for method in ("ccpe", "ssdg"):
        for selection in ("source_selected", "oracle"):
            hters = 100 * np.array(
                [[read_hter(run, selection) for run in runs[method, letter]] for letter in "mo"]
            )
            expected = [
                f"{v.mean():.2f} ± {v.std(ddof=1):.2f}" for v in (*hters, hters.mean(axis=0))
            ]
            assert table[method, selection][::3] == expected


def test_runs_that_differ_beyond_seed_are_not_averaged(fastk):
    write_run("runs/a")
    write_run("runs/b", seed=1, options={"train_cfg.log_interval": 7})
    write_run("runs/c", seed=2, options={"model.prompts.learnable.depth": 2})
    write_run("runs/d", seed=3, protocol="ocim_leave_o_celeba_5shot")
    write_run("runs/e", seed=4, target=make_samples(21, domain="oulu"))
    write_run("runs/f", seed=5, protocol="ocim_mi_to_o")
    shutil.copytree("runs/a", "runs/copy")
    shutil.copytree("runs/a", "runs/killed", ignore=shutil.ignore_patterns("results.json"))
    assert [(f["method"], f["training"], f["runs"]) for f in get_records(fastk, "runs")] == [
        ("ccpe, depth=1", "", 2),
        ("ccpe, depth=2", "", 1),
        ("ccpe, depth=1", "5-shot, +CelebA-Spoof", 1),
        ("ccpe, depth=1", "data version 2", 1),
        ("ccpe", "", 1),
    ]
    output = fastk("report", "runs").out
    for note in ("Unfinished, and left out: runs/killed", "seed: runs/copy", "samples of oulu"):
        assert note in output


def test_published_results_require_the_published_training_set(fastk):
    def get_quoted(**changes):
        run = write_run("run", **changes)
        return {f["method"]: f["mean"] for f in get_records(fastk, run, selection="quoted")}

    assert get_quoted()["CCPE"] == 0.0557
    assert "Sum" not in get_quoted()
    assert get_quoted(options={"name": "Sum"})["Sum"] == 0.0764
    assert get_quoted(protocol="ocim_leave_o_celeba")["CCPE"] == 0.0364
    assert get_quoted(protocol="ocim_leave_o_celeba_5shot")["ViTAF*"] == 0.0539
    assert get_quoted(protocol="wcs_leave_s", validation_kind="none")["CCPE"] == 0.0816
    assert not get_quoted(protocol="wcs_leave_s", validation_kind="held-out subjects")
    assert not get_quoted(notes=["MSU-MFSD is incomplete (live/spoof videos): all 1/2 of 70/210."])
    assert not get_quoted(options={"protocol.train_frames.count": 5})
    assert not get_quoted(options={"protocol.datasets.oulu.protocol": 1})
    assert not get_quoted(protocol="ocim_mi_to_o")


def test_quoted_mean_is_computed_from_cells_and_cited(fastk):
    for letter in "ocim":
        write_run(f"runs/{letter}", protocol=f"ocim_leave_{letter}")
    output = fastk("report", "runs").out
    assert re.search(r"CoOp +quoted \[1\] +3.86 +2.33 +6.07 +5.83 +4.52", output)
    assert "[1] CCPE, Table I" in output


def test_published_ablations_match_shipped_sweep_rows():
    jobs = [job for name in list_shipped_sweeps() for job in load_sweep(name).create_jobs(Path())]
    names = {job.overrides["name"] for job in jobs}
    ablations = [e["method"] for e in published.read_published_entries() if e["kind"] == "ablation"]
    assert {method.partition(",")[0] for method in ablations} <= names


def make_sample_table(samples):
    write_scores(Path("listed.csv"), samples, np.zeros(len(samples)))
    csv_table, scores = parse_score_table(read_score_table(Path("listed.csv")))
    return SampleTable(csv_table, scores.origins)


@pytest.mark.parametrize(("subjects", "rate"), [(35, 0.05), (20, 0.2), (300, 0.1)])
def test_interval_has_95_percent_coverage(subjects, rate):
    sample_table, random = make_sample_table(make_samples(subjects)), np.random.default_rng(0)
    covered = naive = 0
    for _ in range(trials := 600):
        subject_rates = random.beta(4 * rate, 4 * (1 - rate), subjects)
        misclassified = random.random(8 * subjects) < np.repeat(subject_rates, 8)
        low, high = intervals.compute_interval([(sample_table.origins, misclassified)])
        covered += low <= rate <= high
        binomial_test = stats.binomtest(misclassified.sum(), len(misclassified))
        low, high = binomial_test.proportion_ci(method="wilson")
        naive += low <= rate <= high
    assert 0.92 <= covered / trials <= 0.98
    assert naive / trials < 0.88  # so the test would notice if subjects were ignored


def test_interval_exists_for_zero_errors_but_not_for_one_subject():
    _, high = intervals.compute_interval(
        [(make_sample_table(make_samples(35)).origins, np.zeros(280))]
    )
    assert 0.01 < high < 0.03
    assert (
        intervals.compute_interval([(make_sample_table(make_samples(1)).origins, np.ones(8))])
        is None
    )


def test_comparison_matches_paired_t_test_over_subjects(fastk):
    samples, random = make_samples(30), np.random.default_rng(1)
    sign = np.array([9.0 if s.live else -9.0 for s in samples])
    shared = random.random(240) < np.repeat(random.beta(0.5, 2, 30), 8)
    misclassified = [shared | (random.random(240) < extra) for extra in (0.1, 0.02)]
    for name, error_mask in zip(("ccpe", "ssdg"), misclassified, strict=True):
        write_run(
            f"runs/{name}",
            f"{name}/ocim_leave_o",
            target=samples,
            scores=sign * (1 - 2 * error_mask),
        )
    actual = json.loads(fastk("report", "runs", "--json").out)["comparisons"][0]
    weights = np.where(sign > 0, 1 / 4, 1 / 12)
    subject_errors = [(mask * weights).reshape(30, 8).sum(axis=1) for mask in misclassified]
    test = stats.ttest_rel(*subject_errors)
    assert (actual["low"], actual["high"]) == pytest.approx(test.confidence_interval(), abs=0.003)
    assert actual["p"] == pytest.approx(test.pvalue, rel=0.4)
    assert (
        "HTER of ssdg minus that of ccpe"
        in fastk("report", "runs", "--compare", "ssdg", "ccpe").out
    )
    assert "Did you mean 'ssdg'" in fastk("report", "runs", "--compare", "ccpe", "sdg").err


def test_roc_and_error_breakdown_match_score_file():
    run = write_run("run", gap=1)
    rows = read_csv((run / "scores/target.csv").read_text())
    live, scores = np.array([r["label"] == "live" for r in rows]), [float(r["score"]) for r in rows]
    cell = Report([run]).sections[0].table.rows[0].cells["oulu"]
    expected = roc_curve(live, scores, drop_intermediate=False)[:2]
    np.testing.assert_allclose(curves.compute_roc(cell.runs[0].scores), expected)

    accepted = np.array(scores) >= json.loads((run / "results.json").read_text())["threshold"]
    dim = np.array([r["light"] == "dim" for r in rows])
    rates = 100 * (~accepted[dim & live]).mean(), 100 * accepted[dim & ~live].mean()
    row = ["light", "dim", "20", f"{rates[0]:.2f}", "60", f"{rates[1]:.2f}"]
    assert row in [grid_row.texts for grid_row in errors.build_breakdown_grid(cell).rows]
    worst = errors.find_worst_errors(cell.runs[0], live=False, count=3)
    assert [f.score for f in worst] == sorted(np.array(scores)[~live], reverse=True)[:3]


@pytest.fixture
def special_text_runs(fastk):
    samples = [
        replace(
            s, path=s.path.with_name(f"<img src=x>{s.path.name}"), extra=(("=a", SPECIAL_TEXT),)
        )
        for s in make_samples()
    ]
    options = {"name": f"[{SPECIAL_TEXT}", "protocol.target": SPECIAL_TEXT}
    captions = dict.fromkeys(range(160), SPECIAL_TEXT)
    write_run(
        "runs/0", options=options, target=samples, captions=captions, notes=[SPECIAL_TEXT], gap=1
    )
    write_run("runs/1", options={"name": SPECIAL_TEXT, "model.head.modality.width": 8})
    for seed in (0, 1):
        write_run(
            f"runs/2/{seed}", options={"name": "*"}, protocol="ocim_leave_o_celeba", seed=seed
        )
    assert fastk("report", "runs").code == 0
    return Path("runs").absolute()


def test_latex_compiles_and_csv_escapes_formulas(pdflatex, special_text_runs):
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{runs/report}\end{document}")
    command = [pdflatex, "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    compiled = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert compiled.returncode == 0, compiled.stdout
    assert "Overfull" not in compiled.stdout
    for file in ("report.csv", "0/scores/target.csv"):
        rows = read_csv((special_text_runs / file).read_text())
        assert not any(cell.startswith("=") for row in rows for cell in (*row, *row.values()))
    assert "<script>" not in (special_text_runs / "report.md").read_text()


def test_page_works_offline_and_escapes_user_text(chromium, special_text_runs):
    flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page, requested_urls = browser.new_page(), []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(address := (special_text_runs / "report.html").as_uri())
        expect(page.locator("q").first).to_be_hidden()
        page.locator("summary").first.click()
        expect(page.locator("q").first).to_be_visible()
        assert page.locator("q").first.text_content() == SPECIAL_TEXT.strip()
        assert "<img src=x>" in page.locator("li code").first.text_content()
        assert (page.locator("script, img").count(), requested_urls) == (0, [address])
        expect(page.get_by_role("img", name="Share of class").first).to_be_visible()
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def train_run(fastk, data, *arguments, **options):
    overrides = TINY | {"train_cfg.optimizer.lr": 1e-7} | options
    result = fastk(
        "train",
        CCPE_CONFIG,
        "--data",
        data,
        "--work-dir",
        "run",
        *arguments,
        *format_cfg_options(overrides),
    )
    assert result.out.endswith("Report: run/report.html\n"), result.err
    return Path("run/report.html").read_text()


def test_train_writes_report_with_manifest_columns_and_no_faces(fastk, captures):
    rows = read_csv(fastk("scan", "folder", captures).out)
    lines = [
        f"{r['path']},{r['label']},{r['domain']},{r['subject']},{'VI' if n % 2 else 'II'},{n}"
        for n, r in enumerate(rows)
    ]
    Path("list.csv").write_text("\n".join(["path,label,domain,subject,Skin type,score", *lines]))
    page = train_run(fastk, "list.csv", **{"protocol.target": "c"})
    assert all(text in page for text in ("skin_type", "<q>a face", ">training<"))
    assert "<img" not in page
    scored = read_csv(Path("run/scores/target.csv").read_text())
    assert all(rows[int(r["manifest_score"])]["path"] == r["path"] for r in scored)
    assert read_scores(Path("run/scores/target.csv")).live.total == 8

    assert fastk("report", "run", "--faces").out.endswith("report-with-faces.html\n")
    assert "data:image/jpeg" in Path("run/report-with-faces.html").read_text()
    assert Path("run/report.html").read_text() == page


@pytest.mark.parametrize(
    ("options", "cells"),
    [
        (
            {"fold_over": "target"},
            [(t, s, 1) for t in "abc" for s in ("source_selected", "oracle")],
        ),
        (
            {"target": "c", "shots": 1, "fold_over": "shot_seed", "fold_values": [0, 1]},
            [("c", "source_selected", 2), ("c", "oracle", 2)],
        ),
        ({"target": "c", "validation": None}, [("c", "oracle", 1)]),
        ({}, [("validation", "validation", 1)]),
        ({"validation": None}, []),
    ],
)
def test_report_supports_every_kind_of_run(fastk, captures, options, cells):
    train_run(fastk, captures, **{f"protocol.{key}": value for key, value in options.items()})
    actual = json.loads(fastk("report", "run", "--json").out)["figures"]
    assert [
        (f["target"], f["selection"], f["runs"]) for f in actual if f["metric"] == "hter"
    ] == cells


def test_cross_validated_run_loads_its_misclassified_faces(fastk, captures):
    train_run(fastk, captures, cross_validation=2)
    (run,) = Report(["run"]).runs
    misclassified = errors.find_worst_errors(run, True, 3) + errors.find_worst_errors(run, False, 3)
    assert (run.selection, len(run.samples.live), bool(misclassified)) == ("validation", 48, True)
    for error, face in zip(misclassified, FaceReader().load_faces(run, misclassified), strict=True):
        original = np.array(Image.open(error.path).resize(face.shape[:2]))
        assert np.corrcoef(face.ravel(), original.ravel())[0, 1] > 0.9


def test_adapted_run_has_separate_row(fastk, captures):
    train_run(
        fastk,
        captures,
        **{
            "protocol.target": "c",
            "train_cfg.stages.main.steps": 30,
            "train_cfg.optimizer.lr": 1e-3,
        },
    )
    result = fastk("adapt", "run", "--data", captures / "c", "--work-dir", "new", "--json")
    assert result.code == 0, result.err
    (actual,) = get_records(fastk, "run", "new", selection="adapted")
    assert (actual["method"], actual["runs"]) == ("ccpe, adapted_to=c", 1)
    assert actual["mean"] == json.loads(result.out)["new"]["after"]["hter"]


def test_cefa_score_file_has_ethnicity_column():
    touch_files(Path("CeFA"), "Ethnicity/EA/EA-007/3_007_1_1_1/color/0001.jpg")
    samples = DATASETS.build({"type": "cefa", "root": "CeFA"}).read()
    write_scores(Path("scores.csv"), samples, np.zeros(len(samples)))
    assert read_csv(Path("scores.csv").read_text())[0]["ethnicity"] == "East Asia"


def test_tensorboard_losses_match_results(fastk, captures):
    train_run(fastk, captures, **{"visualizer.vis_backends.0.type": "TensorboardVisBackend"})
    logged = EventAccumulator("run/vis_data").Reload().Scalars("train/loss")
    recorded = json.loads(Path("run/results.json").read_text())["training"]
    assert [event.step for event in logged] == [entry["step"] for entry in recorded] == [2, 4, 6]
    assert [event.value for event in logged] == pytest.approx([e["loss"] for e in recorded])


def test_invalid_input_is_reported_and_user_files_are_kept(fastk):
    assert "is not a directory" in fastk("report", "absent").err
    assert "no finished run" in fastk("report", ".").err
    run = write_run("run")
    assert "Did you mean 'acer'" in fastk("report", run, "--metrics", "acerr").err
    Path("report.tex").write_text("my paper")
    assert "is not fastk's" in fastk("report", ".").err
    assert (Path("report.tex").read_text(), Path("report.html").exists()) == ("my paper", False)
    (run / "scores/target_oracle.csv").write_text("path,label,score\na,live,1\n")
    assert "not as its run wrote it" in fastk("report", run).err
    (run / "results.json").write_text('{"format": 1}')
    assert "is damaged" in fastk("report", run).err


def test_bob_score_file_with_frames_has_one_sample_per_video(fastk):
    lines = ["is_bonafide,attack_type,video_key,score"]
    for video, frame in product(range(20), range(3)):
        labels = "True," if video < 10 else "False,print"
        lines.append(f"{labels},clip{video},{frame - video}")
    Path("bob.csv").write_text("\n".join(lines))
    report = Report(["Bob=bob.csv"])
    rows = errors.build_breakdown_grid(report.sections[0].table.rows[0].cells["test"]).rows
    assert ["attack", "print", MISSING_VALUE, MISSING_VALUE, "10", "0.00"] in [
        row.texts for row in rows
    ]
    assert fastk("report", "Bob=bob.csv", "--out", "out").code == 0


def test_page_is_independent_of_the_users_matplotlib_style():
    report = Report([write_run("run")])
    expected = render_page(report)
    with matplotlib.rc_context({"text.color": "white", "font.size": 30}):
        assert render_page(report) == expected
        assert matplotlib.rcParams["font.size"] == 30
    element_ids = re.findall(r' id="([^"]*)"', expected)
    assert len(element_ids) == len({*element_ids})


def test_report_does_not_import_torch():
    code = "import sys, fastk.cli as c; c.main(['report', 'run']); sys.exit('torch' in sys.modules)"
    write_run("run")
    assert "quoted" in subprocess.check_output([sys.executable, "-c", code], text=True)
