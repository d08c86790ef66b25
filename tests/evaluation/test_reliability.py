"""The caveats and intervals of a result, and selection that is independent of the target."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from fastk.evaluation.evaluators import Evaluation
from fastk.evaluation.reliability import describe_chance_failure
from fastk.evaluation.score_files import make_scores, read_scores, write_scores
from fastk.structures import Sample
from support.fake_runs import make_samples, write_run
from support.paths import TESTS_DIRECTORY
from support.training import CCPE_CONFIG, TINY, format_cfg_options, read_csv

CHANCE_MESSAGE = "no better than chance"
LR = "train_cfg.optimizer.lr"
STORED = TESTS_DIRECTORY / "stored/format_1"


def draw_scores(samples, gap=3.0):
    return np.random.default_rng(0).normal([gap * (s.live - 0.5) for s in samples])


def run_score(fastk, samples, values, *arguments):
    """Returns the text output of `fastk score`, and its metrics object."""
    write_scores(Path("scores.csv"), samples, values)
    text, data = (fastk("score", "scores.csv", *arguments, *flag) for flag in ([], ["--json"]))
    assert text.code == 0, text.err
    return text.out, json.loads(data.out)


def render_all_formats(fastk, directory):
    printed = fastk("report", directory)
    assert printed.code == 0, printed.err
    texts = {s: Path(directory, f"report.{s}").read_text() for s in ("md", "tex", "csv", "html")}
    texts["tex"] = re.sub(r"(?m)^%.*", "", texts["tex"])  # a paper shows no comments
    return texts | {"text": printed.out, "json": fastk("report", directory, "--json").out}


def run_train(fastk, data, **options):
    result = fastk(
        "train",
        CCPE_CONFIG,
        "--data",
        data,
        "--work-dir",
        "run",
        *format_cfg_options(TINY | options),
    )
    assert result.code == 0, result.err
    return result.out, json.loads(Path("run/results.json").read_text())


@pytest.mark.parametrize(
    ("auc", "class_size", "cause"),
    [
        (1.0, 2, None),
        (0.75, 100, None),
        (0.47, 200, "mislabelled"),
        (0.6, 8, "mislabelled"),
        (0.0, 2, "inverted"),
        (0.2, 100, "inverted"),
        (0.52, 10**5, "mislabelled"),
    ],
)
def test_chance_test_depends_on_auc_and_sample_size(auc, class_size, cause):
    message = describe_chance_failure(
        {"auc": auc, "samples": {"live": class_size, "spoof": class_size}}
    )
    if cause is None:
        assert message is None
    else:
        assert CHANCE_MESSAGE in message
        assert cause in message


def test_score_command_warns_of_inverted_scores(fastk):
    text, metrics = run_score(fastk, make_samples(), -draw_scores(make_samples()))
    assert CHANCE_MESSAGE in text
    assert "inverted" in text
    assert metrics["caveats"][0]["kind"] == "inverted"
    shutil.copy("scores.csv", "dev.csv")
    assert CHANCE_MESSAGE not in run_score(fastk, make_samples(), draw_scores(make_samples()))[0]
    assert (
        "dev.csv, which set"
        in run_score(fastk, make_samples(), draw_scores(make_samples()), "--dev", "dev.csv")[0]
    )


def test_inverted_domain_is_named_despite_high_pooled_auc(fastk):
    samples = [s for name in ("door", "gate", "hall", "lift") for s in make_samples(domain=name)]
    values = draw_scores(samples) * [-1 if s.domain == "gate" else 1 for s in samples]
    text, metrics = run_score(fastk, samples, values)
    assert metrics["auc"] > 0.7
    assert re.findall(r"domain '(\w+)'.* swapped", text) == ["gate"]


def test_chance_warning_appears_in_every_report_format(fastk):
    assert not any(
        CHANCE_MESSAGE in text for text in render_all_formats(fastk, write_run("good")).values()
    )
    assert all(
        CHANCE_MESSAGE in text
        for text in render_all_formats(fastk, write_run("bad", gap=0)).values()
    )
    inverted_validation = write_run(
        "inverted_validation", gap=-3, scores=draw_scores(make_samples())
    )
    assert all(
        CHANCE_MESSAGE in text for text in render_all_formats(fastk, inverted_validation).values()
    )


def test_train_and_test_warn_of_swapped_labels(fastk, captures):
    data = Path(shutil.copytree(captures, "swapped"))
    for old, new in (("live", "was_live"), ("spoof", "live"), ("was_live", "spoof")):
        (data / "c" / old).rename(data / "c" / new)
    printed, _ = run_train(fastk, data, **{"protocol.target": "c"})
    files = (Path("run", name).read_text() for name in ("results.json", "report.html"))
    tested = (fastk("test", "run", *flag).out for flag in ([], ["--json"]))
    assert all(CHANCE_MESSAGE in text for text in (printed, *files, *tested))


@pytest.mark.parametrize(
    ("prints", "replays", "supported"),
    [
        (9, 90, ""),
        (10, 90, "tpr_at_fpr1 bpcer10"),
        (20, 20, "bpcer10 bpcer20"),
        (100, 100, "tpr_at_fpr1 bpcer10 bpcer20 bpcer100"),
    ],
)
def test_rate_requires_minimum_attack_clip_count(prints, replays, supported):
    attacks = [""] * 5 + ["print"] * prints + ["replay"] * replays
    samples = [
        Sample(Path(f"{clip}/{frame}.png"), not attack, attack, video=str(clip))
        for clip, attack in enumerate(attacks)
        for frame in range(12)
    ]
    scores = make_scores(samples, draw_scores(samples))
    metrics = Evaluation()(scores, 0)
    rates = ("tpr_at_fpr1", "bpcer10", "bpcer20", "bpcer100")
    assert [name for name in rates if metrics[name] is not None] == supported.split()
    assert (scores.live.clip_count, scores.species["print"].clip_count) == (5, prints)


def test_tiny_sample_gets_size_caveat_and_no_chance_warning(fastk):
    samples = [Sample(Path(f"{n}.png"), n < 2, video=str(n)) for n in range(4)]
    text, metrics = run_score(fastk, samples, np.array([2.0, 1, -1, -2]))
    assert (metrics["hter"], metrics["tpr_at_fpr1"]) == (0, None)
    assert metrics["hter_interval"][1] >= stats.binomtest(0, 4).proportion_ci().high
    assert all(w in text for w in ("0.00 to ", "100 attacks", "too small", "other cameras"))
    assert CHANCE_MESSAGE not in text


def test_frames_of_one_clip_do_not_narrow_interval(fastk):
    clips = [Sample(Path(f"{n}.mp4"), n % 2 == 0) for n in range(400)]
    values = draw_scores(clips, 2)
    _, clip_metrics = run_score(fastk, clips, values)
    exact = stats.binomtest(round(400 * clip_metrics["hter"]), 400).proportion_ci()
    assert clip_metrics["hter_interval"] == pytest.approx(exact, abs=0.003)

    frames = [Sample(Path(f"{s.path}/{n}.jpg"), s.live) for s in clips for n in range(9)]
    named = [replace(s, video=s.path.parent.name) for s in frames]
    actual = run_score(fastk, named, values.repeat(9))[1]["hter_interval"]
    assert actual == pytest.approx(clip_metrics["hter_interval"])
    text, ungrouped_metrics = run_score(fastk, frames, values.repeat(9))
    assert ungrouped_metrics["hter_interval"] is None
    assert "may be frames of one clip" in text


def test_single_live_subject_gives_no_interval(fastk):
    samples = [replace(s, subject="ann") if s.live else s for s in make_samples()]
    text, metrics = run_score(fastk, samples, draw_scores(samples))
    assert metrics["hter_interval"] is None
    assert "two subjects" in text


def test_near_duplicate_images_count_as_one_clip(fastk):
    rng = np.random.default_rng(0)
    for clip in range(20):
        image = Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)).resize((64, 64))
        directory = Path("flat", ("live", "spoof")[clip % 2])
        directory.mkdir(parents=True, exist_ok=True)
        for frame in range(3):
            image.point(lambda v, frame=frame: v + frame).save(directory / f"{clip}_{frame}.png")
    printed, results = run_train(fastk, "flat")
    scores = read_scores(Path("run/scores/validation.csv"))
    low, high = results["validation"]["hter_interval"]
    assert (scores.live.clip_count, scores.live.total) == (2, 6)
    assert f"{100 * low:.2f} to {100 * high:.2f}" in printed
    assert all(words in printed for words in ("other cameras", "too small", "also chose"))


def test_permuted_dev_scores_give_oracle_selection(fastk):
    write_scores(Path("copy.csv"), make_samples()[::-1], draw_scores(make_samples())[::-1])
    assert (
        run_score(fastk, make_samples(), draw_scores(make_samples()), "--dev", "copy.csv")[1][
            "selection"
        ]
        == "oracle"
    )


def test_unsupported_stored_rate_is_not_reported(fastk):
    run = shutil.copytree(STORED / "ccpe", "run")
    assert '"tpr_at_fpr1": null' not in Path(run, "results.json").read_text()
    header = "data,method,training,target,selection,metric,mean,deviation,low,high,runs,source\n"
    Path(run, "report.csv").write_text(header)
    texts = render_all_formats(fastk, run)
    assert all("100 attacks" in text for text in texts.values())
    assert {r["mean"] for r in read_csv(texts["csv"]) if r["metric"] == "tpr_at_fpr1"} == {""}


def test_folds_have_intervals_and_no_mean_of_unsupported_rate(fastk, captures):
    printed, results = run_train(fastk, captures, **{"protocol.fold_over": "target"})
    assert results["targets"]["mean"]["oracle"]["tpr_at_fpr1"] is None
    assert len(re.findall(r"\d to \d", printed)) == 6


def test_shots_plot_rejects_unsupported_rate(fastk):
    for shots in (1, 5):
        write_run(f"runs/{shots}", options={"protocol.shots": shots}, target=make_samples(4))
    assert "100 attacks" in fastk("visualize", "shots", "runs").err


@pytest.mark.parametrize(("key", "values"), [(LR, (0.1, 0.2)), ("protocol.crop.margin", (3, 4))])
def test_hyperparameters_are_chosen_on_validation_per_target(fastk, key, values):
    for letter, best in zip("om", values, strict=True):
        for value in values:
            write_run(
                f"runs/{letter}{value}",
                f"ccpe/ocim_leave_{letter}",
                options={key: value},
                gap=4 if value == best else 1,
                scores=draw_scores(make_samples(), 1 if value == best else 9),
            )
    texts = render_all_formats(fastk, "runs")
    for records in (read_csv(texts.pop("csv")), json.loads(texts.pop("json"))["figures"]):
        chosen = [r for r in records if str(r["chosen"]) == "True" and r["metric"] == "eer"]
        actual = {
            (r["target"], float(re.search(r"=([\d.]+)", r["method"] + r["training"])[1]))
            for r in chosen
        }
        assert actual == {("oulu", values[0]), ("msu", values[1])}
    stored = json.loads(Path(f"runs/o{values[0]}/results.json").read_text())
    for rate in (stored["validation"]["eer"], stored["targets"]["oulu"]["source_selected"]["hter"]):
        assert all(f"* {100 * rate:.2f}" in re.sub(r"[{}\\]", "", t) for t in texts.values())


def test_no_hyperparameter_choice_over_shots_or_without_validation(fastk):
    for n in (1, 5):
        write_run(f"shots/{n}", options={"protocol.shots": n})
        file = write_run(f"unvalidated/{n}", options={LR: n}, validation=None) / "results.json"
        results = json.loads(file.read_text())
        del results["targets"]["oulu"]["source_selected"]
        file.write_text(json.dumps(results))
    assert "chosen (*)" not in fastk("report", "shots").out
    texts = render_all_formats(fastk, "unvalidated")
    assert all("nothing may be chosen" in text for text in texts.values())
    assert "* " not in texts["text"]


def test_comparison_lists_every_target_and_omits_out_of_range_intervals(fastk):
    for letter, subjects in (("o", 2), ("m", 1), ("c", 30)):
        samples = make_samples(subjects, domain=letter)
        sign = np.array([9.0 if s.live else -9.0 for s in samples])
        for method, error_count in (("ccpe", 8), ("ssdg", 0)):
            values = np.r_[-sign[:error_count], sign[error_count:]]
            config = f"{method}/ocim_leave_{letter}"
            write_run(f"runs/{method}{letter}", config, target=samples, scores=values)
    write_run("runs/alone", "ccpe/ocim_leave_i")
    actual = json.loads(fastk("report", "runs", "--json").out)["comparisons"]
    actual = {c["target"]: c for c in actual if c["selection"] == "source_selected"}
    assert {t: (c["value"], c["low"] is None) for t, c in actual.items()} == {
        "oulu": (0.5, True),
        "msu": (1, True),
        "casia": (pytest.approx(1 / 30), False),
        "replay": (None, True),
    }
    printed = fastk("report", "runs").out
    assert "O&C&I→M; I&C&M→O: No interval" in printed
    assert "O&C&M→I: No difference" in printed


def test_cross_validated_scores_are_attributed_to_fold_models(fastk, captures):
    data = Path(shutil.copytree(captures, "data"))
    next((data / "a/live").rglob("*.png")).write_bytes(b"no image")
    printed, results = run_train(fastk, data, cross_validation=2)
    texts = render_all_formats(fastk, "run")
    assert all("fold models" in texts[name] for name in ("text", "md", "csv", "json", "html"))
    assert "Scores, fold models" in texts["html"]
    assert "source_selected is the saved model" not in printed
    assert results["validation"]["no_face"]["live"] == 1 / 24
    assert all("counts as rejected" in text for text in (printed, texts["html"]))


@pytest.mark.parametrize("command", [["report"], ["visualize", "roc"]])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: shutil.rmtree(file.parent), "missing"),
        (lambda file: file.write_text(file.read_text().replace(",live,", ",spoof,", 1)), "wrote"),
        (lambda file: file.write_text(file.read_text().replace(",spoof,", ",sp00f,")), "sp00f"),
        (lambda file: file.write_text("".join(file.read_text().splitlines(True)[:-9])), "wrote"),
    ],
)
def test_damaged_score_file_error_names_file_and_cause(fastk, command, damage, cause):
    damage(write_run("run") / "scores/target.csv")
    result = fastk(*command, "run")
    assert result.code == 2
    assert "target.csv" in result.err
    assert cause in result.err


@pytest.mark.parametrize(
    ("name", "key"),
    [("results", "samples"), ("results", "versions"), ("config", "name"), ("sweep", "runs")],
)
def test_missing_json_key_error_names_file_and_key(fastk, name, key):
    run = write_run("run")
    (run / "sweep.json").write_text('{"format": 1, "title": "", "metrics": [], "runs": []}')
    file = run / f"{name}.json"
    file.write_text(file.read_text().replace(f'"{key}"', '"other"'))
    assert f"{name}.json is damaged: its '{key}'" in fastk("report", run).err


def test_metric_abbreviations_are_expanded(fastk, capsys):
    page = render_all_formats(fastk, write_run("run"))["html"]
    for text in (run_score(fastk, make_samples(), draw_scores(make_samples()))[0], page):
        assert "HTER: half total error rate" in text
        assert text.count("presentation classification error rate") == 2
    with pytest.raises(SystemExit):
        fastk("test", "--help")
    words = " ".join(capsys.readouterr().out.split())
    assert words.count("presentation classification error rate") == 2


def test_row_at_chance_on_all_targets_gets_one_note(fastk):
    for target in "ocim":
        write_run(f"runs/a/{target}", f"ccpe/ocim_leave_{target}", gap=-3)
        write_run(f"runs/b/{target}", f"coop/ocim_leave_{target}", gap=-3 if target == "m" else 3)
    texts = render_all_formats(fastk, "runs")
    notes = [line.split()[0] for line in texts["text"].splitlines() if CHANCE_MESSAGE in line]
    assert (notes.count("ccpe"), "coop" in notes) == (1, True)
    assert ("in bold" in texts["md"], "in bold" in texts["text"]) == (True, False)
