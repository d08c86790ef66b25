"""The pretrained detectors and the recipes that extend them, with random weights."""

import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from scipy.stats import binomtest
from torch.testing import assert_close

import fastk as package
from fastk.data.synthetic import draw_face
from fastk.data.views import to_float
from fastk.engine.selection import Selection
from fastk.errors import UserError
from fastk.evaluation.evaluators import Evaluation
from fastk.models.backbones import MiniFASNet
from fastk.runtime import model_files
from fastk.runtime.common.files import hash_file
from fastk.runtime.faces.detectors import Face, YuNet
from fastk.runtime.faces.geometry import crop_box
from fastk.runtime.faces.quality import MEASURES, measure_quality
from fastk.structures import Batch, Prompt, Sample
from support.scenes import LONGER_TRAINING, VIT_CONFIG, draw_scene, parse_predictions, train_run
from support.training import (
    format_cfg_options,
    get_tiny_backbone_overrides,
    get_tiny_overrides,
    write_image,
)

CONFIGS = ["pretrained/default", "pretrained/tiny"]
SCENE_OVERRIDES = {"protocol.crop.detector.type": "Patches", "limits.too_small": 20}
V2_FILE = "2.7_80x80_MiniFASNetV2.pth"


def get_overrides(name, **changes):
    return get_tiny_backbone_overrides(name) | SCENE_OVERRIDES | changes


def write_scenes(root, classes=(True, False), count=8, seed=0):
    for live in classes:
        for i in range(count):
            image = draw_scene((live, 40 + i, 25, 40), seed=seed + 100 * live + i)
            write_image(Path(root, "live" if live else "spoof", f"p{i % 4}", f"{i}.png"), image)
    return Path(root)


@pytest.mark.parametrize(("variant", "count"), [("V2", 434_560), ("V1SE", 433_586)])
def test_minifasnet_parameter_count_matches_original(variant, count):
    model = MiniFASNet(variant, None, classifier=True)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_minifasnet_converts_bgr_weights_to_rgb():
    original = MiniFASNet("V1SE", None, classifier=True).eval()
    state = {f"module.{name}": t for name, t in original.state_dict().items() if "." in name}
    torch.save(state, "original.pth")
    images = torch.rand(2, 3, 80, 80)
    assert_close(MiniFASNet("V1SE", "original.pth", True).eval()(images), original(images.flip(1)))


def test_legacy_weight_format_requires_pinned_checksum(monkeypatch):
    original = MiniFASNet("V2", None, classifier=True).eval()
    state = {name: t for name, t in original.state_dict().items() if "." in name}
    file = Path("old.pth")
    torch.save(state, file, _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match="which can run code"):
        MiniFASNet("V2", "old.pth", True)
    monkeypatch.setitem(model_files.FILES, "pinned.pth", model_files.Source(hash_file(file)))
    images = torch.rand(2, 3, 80, 80)
    assert_close(MiniFASNet("V2", "old.pth", True).eval()(images), original(images.flip(1)))


@pytest.mark.parametrize(
    ("box", "scale", "window"),
    [
        ((40, 30, 20, 10), 2, np.s_[25:46, 30:71]),
        ((0, 0, 20, 10), 2, np.s_[:21, :41]),  # shifted into the frame
        ((30, 10, 20, 30), 4, np.s_[:, 20:60]),  # reduced, with the same aspect ratio
    ],
)
def test_branch_box_stays_inside_frame(box, scale, window):
    frame = np.random.default_rng(0).integers(256, size=(60, 100, 3), dtype=np.uint8)
    crop = crop_box(frame, Face(np.array(box, float)), scale, 16, antialias=False)
    assert np.array_equal(crop, cv2.resize(frame[window], (16, 16)))


