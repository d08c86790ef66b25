"""How fastk uses the processor changes no result, and overrides no setting of the user's."""

import multiprocessing
import os
import subprocess
import sys

import cv2
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastk.common.onednn import enable_onednn
from fastk.runtime.common import process
from support.training import build_tiny_runner

THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """The variables that a command sets on 8 cores, given the user's and a container's files."""

    def run_tuning(given, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        with monkeypatch.context() as patch:
            patch.setattr(process, "CGROUP", tmp_path)
            patch.setattr(os, "sched_getaffinity", lambda _: range(8))
            patch.setattr(os, "environ", environment := {**given})
            process.tune_process()
        return environment

    return run_tuning


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, None),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "150000 100000"}, "2"),
        ({"cpu.max": "1600000 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
        ({"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, "3"),
    ],
)
def test_threads_keep_to_a_containers_quota(tuned, files, threads):
    assert tuned({}, files).get("OMP_NUM_THREADS") == threads


def test_environment_variables_override_tuning(tuned):
    quota = {"cpu.max": "200000 100000"}
    assert "GOMP_SPINCOUNT" in tuned({}, quota)
    given = {"OMP_WAIT_POLICY": "ACTIVE", "MKL_NUM_THREADS": "7"}
    assert tuned(given, quota) == given


def test_program_that_imports_fastk_keeps_its_settings():
    code = f"import os, fastk; fastk.train, fastk.Predictor; print(os.environ.keys() & {THREADS})"
    plain = {name: value for name, value in os.environ.items() if name not in THREADS}
    assert subprocess.check_output([sys.executable, "-c", code], env=plain, text=True) == "set()\n"


@pytest.mark.parametrize("trains", [False, True])
def test_linear_layers_through_onednn_give_torchs_values_and_gradients(monkeypatch, trains):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 320).requires_grad_(trains), torch.randn(200, 3, 256).transpose(0, 1)

    def record_passes():
        y = layer(x)
        return y, trains and torch.autograd.grad(y.square().mean(), [*layer.parameters()])

    with enable_onednn(x.device), torch.profiler.profile() as profile:
        found = record_passes()
    assert_close(found, record_passes(), atol=1e-5, rtol=1e-4)
    used = {event.name for event in profile.events()}
    assert ("aten::conv2d" if trains else "aten::mkldnn_linear") in used


def test_training_leaves_the_programs_start_method_and_opencv_threads_alone(captures):
    multiprocessing.set_start_method("spawn", force=True)
    cv2.setNumThreads(2)
    try:
        build_tiny_runner(captures, "run").train()
        assert (multiprocessing.get_start_method(), cv2.getNumThreads()) == ("spawn", 2)
    finally:
        multiprocessing.set_start_method(None, force=True)
