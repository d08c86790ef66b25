"""Training in two local processes, launched by torchrun or with Slurm's variables."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from fastk.model_evaluation.evaluate import evaluate_model
from fastk.runs.directory import RunDirectory
from fastk.runs.saved_run import SavedRun
from support.paths import REPOSITORY, TESTS_DIRECTORY
from support.processes import start_python, wait_for_success
from support.training import (
    FROZEN_CCPE_CONFIG,
    approximate_metrics,
    build_tiny_runner,
    format_cfg_options,
    get_tiny_overrides,
)

SCRIPT = str(TESTS_DIRECTORY / "support/two_ranks.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN.append("--local-addr=127.0.0.1")
VITAF = "vitaf/ocim_leave_o"


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))


def launch_ranks(arguments, rank_variables, **variables):
    with socket.create_server(("127.0.0.1", 0)) as server:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": f"{server.getsockname()[1]}"}
    environments = (variables | dict.fromkeys(rank_variables, rank) for rank in "01")
    wait_for_success(*(start_python(SCRIPT, *arguments, **entry) for entry in environments))
    return [torch.load(f"rank_{rank}.pt", "cpu") for rank in range(2)]


def launch_with_torchrun(*arguments):
    """Sets torchrun's variables. The test of protocol folds runs torchrun itself."""
    return launch_ranks(arguments, ["RANK", "LOCAL_RANK"], WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")


def launch_with_srun(*arguments):
    variables = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}
    return launch_ranks(arguments, ["SLURM_PROCID", "SLURM_LOCALID"], **variables)


def test_ranks_keep_equal_weights_and_score_each_sample_once(captures):
    data = Path(shutil.copytree(captures, "data"))
    shutil.copy(data / "c/live/c0/0.png", data / "c/spoof/c0/mislabelled.png")  # 17 in the target
    first, second = launch_with_torchrun(data, VITAF, "{}")
    assert list(first["weights"]) == [2, 4, 6, 8]  # the stages end at 2 and 8
    assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert_close(first["final"], second["final"], atol=0, rtol=0)
    assert not any(map(torch.equal, first["inputs"], second["inputs"], strict=True))

    results = RunDirectory("run").read_results()
    reported = results["targets"]["c"]["source_selected"]
    assert (results["processes"], results["data"]["target"]["files"]) == (2, 17)
    single_process = evaluate_model(SavedRun("run", {"device": "cpu"})).metrics
    assert single_process | {"step": reported["step"]} == approximate_metrics(reported)
    assert Path("run/train.log").read_text().count("Stage 'main': 6 steps of 16 images") == 1


def test_srun_shards_captioning_and_matches_double_batch(captures, monkeypatch):
    overrides = {"model.prompts.learnable": None, "model.losses.knowledge": None}  # with no dropout
    overrides["model.head.prompts"] = ["inherent"]
    first, second = launch_with_srun(captures, FROZEN_CCPE_CONFIG, json.dumps(overrides))
    assert (first["captioned"], second["captioned"]) == (24, 24)

    monkeypatch.setenv("FASTK_CACHE", "alone")
    single_process = build_tiny_runner(
        captures, "one", overrides | {"train_cfg.batch_size": 16}, FROZEN_CCPE_CONFIG
    ).train()
    assert_close(first["final"], single_process.state_dict(), atol=2e-4, rtol=0)


def test_ranks_score_with_equal_batch_statistics(captures):
    first, second = launch_with_torchrun(captures, "ssdg/ocim_leave_o", '{"cross_validation": 2}')
    assert len(first["buffers"]) > 2
    assert_close(first["buffers"], second["buffers"], atol=0, rtol=0)


def test_plugins_clipping_and_hooks_keep_ranks_equal(captures, monkeypatch):
    example = REPOSITORY / "examples/engine_plugin"
    monkeypatch.setenv("PYTHONPATH", str(example), prepend=os.pathsep)
    options = {"train_cfg.clip_grad.max_norm": 0.1, "train_cfg.warmup": 2}
    options |= {"custom_hooks": [dict(type="EMAHook", momentum=0.5)]}
    first, second = launch_with_srun(captures, example / "all_four.py", json.dumps(options))
    assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert not any(map(torch.equal, first["inputs"], second["inputs"], strict=True))


def test_ridge_head_matches_single_process(captures):
    first, _ = launch_with_srun(captures, "recommended/default", "{}")
    single_process = build_tiny_runner(captures, "one", config="recommended/default").train()
    assert_close(first["final"], single_process.state_dict(), atol=1e-3, rtol=0)


def test_protocol_folds_write_one_directory_and_one_table(captures):
    options = format_cfg_options(
        {key: value for key, value in get_tiny_overrides(VITAF).items() if key != "captioner"}
    )
    arguments = ["train", VITAF, "--data", captures, "--protocol", "own_leave_domain", *options]
    output = subprocess.check_output([*TORCHRUN, "-m", "fastk", *arguments], text=True)
    assert output.count("Run folder:") == 1
    (run_directory,) = Path("work_dirs/vitaf").iterdir()
    assert len(RunDirectory(run_directory).read_results()["folds"]) == 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_captured_steps_keep_ranks_equal(captures):
    first, second = launch_with_torchrun(captures, "ssdg/ocim_leave_o", '{"device": "cuda"}')
    assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert_close(first["final"], second["final"], atol=0, rtol=0)
    assert "cannot be" not in Path("run/train.log").read_text()


BLOCKING_SCRIPT = """
import time
from fastk.engine.distributed import ranks
ranks.init_process_group()
ranks.run_on_rank_zero(lambda: time.sleep(600))
"""


def test_sigint_interrupts_wait_for_rank_zero():
    with socket.create_server(("127.0.0.1", 0)) as server:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": f"{server.getsockname()[1]}"}
    variables |= {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", BLOCKING_SCRIPT],
            env=os.environ | variables | {"SLURM_PROCID": rank},
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        for rank in "01"
    ]
    try:
        assert any(b"may be preparing data" in line for line in tasks[1].stderr)
        tasks[1].send_signal(signal.SIGINT)
        assert tasks[1].wait(60) == 128 + signal.SIGINT
    finally:
        for task in tasks:
            task.kill()
            task.communicate()


def test_ranks_share_unlabeled_data_and_adapted_targets(captures):
    changes = {"protocol.target": ["b", "c"], "protocol.test_time_adaptation.type": "Tent"}
    first, second = launch_with_torchrun(captures, "mmd/demo", json.dumps(changes))
    assert_close(first["final"], second["final"], atol=0, rtol=0)
    single = build_tiny_runner(captures, "single", changes, "mmd/demo")
    single.model.load_state_dict(SavedRun("run").model.state_dict())
    expected = RunDirectory("run").read_results()["targets"]["mean"]["source_selected"]
    assert single.test()["ece"] == pytest.approx(expected["ece"], abs=1e-5)
