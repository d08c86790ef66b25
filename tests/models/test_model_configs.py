"""Built-in configs train the intended parameters, on any backbone that they accept."""

import re
from pathlib import Path

import pytest
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch.testing import assert_close

from fastk.config.loading import SHIPPED_CONFIG_DIRECTORY, load_config
from fastk.engine.experiment import Experiment
from fastk.errors import UserError
from fastk.models.clip import load_clip
from fastk.runs.saved_run import SavedRun
from fastk.sweeps.definition import list_shipped_sweeps, load_sweep
from support.training import (
    TINY_CLIP,
    build_tiny_model,
    build_tiny_runner,
    get_tiny_backbone_overrides,
    get_tiny_overrides,
)

CLIP = dict(name="ViT-B-16-quickgelu", pretrained=None, architecture=TINY_CLIP)
RESNET = dict(type="TimmModel", name="resnet18", pretrained=None, input_size=32)
RESNET["architecture"] = dict(channels=[8, 8, 16, TINY_CLIP["embed_dim"]])
RESNET_WITH_CLIP_TEXT = {"model.backbone": RESNET, "model.text_encoder": CLIP}
COOP = "coop/ocim_leave_o"


def get_trainable_blocks(model):
    blocks = enumerate(model.backbone.blocks)
    return [index for index, block in blocks if any(p.requires_grad for p in block.parameters())]


def build_model(name, overrides):
    return Experiment(load_config(name, overrides).to_dict()).model


@pytest.mark.parametrize("depth", [6, 12, 24])
@pytest.mark.parametrize(("name", "count"), [("last_four", 4), ("last_eight", 8), ("demo", 1)])
def test_last_blocks_are_trained_at_any_depth(name, count, depth):
    overrides = get_tiny_backbone_overrides(f"vit/{name}") | {
        "model.backbone.architecture.depth": depth
    }
    assert get_trainable_blocks(build_model(f"vit/{name}", overrides)) == [*range(depth)][-count:]


def test_builtin_configs_index_blocks_from_the_end():
    files = [*SHIPPED_CONFIG_DIRECTORY.rglob("*.py"), *SHIPPED_CONFIG_DIRECTORY.rglob("*.yaml")]
    assert not [file for file in files if re.search(r"blocks\.[\d\[]", file.read_text())]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("-1", [2]), ("-2.mlp", [1]), ("-2:", [1, 2]), (":-1", [0, 1]), ("1:2.*.bias", [1])],
)
def test_trainable_accepts_negative_indices_and_slices(pattern, expected):
    model = build_tiny_model(config="vit/frozen")
    model.set_trainable([f"backbone.blocks.{pattern}"])
    assert get_trainable_blocks(model) == expected


def test_trainable_rejects_out_of_range_index():
    with pytest.raises(UserError, match=r"no 'backbone\.blocks\.-4'"):
        build_tiny_model(config="vit/frozen").set_trainable(["backbone.blocks.-4"])


@pytest.mark.parametrize("name", [COOP, "clip/zero_shot", "cocoop/frozen", "flip_mcl/ocim_leave_o"])
def test_unrelated_encoders_of_equal_width_are_rejected(name):
    with pytest.raises(UserError, match=r"resnet18 is not in the text encoder's embedding space"):
        build_model(name, RESNET_WITH_CLIP_TEXT)


def test_text_encoder_must_share_clip_weights():
    for name in ("first.pt", "second.pt"):
        torch.save(load_clip(**CLIP)[0].state_dict(), name)
    overrides = {"model.backbone": dict(CLIP, type="OpenClipViT", pretrained="first.pt")}
    build_model(COOP, overrides | {"model.text_encoder": CLIP | {"pretrained": "first.pt"}})
    with pytest.raises(UserError, match="embedding space"):
        build_model(COOP, overrides | {"model.text_encoder": CLIP | {"pretrained": "second.pt"}})


def test_unprojected_clip_of_equal_width_is_rejected():
    backbone = dict(CLIP, type="OpenClipViT", projected=False)
    backbone["architecture"] = TINY_CLIP | {"embed_dim": TINY_CLIP["vision_cfg"]["width"]}
    with pytest.raises(UserError, match="embedding space"):
        build_model(COOP, {"model.backbone": backbone})


def test_projection_between_encoders_must_be_trained(captures):
    overrides = RESNET_WITH_CLIP_TEXT | {"model.head.projection": True}
    with pytest.raises(UserError, match="would stay random"):
        build_model(COOP, overrides | {"train_cfg.stages.main.trainable": ["prompts"]})
    with pytest.raises(UserError, match="would stay random"):
        build_model("clip/zero_shot", overrides)
    overrides |= {f"model.backbone.{key}": RESNET[key] for key in ("architecture", "pretrained")}
    overrides["train_cfg.stages.main.trainable"] = ["prompts", "head"]
    runner = build_tiny_runner(captures, "run", overrides, COOP)
    initial = runner.model.head.projection.weight.clone()
    runner.train()
    assert not torch.equal(SavedRun("run").model.head.projection.weight, initial)


def test_released_vitaf_head_stage_bypasses_adapters(captures):
    name = "vitaf/released"
    architecture = get_tiny_overrides(name)["model.backbone.architecture"]
    reference = timm.create_model("vit_base_patch16_224", img_size=32, **architecture).eval()
    torch.save(reference.state_dict(), "vit.pth")
    reference.reset_classifier(0)
    runner = build_tiny_runner(captures, "run", {"model.backbone.pretrained": "vit.pth"}, name)
    mean, std = torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])[..., None, None]
    is_plain_by_step = []

    def compare_with_reference(model, inputs, features):
        if model.training:
            expected = reference((inputs[0].images[0] - mean) / std)
            is_plain_by_step.append(torch.allclose(features.image, expected, atol=1e-4))

    runner.model.register_forward_hook(compare_with_reference)
    trained = runner.train()
    assert is_plain_by_step == [True] * 2 + [False] * 6
    images = torch.rand(2, 3, 32, 32)
    assert_close(SavedRun("run").model(images), trained(images))


def test_bypassed_adapters_cannot_be_trainable():
    overrides = get_tiny_backbone_overrides("vitaf/single") | {
        "train_cfg.stages.main.bypass_adapters": True
    }
    with pytest.raises(UserError, match="is trainable"):
        build_model("vitaf/single", overrides)


def test_builtin_sweeps_train_on_all_wcs_sources():
    jobs = (
        job for name in list_shipped_sweeps() for job in load_sweep(name).create_jobs(Path(name))
    )
    wcs_jobs = [job for job in jobs if "wcs" in (job.protocol or job.config)]
    assert wcs_jobs
    assert not [job.directory for job in wcs_jobs if job.overrides.get("protocol.validation", 0.2)]
