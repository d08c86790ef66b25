"""The recommended recipes' components, cross-validation, and CCPE without a captioner."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

from fastk.batching.feature_cache import FeatureCache
from fastk.config.loading import load_config
from fastk.data.augment.camera import PoorCamera, simulate_jpeg
from fastk.data.splits.cross_validation import assign_folds
from fastk.errors import UserError
from fastk.model_evaluation.evaluate import evaluate_model
from fastk.models.backbones import OpenClipViT, PooledBlocks, TimmModel
from fastk.models.heads import StandardisedHead
from fastk.runs.saved_run import SavedRun
from fastk.structures import Features, Sample
from support.training import (
    TINY_CLIP,
    BrightnessCaptioner,
    build_loader,
    build_tiny_runner,
    draw_image,
    read_csv,
    write_image,
)

DEFAULT = "recommended/default"
TINY = "recommended/tiny"
NO_CAPTIONER = "ccpe/without_captioner"
FAST_OPTIONS = {"augment.fixed_views": 2, "train_cfg.optimizer.lr": 0.1}


def train_recipe(data, name, overrides=None, config=DEFAULT):
    runner = build_tiny_runner(data, name, FAST_OPTIONS | (overrides or {}), config)
    runner.train()
    return runner


def read_scores_by_path(run, split):
    rows = read_csv(Path(run, "scores", f"{split}.csv").read_text())
    return {row["path"]: float(row["score"]) for row in rows}


def read_results(run):
    return json.loads(Path(run, "results.json").read_text())


def test_pooled_blocks_normalise_and_pool_tokens():
    options = dict(name="ViT-B-16-quickgelu", pretrained=None, architecture=TINY_CLIP)
    torch.manual_seed(0)
    source = OpenClipViT(**options)
    torch.manual_seed(0)
    pooled = PooledBlocks(dict(type="OpenClipViT", **options), [0, 1])
    images = torch.rand(2, 3, 32, 32)
    tokens = [F.layer_norm(source(images, stop=stop), [48]) for stop in (2, 3)]
    expected = torch.cat([part for t in tokens for part in (t[:, 0], t[:, 1:].mean(1))], dim=1)
    assert_close(pooled(images), expected)
    assert pooled.width == 4 * 48
    assert not any("blocks.2" in name for name in pooled.state_dict())


def test_pooled_blocks_downscale_input_and_average_feature_maps():
    options = dict(name="resnet18", pretrained=None, input_size=32)
    torch.manual_seed(0)
    source = TimmModel(**options).eval()
    torch.manual_seed(0)
    pooled = PooledBlocks(dict(type="TimmModel", **options), [1], shrink=2).eval()
    images = torch.rand(2, 3, pooled.input_size, pooled.input_size)
    assert_close(
        pooled(images), source(F.interpolate(images, 32, mode="area"), stop=3).mean((2, 3))
    )


def test_beside_network_features_are_concatenated():
    def make_options(name, blocks, size=32):
        return dict(
            source=dict(type="TimmModel", name=name, pretrained=None, input_size=size),
            blocks=blocks,
        )

    torch.manual_seed(0)
    pooled = PooledBlocks(
        **make_options("resnet10t", [1]), beside=make_options("convnext_atto", [0, 2])
    ).eval()
    torch.manual_seed(0)
    resnet, convnext = (timm.create_model(name).eval() for name in ("resnet10t", "convnext_atto"))
    images = torch.rand(2, 3, 32, 32)
    x = (images - pooled.mean) / pooled.std
    maps = resnet.forward_intermediates(x, [2])[1] + convnext.forward_intermediates(x, [0, 2])[1]
    assert_close(
        pooled(images), torch.cat([feature_map.mean((2, 3)) for feature_map in maps], dim=1)
    )
    with pytest.raises(UserError, match="`beside` must too"):
        PooledBlocks(**make_options("resnet10t", [1]), beside=make_options("resnet10t", [1], 64))
    with pytest.raises(UserError, match="`beside` is a dict"):
        PooledBlocks(**make_options("resnet10t", [1]), beside={"blocks": [1]})


def test_head_statistics_freeze_after_first_batches():
    head = StandardisedHead(3, batches=4)
    x = 50 + torch.randn(6, 8, 3) + torch.randn(6, 1, 3)
    for batch in x:
        head(Features(batch[None]))
    assert_close(head.running_mean, x[:4].mean((0, 1)))
    assert_close(head.running_var, x[:4].var((0, 1), correction=0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("width", [4, 48], ids=["more rows than features", "fewer"])
def test_ridge_step_matches_sklearn_with_balanced_weights(captures, width):
    data = Path(shutil.copytree(captures, "data"))
    shutil.rmtree(data / "a/live/a0")
    sizes = TINY_CLIP | {"vision_cfg": TINY_CLIP["vision_cfg"] | dict(width=width, head_width=4)}
    options = {"augment.fixed_views": 1, "cross_validation": None, "protocol.validation": None}
    options |= {
        "model.backbone.source.architecture": sizes | {"embed_dim": 4},
        "model.head.bound": 1e-6,
        "train_cfg.optimizer.weight_decay": 0.1,
    }
    runner = train_recipe(data, "run", options)
    train, target = (
        build_loader(runner.data[split], FeatureCache(runner.model)).encode_crops()[0].astype(float)
        for split in ("train", "target")
    )
    cells = [(sample.live, sample.domain) for sample in runner.data["train"].samples]
    weights = np.array([1 / 4 / cells.count(cell) for cell in cells])
    scaler = StandardScaler().fit(train, sample_weight=weights)

    def build_design_matrix(x):
        return np.c_[
            (x - scaler.mean_) / np.sqrt((scaler.var_ + 1e-4) * x.shape[1]), np.ones(len(x))
        ]

    labels = [4 if live else -4 for live, _ in cells]
    ridge = Ridge(0.1, fit_intercept=False).fit(build_design_matrix(train), labels, weights)
    expected = ridge.predict(build_design_matrix(target))
    assert [*read_scores_by_path("run", "target").values()] == pytest.approx(expected, abs=1e-3)


def test_poor_camera_matches_bilinear_resampling():
    image = torch.rand(1, 3, 32, 32)
    output = PoorCamera((0.5, 0.5), noise=0, compression=0, probability=1)(image)
    small = F.interpolate(image, 16, mode="bilinear", antialias=True)
    expected = F.interpolate(small, 32, mode="bilinear")
    assert_close(output[..., :-1, :-1], expected[..., :-1, :-1], atol=1e-3, rtol=0)


def test_compression_quantises_block_dct():
    grey = torch.rand(8, 16, generator=torch.Generator().manual_seed(0))
    output = simulate_jpeg(grey.expand(1, 3, -1, -1), torch.full((1, 1, 1, 1), 0.1))
    steps = 0.1 * (1 + 0.6 * np.add.outer(range(8), range(8)))
    expected = cv2.idct(np.round(cv2.dct(grey[:, 8:].double().numpy()) / steps) * steps)
    assert output[0, 1, :, 8:].numpy() == pytest.approx(expected, abs=1e-5)


def test_recipe_crop_margin_applies_to_own_data_protocols():
    def get_margin(protocol):
        return load_config(DEFAULT, protocol=protocol).protocol.crop.margin

    Path("mine.py").write_text(
        "_base_ = 'fastk::_base_/protocols/own_data.py'\nprotocol = dict(crop=dict(margin=0.1))"
    )
    assert get_margin("own_leave_domain") == get_margin(None) != get_margin("ocim_leave_o")
    assert get_margin("mine.py") == 0.1


def parse_samples(*cells):
    """Each cell has four characters: the label (l or s), domain, subject and video."""
    return [
        Sample(Path(f"{i}.png"), live == "l", "", domain, subject, video)
        for i, (live, domain, subject, video) in enumerate(cells)
    ]


@pytest.mark.parametrize(
    ("cells", "kind", "field"),
    [
        ("la11 sa11 lb22 sb22 lc13 sc44", "domains", "domain"),
        ("la11 sa11 la22 sb22 lb33 sb34", "subjects", "subject"),
        ("la11 la22 sb13 sb24 lc15", "subjects", "subject"),  # one domain has every spoof
        ("la11 la11 la12 sa13 sa14", "clips", "video"),
    ],
)
def test_folds_use_coarsest_grouping_with_both_classes(cells, kind, field):
    samples = parse_samples(*cells.split())
    folds, actual_kind = assign_folds(samples, 2)
    assert (actual_kind, {*folds}) == (kind, {0, 1})
    groups = [getattr(sample, field) for sample in samples]
    assert len({*zip(groups, folds, strict=True)}) == len({*groups})
    assert len({*zip((s.live for s in samples), folds, strict=True)}) == 4


def test_cross_validation_rejects_single_clip_class():
    with pytest.raises(UserError, match="at least two subjects"):
        assign_folds(parse_samples("la11", "la12", "sa13", "sa13"), 8)


def test_out_of_fold_scores_match_leave_one_domain_out_run(captures):
    runner = train_recipe(captures, "all", {"protocol.target": None})
    assert read_results("all")["kind"] == "trained"
    assert read_results("all")["validation_kind"] == "3-fold cross-validation over domains"
    assert (
        read_results("all")["data"]["train"]["files"]
        == len(read_scores_by_path("all", "validation"))
        == 48
    )
    plain = {"cross_validation": None, "protocol.validation": None}
    options = plain | {"protocol.target": None}

    def train_on_domains(name, options, domains):
        other = build_tiny_runner(captures, name, FAST_OPTIONS | options, DEFAULT)
        train = [sample for sample in runner.data["train"].samples if sample.domain in domains]
        other.data["train"] = other.experiment.prepare_splits({"train": train})["train"]
        return other.train()

    train_on_domains("c", plain, "ab")
    left_out = read_scores_by_path("c", "target")
    assert {
        path: read_scores_by_path("all", "validation")[path] for path in left_out
    } == pytest.approx(left_out, abs=1e-5)
    assert_close(runner.model.state_dict(), train_on_domains("plain", options, "abc").state_dict())
    values = read_scores_by_path("all", "validation")
    accepted = [
        ("live" in Path(p).parts, v >= read_results("all")["threshold"]) for p, v in values.items()
    ]
    assert accepted.count((True, False)) == accepted.count((False, True))


@pytest.mark.parametrize("config", [DEFAULT, TINY])
def test_target_affects_neither_weights_nor_threshold(captures, config):
    changed = shutil.copytree(captures, Path("changed"))
    rng = np.random.default_rng(1)
    for path in changed.glob("c/*/*/*.png"):
        write_image(path, draw_image("live" not in path.parts, rng))
    options = {"cross_validation": 2}
    first = train_recipe(captures, "first", options, config)
    second = train_recipe(changed, "second", options, config)
    assert_close(first.model.state_dict(), second.model.state_dict(), atol=0, rtol=0)
    assert read_results("first")["threshold"] == read_results("second")["threshold"] != 0
    assert read_results("first")["targets"] != read_results("second")["targets"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.losses.more": dict(type="CrossEntropyLoss")}, "step.type=GradientStep"),
        ({"train_cfg.stages.main.trainable": ["*"]}, "step.type=GradientStep"),
        ({"train_cfg.optimizer.weight_decay": 0}, "weight_decay above 0"),
        ({"cross_validation": 1}, "number of folds"),
        ({"model.backbone.blocks": []}, "at least one block"),
        ({"limits.too_dark": "low"}, "takes a number"),
        ({"limits": dict(too_drak=1, too_close=1, low_resolution=1)}, "Did you mean 'too_dark'"),
    ],
)
def test_invalid_recipe_error_names_cause(captures, overrides, message):
    with pytest.raises(UserError, match=message):
        train_recipe(captures, "run", overrides, TINY)


def test_ccpe_without_captioner_captions_only_training_data(captures):
    BrightnessCaptioner.described = 0
    options = {"train_cfg.stages.main.steps": 30, "train_cfg.optimizer.lr": 3e-3}
    runner = train_recipe(captures, "run", options | {"train_cfg.val_interval": 30}, NO_CAPTIONER)
    assert BrightnessCaptioner.described == len(runner.data["train"].crops)
    loader = build_loader(runner.data["train"], FeatureCache(runner.model))
    batch = loader.create_reader(np.arange(8)[None])(0)
    text = runner.model(replace(batch, labels=torch.ones(8))).text
    assert F.cosine_similarity(text["inherent"], text["caption"]).min() > 0.8

    saved = SavedRun("run", {"captioner": None})
    assert (
        evaluate_model(saved).metrics["auc"]
        == read_results("run")["targets"]["c"]["source_selected"]["auc"]
    )
