"""Weights that are rounded to 4 bits are exported as 4-bit codes, with no change of score."""

import numpy as np
import onnx
import pytest
import torch

import fastk as package
from fastk.models.backbones.weight_rounding import decode_matrix, encode_matrix
from support.scenes import draw_scene
from support.training import TINY_CLIP, get_tiny_backbone_overrides

CONFIG = "pretrained/tiny"
SIZES = {"width": 64, "head_width": 16}  # every matrix then has whole groups of inputs


def test_rounding_is_within_one_step_and_idempotent():
    matrix = torch.randn(40, 96, generator=torch.Generator().manual_seed(0))
    matrix[0], matrix[1, :32], matrix[2, :2] = 0, 1e-9, torch.tensor([-9.0, 9.0])
    rounded = decode_matrix(*encode_matrix(matrix))
    steps = matrix.abs().view(40, 3, 32).amax(dim=2, keepdim=True) / 8
    assert ((rounded - matrix).abs().view(40, 3, 32) <= 1.01 * steps + 1e-7).all()
    assert max(len(group.unique()) for group in rounded.view(-1, 32)) <= 16
    assert torch.equal(decode_matrix(*encode_matrix(rounded)), rounded)


@pytest.mark.parametrize("round_weights", [True, False])
@pytest.mark.usefixtures("shallow_minifasnet")
def test_only_rounded_weights_are_packed(round_weights):
    overrides = get_tiny_backbone_overrides(CONFIG) | {
        "protocol.crop.detector.type": "Patches",
        "model.backbone.architecture": TINY_CLIP | {"vision_cfg": TINY_CLIP["vision_cfg"] | SIZES},
        "model.backbone.round_weights": round_weights,
    }
    run = package.load(CONFIG, overrides)
    export = run.export("export")
    graph = onnx.load("export/model.onnx").graph
    packed_bytes = sum(len(t.raw_data) for t in graph.initializer if t.name.endswith("/codes"))
    weight_count = sum(p.numel() for p in run.model.backbone.blocks.parameters() if p.ndim == 2)
    assert packed_bytes == round_weights * weight_count / 2
    images = [draw_scene((True, 40, 25, 40), seed=seed) for seed in range(3)]
    expected, actual = (
        [p.score for p in package.Predictor(m)(images, "rgb")] for m in (run, export)
    )
    assert np.allclose(actual, expected, atol=1e-3)
