"""`fastk calibrate`, on an export, a run and a pretrained config."""

import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta
from torch.testing import assert_close

from fastk import Predictor, load
from fastk.errors import UserError
from fastk.runtime.calibration.summary import compute_upper_bound
from fastk.runtime.validation_scores import format_anonymized_scores, read_scored_samples
from fastk.structures import Sample
from support.paths import TESTS_DIRECTORY
from support.scenes import draw_scene
from support.sites import write_site
from support.training import draw_image, get_tiny_backbone_overrides, write_image


@pytest.fixture(params=["export", "run"])
def model(request, scene_export):
    return scene_export if request.param == "export" else scene_export.with_name("run")


def get_scores(model, directory):
    return np.sort([prediction.score for prediction in Predictor(model)(directory)])


def run_calibrate(fastk, model, data, *options, out="calibrated"):
    return fastk("calibrate", model, "--data", data, *options, "--out", out)


def test_apcer_threshold_is_an_order_statistic_of_the_harder_species(fastk, model, site):
    before = Predictor(model).threshold
    actual = json.loads(run_calibrate(fastk, model, site, "--apcer", 0.2, "--json").out)
    # floor(0.2 * (19 + 1)) - 1 = 3 attacks of a species may be accepted.
    scores = {name: get_scores(model, site / name) for name in ("print", "replay", "live")}
    expected = max(scores["print"][-4], scores["replay"][-4])
    assert actual["threshold"] == pytest.approx(expected, abs=1e-4)
    assert Predictor("calibrated").threshold == actual["threshold"] != before
    assert Predictor(model).threshold == before
    assert Predictor("calibrated").model.model_id == Predictor(model).model.model_id
    assert max(count["errors"] for count in actual["apcer_by_species"].values()) == 3
    assert actual["bpcer"]["errors"] == (scores["live"] < expected).sum()
    assert f"at most {beta.ppf(0.95, 4, 16):.1%}" in " ".join(actual["notes"])
    assert get_scores("calibrated", site / "live") == pytest.approx(scores["live"], abs=1e-5)


def test_bpcer_needs_only_live_captures_and_says_that_apcer_is_unknown(fastk, model, site):
    shutil.copytree(site / "live", "only/live")
    result = run_calibrate(fastk, model, "only", "--bpcer", 0.1)
    assert "BPCER: 5.3% (1 of 19)" in result.out
    assert "APCER is unknown" in result.out
    expected = get_scores(model, "only")[1]
    assert Predictor("calibrated").threshold == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UserError, match="at least 10 attacks, and there are 0"):
        Predictor("calibrated", apcer=0.1)


def test_test_flags_or_excludes_the_calibration_captures(fastk, model, site):
    calibrated = load(model).calibrate(site, "calibrated", apcer=0.2)
    result = fastk("test", "calibrated", "--data", site, "--out", "same")
    assert "calibrated:apcer=0.2" in result.out
    assert "57 of 57 test files" in result.out
    assert "trained on" not in result.out
    page = Path("same/report.html").read_text("utf-8")
    assert "not an independent test" in page.partition('<p class="warning">')[2].partition("<")[0]

    write_site(Path("mixed"), count=3, seed=1)
    shutil.copytree(site, "mixed/earlier")
    result = calibrated.evaluate("mixed")
    assert result.metrics["samples"] == {"live": 3, "spoof": 6}
    assert any(note.startswith("57 files") and "left out" in note for note in result.notes)


@pytest.fixture
def portrait_site():
    """Five live faces and five attacks, each beside a smaller portrait."""
    for name, seed in product(("live", "print"), range(5)):
        scene = draw_scene((name == "live", 10, 20, 60), (False, 100, 30, 40), seed=seed)
        write_image(Path("wall", name, f"{seed}.png"), scene)
    return Path("wall")


@pytest.mark.parametrize("options", [["--roi", "0,0,0.5,1"], ["--face-policy", "largest"]])
def test_face_selection_keeps_a_portrait_from_setting_the_threshold(
    fastk, scene_export, portrait_site, options
):
    shutil.copytree(portrait_site / "live", "only/live")
    expected = get_scores(scene_export, "only")[0]  # of the largest faces
    result = run_calibrate(fastk, scene_export, "only", "--bpcer", 0.2, *options)
    assert Predictor("calibrated").threshold == pytest.approx(expected, abs=1e-4)
    assert " ".join(options) in result.out
    assert "other than the largest" not in result.out

    result = run_calibrate(fastk, scene_export, "only", "--bpcer", 0.2, out="default")
    assert Predictor("default").threshold < Predictor(scene_export).threshold < expected
    assert "Warning: in 5 of 5 files, the score is that of a face other" in result.out


def test_test_takes_the_face_selection(fastk, scene_export, portrait_site):
    assert load(scene_export).evaluate(portrait_site).metrics["bpcer"] == 1
    options = "--face-policy", "largest"
    result = fastk("test", scene_export, "--data", portrait_site, *options, "--out", "a", "--json")
    assert json.loads(result.out)["bpcer"] == 0
    assert "judged with --face-policy largest" in Path("a/report.html").read_text("utf-8")
    result = fastk("test", scene_export, *options)
    assert (result.code, "needs your own captures" in result.err) == (2, True)


def test_recalibration_may_reuse_the_captures(model, site):
    first = load(model).calibrate(site, "first", apcer=0.2)
    second = first.calibrate(site, "second", bpcer=0.2)
    expected = get_scores(model, site / "live")[3]
    assert second.threshold == pytest.approx(expected, abs=1e-4)
    assert load("first", bpcer=0.2).threshold == pytest.approx(expected, abs=1e-4)


