"""Compares `fastk analyze` with published counts, closed-form counts and torch's FLOP counter."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fastk.data.captioners import ImageTextCaptioner
from fastk.profiling.captioner_cost import estimate_captioner_cost
from fastk.profiling.complexity import disable_token_skipping
from fastk.structures import Batch
from support.paths import REPOSITORY
from support.training import (
    CCPE_CONFIG,
    METHODS,
    build_tiny_model,
    format_cfg_options,
    get_tiny_overrides,
)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """The JSON output of tools/analyze.py by method, run offline and with no data."""
    tool = REPOSITORY / "tools/analyze.py"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path_factory.mktemp("hub"))}
    text = subprocess.check_output(
        [sys.executable, tool, "--flops", "--json"], env=os.environ | offline
    )
    return {row["config"].split("/")[0]: row for row in json.loads(text)}


def test_module_costs_sum_to_total_for_every_method(rows):
    multimodal = [f"{name}/wcps_leave_w" for name in ("cmfl", "flex_modal", "mmdg")]
    assert [row["config"] for row in rows.values()] == sorted([*METHODS, *multimodal])
    for row in rows.values():
        for key in ("params", "trainable_params", "gflops"):
            assert sum(cost[key] for cost in row["modules"].values()) == pytest.approx(row[key])


def test_vitaf_matches_published_counts(rows):
    assert rows["vit"]["gflops_without_attention"] == pytest.approx(33.69, abs=0.02)
    assert rows["vitaf"]["gflops_without_attention"] == pytest.approx(35.56, abs=0.02)
    modules = rows["vitaf"]["modules"]
    assert modules["adapters.ensemble"]["params"] == 4_758_528
    assert modules["adapters.fwt"]["params"] == 18_432
    assert {"gelu", "layer_norm"} <= {*rows["vitaf"]["uncounted"]}


def test_shared_vit_is_counted_once_for_each_modality(rows):
    vit_gflops = rows["vit"]["modules"]["backbone.blocks"]["gflops"]
    for method in ("flex_modal", "mmdg"):
        assert rows[method]["modules"]["backbone.blocks"]["gflops"] == pytest.approx(3 * vit_gflops)


def test_ccpe_counts_prompts_and_reports_captioner_separately(rows):
    def count_transformer_macs(tokens, width):
        """Returns the MACs of 12 blocks: those of linear layers, and those of attention."""
        return np.array([12 * 12 * tokens * width**2, 12 * 2 * tokens**2 * width])

    row = rows["ccpe"]
    macs = count_transformer_macs(197, 768) + 2 * count_transformer_macs(77, 512)
    macs[0] += 196 * 768 * 768  # the patch embedding
    assert row["gflops"] == pytest.approx(2 * macs.sum() / 1e9, abs=0.1)  # the rest is the Q-Former
    attention = row["gflops"] - row["gflops_without_attention"]
    assert attention == pytest.approx(2 * macs[1] / 1e9, abs=1e-3)
    assert row["params"] - row["trainable_params"] == 63_428_096  # CLIP's text encoder
    assert row["captioner"]["params"] == pytest.approx(7.06e9, rel=0.01)
    assert [name for name, result in rows.items() if result["captioner"]] == ["ccpe"]


@pytest.mark.parametrize(
    "config",
    [CCPE_CONFIG, "ccpe/fusion_transformer", "cocoop/frozen", "vitaf/single", "ssdg/mixstyle"],
)
def test_gflops_match_torch_flop_counter(fastk, config):
    (row,) = json.loads(
        fastk("analyze", config, "--json", *format_cfg_options(get_tiny_overrides(config))).out
    )
    model = disable_token_skipping(build_tiny_model(config=config).eval())
    size = model.backbone.input_size
    captions = torch.tensor([[49406, 49407]])
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(Batch(torch.zeros(1, 1, 3, size, size), captions=captions))
    assert row["gflops"] * 1e9 == pytest.approx(counter.get_total_flops(), rel=1e-6)


def test_captioner_estimate_matches_measured_flops(llava):
    config = dict(type="ImageTextCaptioner", model=str(llava), max_new_tokens=8)
    captioner = ImageTextCaptioner(str(llava), max_new_tokens=8)
    captioner._processor_and_model[1].generation_config.min_new_tokens = 8
    with FlopCounterMode(display=False) as counter:
        captioner.describe([np.zeros((32, 32, 3), np.uint8)])
    assert estimate_captioner_cost(config).gflops * 1e9 == pytest.approx(
        counter.get_total_flops(), rel=0.3
    )
    assert estimate_captioner_cost(config | {"model": "not/here"}).gflops is None


def test_latency_in_json_and_markdown(fastk):
    options = [CCPE_CONFIG, "--latency", *format_cfg_options(get_tiny_overrides(CCPE_CONFIG))]
    (row,) = json.loads(fastk("analyze", *options, "--json").out)
    assert row["latency"].keys() == {"step_ms", "image_ms", "batched_image_ms"}
    assert min(row["latency"].values()) > 0
    header, separator, line = fastk("analyze", *options, "--markdown").out.splitlines()[:3]
    assert "Step (ms)" in header
    assert {*separator} == {"|", "-"}
    assert line.count("|") == header.count("|")
