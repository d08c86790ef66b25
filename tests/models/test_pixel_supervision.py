"""CDCN and DeepPixBiS, against their equations written naively."""

from dataclasses import replace
from itertools import product

import pytest
import timm
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastk.errors import UserError
from fastk.models.backbones import TimmModel
from fastk.models.central_difference import CentralDifferenceConv2d
from fastk.models.losses import DepthMapLoss
from fastk.structures import Batch, Features
from support.training import build_tiny_batch, build_tiny_model

CDCN, PLUS_PLUS, DEEP_PIXBIS = "cdcn/ocim_leave_o", "cdcn/plus_plus", "deep_pixbis/ocim_leave_o"
OFFSETS = list(product((-1, 0, 1), repeat=2))


@pytest.mark.parametrize("size", [1, 4])
def test_central_difference_mixes_intensity_and_gradient_terms(size):
    torch.manual_seed(0)
    layer = CentralDifferenceConv2d(2, 3, theta=0.7)
    x = torch.randn(2, size, size)
    padded = F.pad(x, (1, 1, 1, 1))
    expected = torch.zeros(3, size, size)
    for row, column, (dy, dx) in product(range(size), range(size), OFFSETS):
        neighbour = padded[:, row + 1 + dy, column + 1 + dx]
        mixed = 0.7 * (neighbour - x[:, row, column]) + 0.3 * neighbour
        expected[:, row, column] += layer.weight[:, :, dy + 1, dx + 1] @ mixed
    assert_close(layer(x[None])[0], expected)


def test_depth_loss_equals_its_equation_with_targets_and_masks():
    torch.manual_seed(0)
    depth, given = torch.rand(2, 4, 1, 4, 4)
    images = torch.rand(1, 4, 3, 8, 8) / 2 + 0.1
    images[..., :3] = 0  # one and a half columns of the map
    images[0, :, :2, :, 4:] = 0  # a pixel with only blue is not black
    mask = torch.tensor([0, 0.5, 1, 1]).expand(4, 4)
    batch = Batch(
        images,
        labels=torch.tensor([1, 1, 0, 0]),
        planes={"pixel_target": given.repeat_interleave(2, 2).repeat_interleave(2, 3)[None]},
        present={"pixel_target": torch.tensor([True, False, True, False])},
    )
    targets = torch.stack([given[0, 0], mask, 0 * mask, 0 * mask])
    maps = depth[:, 0]
    contrast_errors = [
        (maps[:, y + dy, x + dx] - maps[:, y, x]) - (targets[:, y + dy, x + dx] - targets[:, y, x])
        for y, x, (dy, dx) in product((1, 2), (1, 2), OFFSETS)
        if dy or dx
    ]
    terms = DepthMapLoss(2.0, 3.0)(Features(depth, made={"pixel_map": depth}), batch)
    assert_close(terms["map"], 2 * ((maps - targets) ** 2).mean())
    assert_close(terms["contrast"], 3 * (torch.stack(contrast_errors) ** 2).mean())


def test_deep_pixbis_loss_and_score_equal_their_equations():
    model = build_tiny_model(config=DEEP_PIXBIS)
    batch = build_tiny_batch(model)
    features = model(batch)
    maps = model.head.conv(model.backbone(batch.images[0], stop=3)).sigmoid().flatten(1)
    live = batch.labels[:, None].float()

    def compute_cross_entropy(p):
        return -(live * p.log() + (1 - live) * (1 - p).log()).mean()

    expected = 0.5 * compute_cross_entropy(maps) + 0.5 * compute_cross_entropy(
        model.head.linear(maps).sigmoid()
    )
    assert_close(sum(model.loss(features, batch).values()), expected)
    assert_close(features.scores.sigmoid(), maps.mean(dim=1))


def test_cdcn_plus_plus_gates_blocks_and_scores_the_mean_of_its_map():
    model = build_tiny_model(config=PLUS_PLUS)
    batch = build_tiny_batch(model)
    gated = []
    for index, gate in enumerate(model.head.gates):
        x = model.backbone(batch.images[0], stop=index + 2)
        statistics = torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True).values], dim=1)
        weights = F.conv2d(statistics, gate.conv.weight, padding=3 - index).sigmoid()
        gated.append(torch.nn.Upsample((4, 4), mode="bilinear")(x * weights))
    expected = model.head.layers(torch.cat(gated, dim=1))
    features = model(batch)
    assert expected.std() > 0
    assert_close(features.made["pixel_map"], expected)
    assert_close(features.scores.sigmoid(), expected.mean(dim=(1, 2, 3)), atol=1e-3, rtol=0)


def test_cdcn_score_is_finite_and_increasing_for_any_mean_depth():
    model = build_tiny_model(config=CDCN)
    means = torch.tensor([0, 0.5, 1.5, 2])
    model.head.layers.register_forward_hook(lambda *_: means[:, None, None, None])
    scores = model(replace(build_tiny_batch(model), labels=None)).scores
    assert scores.isfinite().all()
    assert (scores.diff() > 0).all()


def test_divided_densenet_equals_timm_and_ends_after_a_transition():
    architecture = dict(growth_rate=8, block_config=[2, 2, 1, 1])
    reference = timm.create_model("densenet121", **architecture).eval()
    torch.save(reference.state_dict(), "weights.pth")
    whole, truncated = (
        TimmModel("densenet121", "weights.pth", 64, architecture, first_blocks=count).eval()
        for count in (None, 2)
    )
    images = torch.rand(2, 3, 64, 64)
    normalized = (images - whole.mean) / whole.std
    assert_close(whole(images), reference.forward_features(normalized).mean(dim=(2, 3)))
    assert_close(truncated(images, stop=3), reference.features[:7](normalized))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("backbone.block_widths", [8, 8]),
        ("backbone.stem_width", 0),
        ("backbone.pretrained", True),
        ("head.widths", []),
        ("head.gate_sizes", [7, 5]),
        ("head.gate_sizes", [4, 4, 4]),
    ],
)
def test_invalid_cdcn_option_is_named(key, value):
    with pytest.raises(UserError, match=key.partition(".")[2]):
        build_tiny_model({f"model.{key}": value}, config=CDCN)