def test_export_of_calibrated_run_keeps_threshold_and_record(fastk, scene_export, site):
    calibrated = load(scene_export.with_name("run")).calibrate(site, "calibrated", apcer=0.2)
    assert "from before its calibration" in fastk("report", "calibrated").out
    assert calibrated.save("a.fastk").threshold == calibrated.threshold
    exported = calibrated.export("exported")
    assert exported.threshold == calibrated.threshold
    assert any("not an independent test" in note for note in exported.evaluate(site).notes)


def test_calibrated_export_holds_no_local_path_and_keeps_overrides(fastk, scene_export, site):
    options = "--cfg-options", "protocol.crop.margin=0.1", "device=cpu"
    assert run_calibrate(fastk, scene_export, site, "--apcer", 0.2, *options).code == 0
    for name in ("export.json", "validation.csv"):
        assert str(site.parent) not in Path("calibrated", name).read_text("utf-8")
    config = load("calibrated").config
    assert (config["protocol"]["crop"]["margin"], config["device"]) == (0.1, None)


def test_pretrained_config_becomes_a_run(fastk, site):
    overrides = get_tiny_backbone_overrides("pretrained/default")
    overrides = {key: value for key, value in overrides.items() if not key.startswith("limits.")}
    overrides |= {"protocol.crop.detector": dict(type="Patches"), "limits": None}
    shutil.copytree(site / "live", "only/live")
    source = load("pretrained/default", overrides)
    source.calibrate("only", "calibrated", bpcer=0.2)
    assert fastk("report", "calibrated").code == 0
    assert_close(
        source.save("a.fastk", self_contained=True).model.state_dict(), source.model.state_dict()
    )
    expected = get_scores(source, "only")
    assert get_scores("calibrated", "only") == pytest.approx(expected, abs=1e-4)
    assert load("calibrated").threshold == pytest.approx(expected[3], abs=1e-4)


@pytest.mark.parametrize("name", ["format_1/export", "format_1/vitaf", "format_2/sweep_run"])
def test_stored_formats_can_be_calibrated(name):
    source = TESTS_DIRECTORY / "stored" / name
    rng = np.random.default_rng(1)
    for index in range(5):
        write_image(Path(f"only/live/{index}.png"), draw_image(True, rng))
    load(source).calibrate("only", "calibrated", bpcer=0.2)
    expected = get_scores(source, "only")
    assert get_scores("calibrated", "only") == pytest.approx(expected, abs=1e-5)
    assert load("calibrated").threshold == pytest.approx(expected[0], abs=1e-5)


def write_manifest(site, describe_file):
    rows = (f"{file},{describe_file(file)}\n" for file in sorted(site.glob("*/*.png")))
    Path("site.csv").write_text("path,label,video,split\n" + "".join(rows))
    return "site.csv"


@pytest.mark.parametrize(
    ("describe_file", "rate", "message"),
    [
        (lambda file: f"{file.parent.name},,", 0.05, "or request a rate of at least 0.053"),
        (lambda file: f"{file.parent.name},{file.parent.name},", 0.2, "there are 1; frames"),
        (lambda file: f"{file.parent.name},,test", 0.2, "are in the test split"),
        (lambda file: "spoof,," if file.parent.name == "live" else "live,,", 0.1, "swapped"),
        (lambda file: f"{file.parent.name},,", 5, "between 0 and 1"),
    ],
)
def test_unsupported_calibration_writes_nothing(
    fastk, scene_export, site, describe_file, rate, message
):
    result = run_calibrate(
        fastk, scene_export, write_manifest(site, describe_file), "--apcer", rate
    )
    assert (result.code, message in result.err) == (2, True), result.err
    assert [path.name for path in Path().iterdir()] == ["site.csv"]


def test_training_files_copies_and_faceless_files_do_not_count(fastk, scene_export, captures):
    result = run_calibrate(fastk, scene_export, captures / "a", "--apcer", 0.5)
    assert (result.code, "trained or validated the model" in result.err) == (2, True)

    write_site(Path("site"), count=4)
    shutil.copytree("site/live", "site/again/live")
    result = run_calibrate(fastk, scene_export, "site", "--bpcer", 0.2)
    assert (result.code, "are copies of other files" in result.err) == (2, True)

    write_image(Path("site/live/empty.png"), draw_scene())
    result = run_calibrate(fastk, scene_export, "site", "--bpcer", 0.2)
    assert (result.code, "1 files with no score" in result.err) == (2, True)


def test_existing_directory_is_kept(fastk, scene_export, site):
    result = run_calibrate(fastk, scene_export, site, "--apcer", 0.2, out=scene_export)
    assert (result.code, "not empty" in result.err) == (2, True)


@pytest.mark.parametrize(("error_count", "total"), [(0, 1), (0, 20), (3, 19), (499, 10_000)])
def test_upper_bound_matches_scipy(error_count, total):
    expected = beta.ppf(0.95, error_count + 1, total - error_count)
    assert compute_upper_bound(error_count, total) == pytest.approx(expected, abs=1e-8)


SPECIES_NAMES = st.text("ab=,\"'-é", min_size=1)


@given(st.lists(st.tuples(SPECIES_NAMES, st.floats(allow_nan=False)), min_size=1, max_size=5))
def test_anonymized_scores_round_trip(rows):
    samples = [(Sample(Path("secret"), False, attack), score) for attack, score in rows]
    text = format_anonymized_scores(samples)
    Path("scores.csv").write_text(text, encoding="utf-8")
    actual = read_scored_samples(Path("scores.csv"))
    assert [(sample.attack, score) for sample, score in actual] == rows
    assert "secret" not in text