def test_score_is_weighted_sum_of_clip_and_minifasnet():
    run = package.load(CONFIGS[0], get_overrides(CONFIGS[0]))
    model = run.model
    constants = run.config["model"]["head"]
    images = torch.rand(3, 3, 32, 32)
    crops = {n: torch.rand(3, 3, 80, 80) for n in ("near", "far")}
    wide = torch.rand(3, 3, 32, 32)
    encoder = model.text_encoder
    cosines = {}
    for name in ("live", "spoof"):
        tokens = encoder.tokenize(run.config["model"]["prompts"]["classes"][name])
        text = F.normalize(encoder(Prompt(tokens))).mean(0)
        cosines[name] = (
            sum(F.cosine_similarity(model.backbone(x), text) for x in (images, wide)) / 2
        )
    live = (
        sum(model.branches[n].backbone(x).double().softmax(1)[:, 1] for n, x in crops.items()) / 2
    )
    expected = constants["scene"] * 100 * (cosines["live"] - cosines["spoof"]) + constants["offset"]
    expected += constants["texture"] * live.logit().float()
    scores = model(Batch(images[None], branches=crops | {"wide": wide})).scores
    assert_close(scores, expected, atol=1e-3, rtol=0)


def test_prediction_matches_separate_passes_over_each_crop():
    overrides = get_overrides(CONFIGS[0])
    scorer = package.Predictor(CONFIGS[0], overrides=overrides).batch_scorer
    scenes = (draw_scene((live, 40, 25, 40)) for live in (True, False))
    crops = [scorer.reader.read_capture(scene).crops[0] for scene in scenes]
    inputs = {
        name: to_float(torch.from_numpy(np.stack([crop.load_input(name) for crop in crops])))
        for name in scorer.cropper.inputs
    }
    expected = scorer.model.model(Batch(inputs.pop("image")[None], branches=inputs)).scores
    assert scorer.score_crops(crops) == pytest.approx(expected.detach().numpy(), abs=1e-3)


def test_shared_backbone_branch_adds_no_weights(captures):
    name = "recommended/default"
    model = package.load(train_run(captures, "run", {"protocol.validation": None}, name)).model
    assert {*model.branches["wide"].parameters()} == {*model.backbone.parameters()}
    assert not any("wide" in name for name in load_file("run/model.safetensors"))


@pytest.mark.parametrize(("name", "crop"), [(CONFIGS[0], "wide"), (CONFIGS[1], "image")])
def test_clip_crop_is_antialiased(name, crop):
    stripes = np.tile(np.uint8([[[0] * 3], [[255] * 3]]), (350, 700, 1))
    cropper = package.Predictor(name, overrides=get_overrides(name)).model.create_cropper()
    inputs = cropper.crop_inputs(stripes, Face(np.array([300.0, 300, 100, 100])))
    assert inputs[crop].std() < 10 < inputs["far"].std()


@pytest.mark.parametrize("name", CONFIGS)
def test_predict_evaluate_and_export_scores_match(fastk, name):
    data = write_scenes("data", count=3)
    options = format_cfg_options(get_overrides(name))
    rows = parse_predictions(fastk("predict", name, data, "--json", *options))
    scores = [row["score"] for row in rows]
    assert len({*scores}) == 6
    evaluation = package.load(name, get_overrides(name)).evaluate(data)
    assert evaluation.scores == pytest.approx(scores, abs=1e-4)
    assert fastk("export", name, "--out", "export", *options).code == 0
    exported_rows = parse_predictions(fastk("predict", "export", data, "--json"))
    assert [row["score"] for row in exported_rows] == pytest.approx(scores, abs=1e-3)
    assert package.Predictor("export")(draw_scene((True, 2, 2, 92)), "rgb").reason == "too_close"


def test_adaptation_separates_both_classes(fastk):
    run = package.load(CONFIGS[0], get_overrides(CONFIGS[0]))
    adapted = run.adapt(write_scenes("new"), "adapted")
    assert adapted.evaluate(write_scenes("later", seed=1000)).metrics["hter"] == 0


