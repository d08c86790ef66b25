"""Training a protocol with several folds."""

import json
from pathlib import Path

import numpy as np
import pytest

from fastk.config.loading import load_config
from fastk.engine import protocol_folds as folds
from support.partitions import build_test_partition
from support.training import CCPE_CONFIG, TINY, format_cfg_options, read_csv, touch_files


def run_train(fastk, data, *arguments, protocol="own_leave_domain", **options):
    overrides = TINY | {"train_cfg.stages.main.steps": 2, "train_cfg.optimizer.lr": 1e-6} | options
    return fastk(
        "train",
        CCPE_CONFIG,
        "--data",
        data,
        "--protocol",
        protocol,
        *arguments,
        *format_cfg_options(overrides),
    )


def test_folds_resume_and_report_mean_and_deviation(fastk, captures, monkeypatch):
    started = []
    original_train = folds.FASRunner.train

    def interrupt_second_fold(runner):
        started.append(runner.folder.path.name)
        if len(started) == 2:
            raise KeyboardInterrupt
        return original_train(runner)

    monkeypatch.setattr(folds.FASRunner, "train", interrupt_second_fold)
    assert run_train(fastk, captures).code == 130
    result = run_train(fastk, captures, "--resume")
    assert started == ["target_a", "target_b", "target_b", "target_c"]

    run = Path("work_dirs", CCPE_CONFIG)
    results = json.loads((run / "results.json").read_text())
    assert results["kind"] == "folds"
    mean = results["targets"]["mean"]["source_selected"]
    acers = []
    for domain in "abc":
        fold = run / f"target_{domain}"
        assert {r["domain"] for r in read_csv((fold / "scores/target.csv").read_text())} == {domain}
        acers.append(json.loads(fastk("test", fold, "--json").out)["acer"])
    assert len(set(acers)) > 1
    expected = np.mean(acers), np.std(acers, ddof=1)
    assert (mean["acer"], mean["deviation"]["acer"]) == pytest.approx(expected)
    assert f"{100 * expected[0]:.2f} ± {100 * expected[1]:.2f}" in result.out
    assert "Validation: held-out subjects." in result.out
    assert "already holds a run's files" in run_train(fastk, captures, "--work-dir", run).err


def test_oulu_protocol_4_has_one_fold_per_phone():
    configs = folds.build_fold_configs(load_config(CCPE_CONFIG, protocol="oulu_p4"))
    assert {name: config.protocol.datasets.oulu for name, config in configs.items()} == {
        f"phone_{n}": dict(type="oulu", protocol=4, phone=n) for n in range(1, 7)
    }
    assert not any(map(folds.build_fold_configs, configs.values()))
    with pytest.raises(folds.UserError, match=r"protocol\.datasets\.oulu\.phone=VALUE"):
        build_test_partition(protocol="oulu_p4")


def test_invalid_folds_are_rejected_before_training(fastk, captures):
    names = [f"{d}/{label}/{n}.mp4" for d in "ab" for label in ("live", "spoof") for n in "12"]
    single_class_data = touch_files(Path("data"), *names, "c/live/1.mp4")
    assert "no spoof sample in the target data" in run_train(fastk, single_class_data).err
    assert "at least two values" in run_train(fastk, captures, protocol="own_leave_attack").err
    assert "not 'tagret'" in run_train(fastk, captures, **{"protocol.fold_over": "tagret"}).err
    assert not Path("work_dirs").exists()
