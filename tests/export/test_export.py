"""Float and int8 exports, compared with their runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from fastk import Predictor
from fastk.config.loading import list_shipped_configs
from fastk.errors import UserError
from fastk.export import agreement
from fastk.export.export import export_run
from fastk.models.heads import LinearHead
from fastk.registry import FUSION_HEADS
from support.scenes import LONGER_TRAINING, parse_predictions, read_written_scores, train_run
from support.training import (
    FROZEN_CCPE_CONFIG,
    METHODS,
    approximate_metrics,
    draw_image,
    read_csv,
    write_image,
)

# These runs are too short to beat chance, which would prevent the export of a validated run.
UNVALIDATED = {"protocol.validation": None, "train_cfg.val_interval": 1000}
RECIPES = [name for name in list_shipped_configs() if name.startswith("recommended/")]


@FUSION_HEADS.register_module()
class ExportMismatchHead(LinearHead):
    """Doubles its logits during export only."""

    def forward(self, features):
        return super().forward(features) * (2 if torch.compiler.is_exporting() else 1)


@pytest.fixture(scope="module")
def exported(captures, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTK_CACHE", str(directory / "cache"))
        run = train_run(captures, directory / "run", LONGER_TRAINING)
        export_run(run, directory / "export")
    return run, directory / "export"


def parse_scores_by_path(result):
    return {row["path"]: row["score"] for row in parse_predictions(result)}


@pytest.mark.parametrize("config", [*METHODS, *RECIPES, "ccpe/without_captioner"])
def test_run_and_export_reproduce_training_scores(fastk, captures, config):
    expected = read_written_scores(train_run(captures, "run", UNVALIDATED, config))
    score_range = np.ptp([*expected.values()])
    assert score_range > 0
    assert fastk("export", "run", "--out", "export").code == 0
    for model in ("run", "export"):
        scores = parse_scores_by_path(fastk("predict", model, captures / "c", "--json"))
        assert scores == pytest.approx(expected, abs=min(1e-4, score_range / 50))
    graph = onnx.load("export/model.onnx").graph
    if len(graph.input) == 1:  # without captions, constant folding removes the token embeddings
        assert all(49408 not in tensor.dims for tensor in graph.initializer)


def test_graph_accepts_any_batch_size(exported):
    run, directory = exported
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    crops = np.stack([draw_image(i % 2, np.random.default_rng(i)) for i in range(5)])
    expected = [prediction.score for prediction in Predictor(run)([*crops], channels="rgb")]
    for count in (1, 2, 5):
        (scores,) = session.run(["scores"], {"crops": crops[:count]})
        assert scores == pytest.approx(expected[:count], abs=1e-4)


def test_relocated_export_matches_run(fastk, captures, exported):
    run, directory = exported
    labels, metrics = [], []
    for model in (run, shutil.copytree(directory, "moved")):
        rows = parse_predictions(fastk("predict", model, captures / "c", "--json", "--bpcer", 0.5))
        labels.append([row["label"] for row in rows])
        metrics.append(json.loads(fastk("test", model, "--data", captures / "c", "--json").out))
    assert labels[1] == labels[0]
    assert metrics[1] == approximate_metrics(metrics[0])


def test_export_contains_no_paths_or_subject_names(fastk, captures, exported):
    run, directory = exported
    rows = read_csv((directory / "validation.csv").read_text())
    assert all(row[key].isdecimal() for row in rows for key in ("video", "subject", "domain"))
    assert b".py" not in (directory / "model.onnx").read_bytes()
    assert '"/' not in (directory / "export.json").read_text()
    tested = json.loads(fastk("test", directory, "--json").out)
    recorded = json.loads((run / "results.json").read_text())["validation"]
    assert all(tested[key] == recorded[key] for key in ("hter", "hter_interval", "samples"))


def test_export_requires_local_caption_file(fastk, captures):
    files = sorted(captures.rglob("*.png"))
    rows = "".join(f"{file},take {file.stem}\n" for file in files)
    Path("c.csv").write_text("path,caption\n" + rows)
    captioner = {"captioner": dict(type="CaptionFile", path="c.csv")}
    export_run(train_run(captures, "run", UNVALIDATED | captioner, FROZEN_CCPE_CONFIG), "export")
    assert '"/' not in Path("export/export.json").read_text()
    assert "captioner.path=PATH" in fastk("predict", "export", files[0]).err
    shutil.copy("c.csv", "export")
    assert fastk("predict", "export", files[0]).code == 0


def test_graph_casts_input_first(exported):
    nodes = onnx.load(exported[1] / "model.onnx").graph.node
    assert {node.op_type for node in nodes if "crops" in node.input} - {"Shape"} == {"Cast"}


def test_chance_level_model_is_not_exported(fastk, captures):
    data = Path(shutil.copytree(captures, "data")).absolute()
    for seed, file in enumerate(data.rglob("*.png")):
        write_image(file, draw_image(file.stem == "0", np.random.default_rng(seed)))
    train_run(data, "run", LONGER_TRAINING)
    result = fastk("export", "run", "--out", "export")
    assert (result.code, Path("export").exists()) == (2, False)
    assert "no better than chance" in result.err
    with pytest.warns(UserWarning, match="no better than chance"):
        Predictor("run")


def test_score_mismatch_aborts_export(fastk, captures):
    train_run(captures, "run", LONGER_TRAINING | {"model.head.type": "ExportMismatchHead"})
    result = fastk("export", "run", "--out", "export")
    assert (result.code, [*Path().iterdir()]) == (2, [Path("run")])
    assert "disagrees with the run" in result.err


def test_invalid_export_or_arguments_exit_with_status_2(fastk, captures, exported):
    run, directory = exported
    settings = json.loads((directory / "export.json").read_text())
    for name in ("newer", "truncated"):
        shutil.copytree(directory, name)
    Path("newer/export.json").write_text(json.dumps(settings | {"format": 99}))
    Path("truncated/model.onnx").write_bytes((directory / "model.onnx").read_bytes()[:999])
    for arguments, message in [
        (["predict", "newer", captures], "format 99, and this fastk reads formats 1 to 3. Upgrade"),
        (["test", "truncated"], "model.onnx is damaged"),
        (["export", run, "--out", directory], "not empty"),
        (["export", directory, "--out", "again"], "is an export"),
        (["export", run, "--out", "again", "--int8", "--data", captures / "a/live"], "must hold"),
    ]:
        result = fastk(*arguments)
        assert (result.code, result.out) == (2, ""), arguments
        assert message in result.err
    assert not Path("again").exists()


@pytest.mark.parametrize(
    ("config", "operator"),
    [("vit/ocim_leave_o", "MatMulIntegerToFloat"), ("ssdg/ocim_leave_o", "QuantizeLinear")],
)
def test_int8_preserves_decisions_without_reading_target(fastk, captures, config, operator):
    data = Path(shutil.copytree(captures, "data")).absolute()
    run = train_run(data, "run", LONGER_TRAINING, config)
    expected = np.array(list(read_written_scores(run).values()))
    for file in (data / "c").rglob("*.png"):
        file.write_text("reading this would fail")
    result = fastk("export", "run", "--out", "export", "--int8")
    assert result.code == 0, result.err
    assert operator in {node.op_type for node in onnx.load("export/model.onnx").graph.node}

    predictor = Predictor("export")
    predictions = predictor(captures / "c")
    scores = np.array([prediction.score for prediction in predictions])
    assert 0 < np.abs(scores - expected).mean() < 0.2 * expected.std()
    assert [prediction.live for prediction in predictions] == (
        expected >= predictor.threshold
    ).tolist()
    assert predictor(predictions[0].path).score == pytest.approx(scores[0], abs=1e-5)


def test_int8_removes_the_float_external_data(captures, exported, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    settings = export_run(exported[0], "export", int8=True)
    assert {*settings["sha256"]} == {"model.onnx", "validation.csv"}
    assert {path.name for path in Path("export").iterdir()} == {*settings["sha256"], "export.json"}
    assert sum(map(bool, Predictor("export")(captures / "c"))) == 8


@pytest.mark.parametrize("rate", ["apcer", "bpcer"])
def test_requested_rate_reports_both_thresholds(fastk, captures, exported, rate):
    run, _ = exported
    option = [f"--{rate}", 0.5]
    stored = json.loads((run / "results.json").read_text())["threshold"]
    metrics = json.loads(fastk("test", run, "--json", *option).out)
    assert metrics["selection"] == f"{rate}=0.5"
    expected = f"{metrics['threshold']:.4g}, for {rate.upper()} 50% on the validation scores, "
    expected += f"in place of {stored:.4g}"
    assert expected in fastk("test", run, *option).out
    assert expected in fastk("export", run, "--out", "export", *option).out
    assert f"{rate}=0.5" in fastk("test", "export").out


def test_int8_drift_aborts_export(exported, monkeypatch):
    monkeypatch.setattr(agreement, "MAX_DRIFT", 1e-7)
    with pytest.raises(UserError, match=r"int8 export disagrees.*only 3 of 10 layers"):
        export_run(exported[0], "export", int8=True)
    assert not Path("export").exists()