def test_recipe_adds_head_score_to_prior(captures):
    options = {"protocol.validation": None, "model.head.bound": 4.0}
    model = package.load(train_run(captures, "run", options, "recommended/default")).model
    features = model(Batch(torch.rand(1, 3, 3, 32, 32)))
    prior = model.head.prior(features).diff(dim=1)[:, 0]
    head_score = model.head.classifier(model.head.standardize_features(features.image))[:, 0]
    assert_close(features.scores, head_score + 4 * torch.tanh(prior / 4))


@pytest.mark.parametrize(
    ("live", "spoof", "expected"),
    [([4, 5], [-9, -1], 0.5), ([-2, -1], [-9, -8], 0.5), ([4, 5], [1, 2], 3)],
)
def test_selected_threshold_respects_minimum(live, spoof, expected):
    samples = [Sample(Path(f"{i}.png"), i < 2, subject=str(i)) for i in range(4)]
    selection = Selection({"validation": samples}, Evaluation(), 0.5)
    selection.record_evaluation(1, {"validation": np.array(live + spoof, float)}, dict)
    assert selection.state["chosen"]["threshold"] == expected


def test_recipe_trains_on_one_video_per_class(fastk):
    files = sorted(write_scenes("data").rglob("*.png"))
    rows = [f"{file},{file.parts[1]},ann,{file.parts[1]}" for file in files]
    Path("one.csv").write_text("\n".join(["path,label,subject,video", *rows]))
    name = "recommended/tiny"
    result = fastk(
        "train",
        name,
        "--data",
        "one.csv",
        "--work-dir",
        "run",
        *format_cfg_options(get_overrides(name)),
    )
    assert "none was held out" in result.out
    assert package.load("run").evaluate(write_scenes("later", seed=1000)).metrics["hter"] == 0


DEGRADATIONS = {
    "too_close": lambda image: image[15:75, 30:90],
    "too_small": lambda image: np.pad(image[::3, ::3], [(0, 60), (0, 90), (0, 0)]),
}


@pytest.mark.parametrize("reason", DEGRADATIONS)
@pytest.mark.parametrize("threshold", [-1e9, 1e9])
def test_low_quality_capture_is_retry_at_any_threshold(reason, threshold):
    predictor = package.Predictor(CONFIGS[0], threshold, overrides=get_overrides(CONFIGS[0]))
    image = draw_scene((True, 40, 25, 40))
    assert predictor(image, "rgb").label != "retry"
    prediction = predictor(DEGRADATIONS[reason](image), "rgb")
    assert (prediction.label, prediction.reason) == ("retry", reason)


def test_all_retry_evaluation_reports_reason(fastk, captures):
    options = get_overrides(CONFIGS[0], **{"protocol.crop.detector.type": "WholeImage"})
    result = fastk("test", CONFIGS[0], "--data", captures, *format_cfg_options(options))
    assert result.code == 2
    assert "24 are too_close" in result.err


def test_quality_measures_match_expected_values():
    frame = np.full((100, 200, 3), 50, np.uint8)
    frame[:, 175:] = 200
    face = Face(np.array([150.0, 0, 100, 50]))
    actual = dict(zip(MEASURES, measure_quality(frame, face), strict=True))
    expected = dict(too_close=2, cut_off=0.5, too_small=50, too_dark=200, too_bright=205, blurred=0)
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_model_trained_on_tight_crops_accepts_them(captures):
    run = package.load(train_run(captures, "run", config="recommended/default"))
    assert run.results["limits"]["too_close"] < 1 < run.config["protocol"]["crop"]["margin"]
    assert run.evaluate().metrics["retry"] == dict(live=0, spoof=0)


@pytest.mark.skipif(not os.environ.get("FASTK_YUNET"), reason="needs FASTK_YUNET")
def test_yunet_uprightness_detects_rotated_face():
    face = np.uint8(255 * draw_face(*np.random.default_rng(0).spawn(2), 160).clip(0, 1))
    detector = YuNet()
    frame = np.pad(face, [(80, 80), (80, 80), (0, 0)], "edge")
    (detection,) = detector.detect(frame)
    assert detector.uprightness(frame, detection) > 0
    assert detector.uprightness(np.ascontiguousarray(np.rot90(frame)), detection) < 0


