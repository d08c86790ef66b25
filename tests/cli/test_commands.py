"""End-to-end tests of the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fastk.registry import FACE_DETECTORS
from fastk.runtime.faces.detectors import WholeImage
from support import ocim_trees
from support.paths import REPOSITORY
from support.training import (
    CCPE_CONFIG,
    FROZEN_CCPE_CONFIG,
    TINY,
    approximate_metrics,
    format_cfg_options,
    read_csv,
    write_image,
)


@FACE_DETECTORS.register_module()
class NonBlackImageDetector(WholeImage):
    def detect(self, image):
        return super().detect(image) if image.any() else []


def run_tool(name, *arguments, **environment):
    command = [sys.executable, REPOSITORY / "tools" / f"{name}.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result


def get_cache_mtimes():
    files = Path(os.environ["FASTK_CACHE"]).rglob("?*.*")
    return {file: file.stat().st_mtime_ns for file in files}


def test_ccpe_trains_and_evaluates_on_raw_ocim_datasets(fastk, llava):
    ocim_trees.write_videos(Path("data"))
    overrides = TINY | {"captioner.model": llava, "captioner.max_new_tokens": 4}
    overrides |= {"train_cfg.stages.main.steps": 30, "train_cfg.val_interval": 10}
    del overrides["captioner"]
    command = [REPOSITORY / "configs/ccpe/ocim_leave_o.py", *format_cfg_options(overrides)]
    table = run_tool("train", *command, HF_HUB_OFFLINE="1").stdout

    run = Path("work_dirs/ccpe/ocim_leave_o")
    results = json.loads((run / "results.json").read_text())
    selected = results["targets"]["oulu"]["source_selected"]
    oracle = results["targets"]["oulu"]["oracle"]
    assert table.startswith("Data")
    for line, metrics in zip(table.splitlines()[2:4], (selected, oracle), strict=True):
        cells = line.split()
        assert cells[:3] == ["oulu", metrics["selection"], f"{100 * metrics['hter']:.2f}"]
        assert cells[6] == f"{100 * metrics['auc']:.2f}"
    assert "OULU-NPU is incomplete" in table
    # Each source has four training subjects. A training video gives one crop; any other, two.
    counts = {split: (data["files"], data["crops"]) for split, data in results["data"].items()}
    assert counts == {
        "train": (4 * (12 + 24 + 8),) * 2,
        "validation": (48, 96),
        "target": (26, 52),  # of 40; 4 live and 10 spoof videos are reserved for shots
    }
    assert results["validation_kind"] == "the dev split of replay"
    rows = read_csv((run / "scores/target.csv").read_text())
    auc = roc_auc_score(
        [row["label"] == "live" for row in rows], [float(row["score"]) for row in rows]
    )
    assert selected["auc"] == pytest.approx(auc)
    assert auc > 0.95

    scored = fastk(
        "score", run / "scores/target.csv", "--dev", run / "scores/validation.csv", "--json"
    )
    assert json.loads(scored.out) | {"step": selected["step"]} == selected
    scored = fastk("score", run / "scores/target_oracle.csv", "--json")
    assert json.loads(scored.out)["hter"] == oracle["hter"]
    tested = json.loads(fastk("test", run, "--json").out)
    assert all(
        tested[key] == approximate_metrics(selected)[key] for key in selected.keys() - {"step"}
    )

    cached = get_cache_mtimes()
    assert fastk("train", *command).out.endswith("ocim_leave_o-2/report.html\n")
    assert get_cache_mtimes() == cached


def test_demo_config_reports_synthetic_data(fastk):
    result = fastk(
        "train",
        FROZEN_CCPE_CONFIG,
        *format_cfg_options(TINY | {"protocol.datasets.synthetic.size": 32}),
    )
    assert result.out.splitlines()[2].split()[:2] == ["tablet", "source_selected"]
    assert "synthetic" in result.out


def test_run_without_test_split_evaluates_external_data(fastk, captures):
    options = format_cfg_options(
        TINY
        | {
            "protocol.crop.detector.type": "NonBlackImageDetector",
            "protocol.crop.no_face": "centre",
        }
    )
    trained = fastk(
        "train", FROZEN_CCPE_CONFIG, "--data", captures / "a", "--work-dir", "run", *options
    )
    assert "With no test data" in trained.out
    assert json.loads(Path("run/results.json").read_text())["targets"] == {}

    other = Path(shutil.copytree(captures / "b", "other"))
    for name in ("live/dark.png", "live/darker.png"):
        write_image(other / name, np.zeros((32, 32, 3), np.uint8))
    metrics = json.loads(fastk("test", "run", "--data", other, "--json").out)
    assert metrics["no_face"] == {"live": 0.2, "spoof": 0}
    assert metrics["bpcer"] >= 0.2
    assert metrics["threshold"] == json.loads(Path("run/results.json").read_text())["threshold"]


def test_training_files_in_test_data_are_reported(fastk, captures):
    data = Path(shutil.copytree(captures / "a", "data"))
    fastk(
        "train", FROZEN_CCPE_CONFIG, "--data", data, "--work-dir", "run", *format_cfg_options(TINY)
    )
    assert fastk("test", "run").out.splitlines()[2].startswith("validation")
    assert "16 of 16 test files" in fastk("test", "run", "--data", data).out
    shutil.copytree(captures / "b", data, dirs_exist_ok=True)
    assert "own data has changed" in fastk("test", "run").err


def test_run_is_not_overwritten_and_loading_executes_no_code(fastk, captures):
    command = ["train", FROZEN_CCPE_CONFIG, "--data", captures, "--work-dir", "run"]
    command += format_cfg_options(TINY)
    first = fastk(*command)
    weights_mtime = Path("run/model.safetensors").stat().st_mtime_ns
    assert "already holds a run" in fastk(*command).err
    assert fastk(*command, "--resume").out == first.out
    assert Path("run/model.safetensors").stat().st_mtime_ns == weights_mtime

    Path("untrusted.py").write_text("open('executed', 'w')")
    config = json.loads(Path("run/config.json").read_text())
    assert config["protocol"]["crop"]["margin"] == 0.37
    assert config["captioner"]["style"] == "a face"  # a default, weights_mtime out
    Path("run/config.json").write_text(
        json.dumps(config | {"custom_imports": {"imports": ["untrusted"]}})
    )
    assert fastk("test", "run").code == 0
    assert not Path("executed").exists()

    config["model"]["backbone"]["architecture"] |= {"weights_only": False}
    Path("run/config.json").write_text(json.dumps(config))
    assert "has weights_only=False" in fastk("test", "run").err

    Path("run/results.json").write_text('{"format": 99}')
    assert "has format 99" in fastk("test", "run").err


def test_prepare_and_caption_populate_training_cache(fastk, captures):
    arguments = [CCPE_CONFIG, "--data", captures, *format_cfg_options(TINY)]
    kinds = []
    for command in ("prepare", "caption"):
        assert fastk(command, *arguments).code == 0
        kinds.append({file.parts[-4] for file in get_cache_mtimes()})
    assert kinds == [{"crops"}, {"crops", "captions"}]
    before = get_cache_mtimes()
    assert fastk("train", *arguments).code == 0
    after = get_cache_mtimes()
    assert {file: after[file] for file in after if "features" not in file.parts} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "ccpe/ocim"], "neither a file nor a shipped config"),
        (["train", CCPE_CONFIG, "--data", "nowhere"], "no folder or manifest"),
        (["train", CCPE_CONFIG, "--protocol", "own_data"], "--data"),
        (["train", CCPE_CONFIG, "--cfg-options", "seed"], "KEY=VALUE"),
        (["train", CCPE_CONFIG, "--cfg-options", "device=tpu"], "device 'tpu'"),
        (["test", "nowhere"], "not a run folder"),
        (["scan", "olu", "."], "Did you mean 'oulu'"),
        (["scan", "folder", "nowhere"], "not a directory"),
        (["score", "nowhere.csv"], "nowhere.csv"),
    ],
)
def test_invalid_arguments_exit_with_status_2(fastk, arguments, message):
    result = fastk(*arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_scan_and_score_import_no_torch(captures):
    Path("scores.csv").write_text("label,score\nlive,1\nspoof,0\n")
    for arguments in (["scan", "folder", captures], ["score", "scores.csv"]):
        import_log = run_tool(*arguments, PYTHONPROFILEIMPORTTIME="1").stderr
        imported = {line.split()[-1] for line in import_log.splitlines()}
        assert "fastk.runtime.datasets.tables" in imported
        assert "torch" not in imported


def test_list_names_components_and_configs(fastk):
    groups = json.loads(fastk("list", "--json").out)
    assert {"oulu", "casia", "replay", "msu", "folder", "manifest"} <= set(groups["datasets"])
    assert {f"ccpe/ocim_leave_{letter}" for letter in "ocim"} <= set(groups["configs"])
