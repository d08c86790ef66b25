"""Which runs a table separates, and which warnings it has in every format."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastk.data.dataset import PreparedSet
from fastk.reporting.records import to_json
from fastk.reporting.report import Report
from fastk.runs.directory import RunDirectory
from fastk.structures import DatasetAnnotations
from support.fake_runs import make_samples, write_run
from support.training import read_csv

INCOMPLETE_NOTE = "MSU-MFSD is incomplete (live/spoof videos): all 1/2 of 70/210."


def list_rows(*paths):
    tables = (section.table for section in Report(paths).sections)
    return [(row.label, [*row.cells], len(row.runs)) for table in tables for row in table.rows]


def test_incomplete_dataset_gets_separate_row_labelled_in_every_format(fastk):
    write_run("runs/c", "ccpe/ocim_leave_c")
    write_run("runs/o", notes=[*(f"Note {n}." for n in range(30)), INCOMPLETE_NOTE])
    assert list_rows("runs") == [("ccpe", ["casia"], 1), ("ccpe (incomplete data)", ["oulu"], 1)]
    assert INCOMPLETE_NOTE in fastk("report", "runs").out
    latex = Path("runs/report.tex").read_text().splitlines()
    assert any("incomplete data" in line for line in latex if not line.startswith("%"))
    records = read_csv(Path("runs/report.csv").read_text())
    assert {r["training"] for r in records if r["target"] == "oulu"} == {"incomplete data"}


def test_unreadable_files_suppress_published_results():
    run = write_run("run", notes=["40 train files cannot be read and were left out:"])
    assert not Report([run]).sections[0].published_rows


def test_domain_and_attack_protocols_get_separate_tables():
    for name in ("door", "gate"):
        write_run(f"runs/{name}", protocol="synthetic", options={"protocol.target": name})
    unseen = {"protocol.target": None, "protocol.unseen_attack": "print"}
    write_run("runs/print", protocol="synthetic", options=unseen)
    assert [targets for _, targets, _ in list_rows("runs")] == [["door", "gate"], ["print"]]
    assert len({section.table.title for section in Report(["runs"]).sections}) == 2


def test_seeds_with_different_captions_are_not_averaged():
    for shuffled in (False, True):
        for seed, captions in enumerate("aab"):
            options = {"shuffle_captions": shuffled}
            file = write_run(f"{shuffled}/{seed}", options=options, seed=seed) / "results.json"
            results = json.loads(file.read_text())
            results["data"]["train"]["captions"] = captions
            file.write_text(json.dumps(results))
    assert list_rows("False") == [("ccpe", ["oulu"], 2), ("ccpe (captions version 2)", ["oulu"], 1)]
    assert list_rows("True") == [("ccpe", ["oulu"], 3)]  # each seed shuffles them differently


def test_run_interrupted_between_folds_is_listed_as_unfinished():
    fold = write_run("run/target_oulu")
    Path("run/config.json").write_text((fold / "config.json").read_text())
    assert "Unfinished, and left out: run." in Report(["run"]).notes


def test_images_without_subjects_get_no_interval_or_p_value():
    anonymous = [
        replace(s, subject="", path=s.path.with_suffix(".jpg"), shipped=DatasetAnnotations())
        for s in make_samples(domain="surf")
    ]
    for method in ("ccpe", "coop"):
        write_run(f"runs/{method}/s", f"{method}/wcs_leave_s", target=anonymous, gap=1)
        write_run(f"runs/{method}/c", f"{method}/wcs_leave_c", gap=1)
    report = to_json(Report(["runs"]))
    assert {f["target"] for f in report["figures"] if f["low"] is not None} == {"cefa"}
    assert {c["target"] for c in report["comparisons"] if c["p"] is not None} == {"cefa"}


def test_run_trained_on_test_copies_is_labelled():
    target = PreparedSet(make_samples()[:1], [], np.array([], int), ["same bytes"])
    write_run("run", notes=target.collect_caveats("target", {"same bytes"}))
    assert list_rows("run") == [("ccpe (trained on test files)", ["oulu"], 1)]


def test_superseded_runs_are_excluded(fastk):
    job = RunDirectory(write_run("sweep/job", seed=1))
    assert (job.move_to_superseded() / "results.json").is_file()
    assert "no finished run" in fastk("report", "sweep").err
    write_run("sweep/other_job")
    assert list_rows("sweep") == [("ccpe", ["oulu"], 1)]
    write_run(job.path, seed=2)
    assert sorted(run.seed for run in Report(["sweep"]).runs) == [0, 2]


def test_celeba_as_only_source_is_in_title_and_not_in_row_label():
    datasets = {"celeba": {"type": "celeba"}, "oulu": {"type": "oulu"}}
    run = write_run("run")
    file = run / "config.json"
    config = json.loads(file.read_text())
    config["protocol"]["datasets"] = datasets
    file.write_text(json.dumps(config))
    (section,) = Report([run]).sections
    assert section.table.title == "celeba, oulu"
    assert [row.label for row in section.table.rows] == ["ccpe"]