def test_stress_rates_match_predictions(fastk, captures):
    options = (
        get_tiny_overrides(VIT_CONFIG)
        | LONGER_TRAINING
        | {"protocol.crop.detector.type": "Patches"}
    )
    predictor = package.Predictor(train_run(captures, "run", options | {"protocol.crop.margin": 0}))
    report = json.loads(fastk("stress", "run", "--data", write_scenes("data"), "--json").out)
    rows = {(row["condition"], row["level"]): row for row in report["conditions"]}
    assert len(rows) == 21
    assert rows["none", None]["hter"] == 0
    dark = [cv2.imread(str(file)) / 5 for file in sorted(Path("data/live").rglob("*.png"))]
    labels = predictor([image.round().astype(np.uint8) for image in dark], "bgr")
    assert rows["darkness", 20]["bpcer"] == 1 - np.mean([*map(bool, labels)]) > 0
    assert all(Path(file).stat().st_size for file in report["plot"])
    assert "1.25 faces wide" in fastk("stress", "run", "--data", "data").out


def test_stress_reports_small_sample_bounds():
    _, notes = package.load(CONFIGS[1], get_overrides(CONFIGS[1])).stress(
        write_scenes("data", count=3)
    )
    bound = binomtest(0, 3, alternative="less").proportion_ci().high
    assert f"APCER under {bound:.1%}" in "".join(notes)
    assert "too small to represent other people" in "".join(notes)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("missing").absolute()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("missing").absolute()))
    monkeypatch.delenv("FASTK_YUNET", raising=False)
    monkeypatch.setenv("FASTK_MODELS", "models")


def test_offline_error_lists_all_missing_files(fastk, offline):
    result = fastk("predict", CONFIGS[1], write_image(Path("a.png"), draw_scene()))
    assert (result.code, result.err.count("fastk:")) == (2, 1)
    assert "FASTK_MODELS" in result.err
    for name in model_files.FILES:
        assert f"{name}, from https://" in result.err


def test_local_model_file_checksum_is_verified(offline):
    Path("models").mkdir()
    Path("models", V2_FILE).write_text("not the weights")
    with pytest.raises(UserError, match="its SHA-256 differs"):
        MiniFASNet("V2", V2_FILE)


def test_download_with_wrong_checksum_is_discarded(offline, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(model_files, "SILENT_FACE_URL", f"{Path.cwd().as_uri()}/")
    Path(V2_FILE).write_text("valid")
    monkeypatch.setitem(model_files.FILES, V2_FILE, model_files.Source(hash_file(Path(V2_FILE))))
    Path(V2_FILE).write_text("a proxy's page")
    with pytest.raises(UserError, match="could not be downloaded"):
        model_files.resolve_model_file(V2_FILE)
    Path(V2_FILE).write_text("valid")
    assert Path(model_files.resolve_model_file(V2_FILE)).read_text() == "valid"


def test_trained_recipe_drops_prior_only_for_tight_crops(captures):
    options = {"protocol.validation": None, "model.head.bound": 4.0}
    model = package.load(train_run(captures, "run", options, "recommended/default")).model
    closeness = torch.tensor([[0.3], [0.8], [0.85], [1.0]])
    features = model(Batch(torch.rand(1, 4, 3, 32, 32), branches={"closeness": closeness}))
    prior = 4 * torch.tanh(model.head.prior(features).diff(dim=1)[:, 0] / 4)
    head_score = model.head.classifier(model.head.standardize_features(features.image))[:, 0]
    assert_close(features.scores, head_score + prior * torch.tensor([1, 1, 0.5, 0]))
    model.head.seen.zero_()  # before training, label checks read the whole prior
    assert_close(model.head(features).diff(dim=1)[:, 0], head_score + prior)
