"""Compares each backbone with the forward pass of the library that it comes from."""

import open_clip
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close
from torchvision.transforms import Normalize

from fastk.errors import UserError
from fastk.models.backbones import OpenClipViT, TimmModel
from fastk.models.clip import load_clip
from fastk.registry import BACKBONES
from fastk.runs.migrations import migrate_config
from fastk.structures import Prompt
from support.backbone_families import perturb_weights
from support.training import TINY_CLIP

TINY_VIT = dict(patch_size=8, embed_dim=48, num_heads=3, depth=2)
IMAGENET_NORMALIZE = Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
TIMM_IN_MMPRETRAIN = dict(type="mmpretrain.TIMMBackbone", model_name="resnet18")
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def save_weights(model, name="weights.safetensors"):
    save_file({key: value.contiguous() for key, value in model.state_dict().items()}, name)
    return name


def assert_features_match(backbone, expected, images=IMAGES, tolerance=1e-4):
    backbone.eval()
    assert backbone.width == expected.shape[1]
    for pooled_only in (False, True):
        backbone.pooled_only = pooled_only
        for depth in range(len(backbone.segments) + 1):
            pooled = backbone(backbone(images, stop=depth), start=depth)
            assert_close(pooled, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("name", "sizes", "blocks"),
    [
        ("vit_base_patch16_224.orig_in21k_ft_in1k", TINY_VIT, 2),
        ("vit_small_patch14_reg4_dinov2.lvd142m", TINY_VIT, 2),
        ("vit_base_patch16_siglip_224.webli", TINY_VIT, 2),
        ("vit_base_patch16_224.mae", TINY_VIT, 2),
        ("vit_small_patch16_dinov3.lvd1689m", TINY_VIT, 2),
        ("eva02_tiny_patch14_224.mim_in22k", TINY_VIT, 2),
        ("vit_small_patch16_rope_mixed_224", TINY_VIT, 2),
        ("deit_tiny_distilled_patch16_224", TINY_VIT, 2),
        ("beit_base_patch16_224", TINY_VIT, 2),
        ("vit_srelpos_small_patch16_224", TINY_VIT, 2),
        ("naflexvit_base_patch16_siglip", TINY_VIT, 2),
        ("resnet18.tv_in1k", dict(channels=[8, 8, 8, 8]), 4),
        ("mobilenetv3_small_050.lamb_in1k", {}, 1),
        ("test_convnext.r160_in1k", {}, 1),
    ],
)
def test_timm_backbone_matches_timm(name, sizes, blocks):
    options = sizes | ({"img_size": 32} if sizes is TINY_VIT else {})
    reference = perturb_weights(timm.create_model(name, num_classes=7, **options))
    backbone = TimmModel(name, save_weights(reference), 32, sizes)
    data = timm.data.resolve_model_data_config(reference)
    features = reference.forward_features(Normalize(data["mean"], data["std"])(IMAGES))
    assert_features_match(backbone, reference.forward_head(features, pre_logits=True))
    assert len(backbone.blocks) == blocks
    parameters = [p for segment in backbone.segments for p in segment.parameters()]
    reference.reset_classifier(0)
    assert sum(p.numel() for p in parameters) == sum(p.numel() for p in reference.parameters())


@pytest.mark.parametrize(
    ("kind", "name", "normalize"),
    [
        ("ViT", "vit_base_patch16_224.orig_in21k_ft_in1k", Normalize(0.5, 0.5)),
        ("Dinov2", "vit_small_patch14_dinov2.lvd142m", IMAGENET_NORMALIZE),
    ],
)
def test_transformers_checkpoint_matches_transformers(kind, name, normalize):
    sizes = dict(hidden_size=48, num_hidden_layers=2, num_attention_heads=3, intermediate_size=192)
    config = getattr(transformers, f"{kind}Config")(
        image_size=32, patch_size=8, layer_norm_eps=1e-6, **sizes
    )
    reference = perturb_weights(getattr(transformers, f"{kind}Model")(config))
    reference.save_pretrained("checkpoint")
    expected = reference(normalize(IMAGES)).last_hidden_state[:, 0]
    assert_features_match(TimmModel(name, "checkpoint", 32, TINY_VIT), expected)


def test_random_blocks_ignore_pretrained_weights():
    sizes = dict(channels=[8, 8, 8, 8])
    reference = perturb_weights(timm.create_model("resnet18", **sizes))
    backbone = TimmModel("resnet18", save_weights(reference), 32, sizes, random_blocks=[3])
    assert torch.equal(backbone.blocks[2][0].conv1.weight, reference.layer3[0].conv1.weight)
    assert not torch.equal(backbone.blocks[3][0].conv1.weight, reference.layer4[0].conv1.weight)


@pytest.mark.parametrize("change", [dict(depth=3), dict(depth=1), dict(embed_dim=24)])
def test_mismatched_timm_weights_raise(change):
    name = "vit_base_patch16_224"
    file = save_weights(timm.create_model(name, img_size=32, **TINY_VIT))
    with pytest.raises(UserError, match="do not fit"):
        TimmModel(name, file, 32, TINY_VIT | change)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dict(type="TimmModel", name="resnet81"), "Did you mean 'resnet18'"),
        (dict(type="TimmModel", name="resnet18.tv_in1"), "Did you mean 'resnet18.tv_in1k'"),
        (dict(type="TimmModel", name="hf-hub:some/model"), "timm has no model"),
        (
            dict(type="TimmModel", name="resnet18", architecture=dict(checkpoint_path="x")),
            "numbers",
        ),
        (dict(type="TimmModel", name="resnet18", pretrained="./missing.pth"), "could not be read"),
        (
            dict(type="TimmModel", name="facebook/dinov2-small"),
            "use the backbone TransformersModel",
        ),
        (dict(type="Transformers"), "No backbone is named .* Did you mean 'TransformersModel'"),
        (dict(type="OpenClipViT", name="RN50", input_size=100), "need a multiple of 32"),
        (dict(type="OpenClipViT", name="ViT-B-16", input_size=8), "at least the patch size, 16"),
        (dict(type="TimmModel", name="test_vit", input_size=8), "at least 16"),
        (dict(type="TimmModel", name="resnet18", input_size=[64, 64]), "a whole number of pixels"),
        (dict(type="MiniFASNet", variant="V2", input_size=0), "at least 16"),
        (dict(type="mmpretrain.Resnet"), "Did you mean 'ResNet'"),
        (dict(type="mmpretrain.ResNet", depht=18), "depht"),
        (dict(type="mmpretrain.ResNet", depth=18, init_cfg={}), "`pretrained`"),
        (
            dict(type="mmpretrain.ResNet", depth=18, norm_cfg=dict(type="os.getcwd")),
            "expected a layer",
        ),
        (dict(TIMM_IN_MMPRETRAIN, norm_layer="os.getcwd"), "expected a layer"),
        (dict(TIMM_IN_MMPRETRAIN, cache_dir="cache"), "cache_dir='cache'; expected no path"),
        (dict(TIMM_IN_MMPRETRAIN, checkpoint_path="a.pth"), "expected no path"),
        (dict(TIMM_IN_MMPRETRAIN, model_name="local-dir:model"), "expected no path"),
    ],
)
def test_invalid_backbone_config_raises(config, message):
    with pytest.raises(UserError, match=message):
        BACKBONES.build({"pretrained": None} | config)


@pytest.mark.parametrize("name", ["ViT-L-14-CLIPA", "coca_ViT-B-32"])
def test_open_clip_pooling_variants_match_open_clip(name):
    sizes = TINY_CLIP if "CLIPA" in name else dict(vision_cfg=TINY_CLIP["vision_cfg"])
    reference = perturb_weights(load_clip(name, None, sizes)[0])
    backbone = OpenClipViT(name, save_weights(reference), sizes)
    normalize = Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    assert_features_match(backbone, reference.encode_image(normalize(IMAGES), normalize=False))
    if "coca" in name:
        with pytest.raises(UserError, match=r"with CLIP's architecture .* differs in embed_cls"):
            backbone.create_text_encoder()


def test_open_clip_timm_tower_matches_open_clip():
    torch.manual_seed(0)
    sizes = dict(embed_dim=24, text_cfg=TINY_CLIP["text_cfg"])
    reference = load_clip("vit_medium_patch16_gap_256", None, sizes)[0].eval()
    backbone = OpenClipViT("vit_medium_patch16_gap_256", save_weights(reference), sizes)
    images = torch.rand(1, 3, 256, 256)
    normalize = Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    assert_close(backbone.eval()(images), reference.encode_image(normalize(images)))
    encoder = backbone.create_text_encoder()
    expected = reference.encode_text(open_clip.tokenize(["a face"]))
    assert_close(encoder(Prompt(encoder.tokenize(["a face"]))), expected)


def test_open_clip_input_size_matches_open_clip():
    file = save_weights(perturb_weights(open_clip.CLIP(**TINY_CLIP)))
    vision_config = TINY_CLIP["vision_cfg"] | dict(image_size=48)
    reference = open_clip.CLIP(**TINY_CLIP | dict(vision_cfg=vision_config)).eval()
    open_clip.load_checkpoint(reference, file)
    images = torch.rand(2, 3, 48, 48)
    normalize = Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    backbone = OpenClipViT("ViT-B-16", file, TINY_CLIP, input_size=48)
    assert_features_match(backbone, reference.encode_image(normalize(images)), images)


@pytest.mark.parametrize(
    "config",
    [
        dict(type="MiniFASNet", variant="V2", pretrained=None),
        dict(
            type="PooledBlocks",
            source=dict(
                type="OpenClipViT", name="ViT-B-16", pretrained=None, architecture=TINY_CLIP
            ),
            blocks=[1],
            shrink=2,
        ),
    ],
)
def test_input_size_keeps_feature_width(config):
    backbone = BACKBONES.build(config | dict(input_size=112)).eval()
    assert backbone.input_size == 112
    assert backbone(torch.rand(2, 3, 112, 112)).shape == (2, BACKBONES.build(config).width)


def test_weights_stored_as_one_block_still_load():
    name = "eva02_tiny_patch14_224"
    reference = perturb_weights(timm.create_model(name, num_classes=0, img_size=32, **TINY_VIT))
    backbone = TimmModel(name, None, 32, TINY_VIT)
    state = reference.state_dict(prefix="backbone.blocks.0.")
    state |= {"backbone.mean": torch.zeros(3, 1, 1), "backbone.std": torch.ones(3, 1, 1)}
    torch.nn.ModuleDict({"backbone": backbone}).load_state_dict(state)
    assert_features_match(backbone, reference(IMAGES))


def test_unprojected_clip_matches_open_clip():
    reference = perturb_weights(open_clip.CLIP(**TINY_CLIP))
    backbone = OpenClipViT("ViT-B-16", save_weights(reference), TINY_CLIP, projected=False)
    reference.visual.proj = None
    normalize = Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    assert_features_match(backbone, reference.encode_image(normalize(IMAGES)))


def test_mmpretrain_resnet_loads_classifier_checkpoint():
    reference = perturb_weights(timm.create_model("resnet18", num_classes=0))
    state = {f"backbone.{name}": value for name, value in reference.state_dict().items()}
    torch.save({"meta": {}, "state_dict": state | {"head.fc.bias": torch.zeros(2)}}, "model.pth")
    config = dict(type="mmpretrain.ResNet", depth=18, pretrained="model.pth", input_size=32)
    assert_features_match(
        BACKBONES.build(config), reference(IMAGENET_NORMALIZE(IMAGES)), tolerance=1e-3
    )
    with pytest.raises(UserError, match="do not fit"):
        BACKBONES.build(config | {"depth": 34})


def test_mmpretrain_refuses_a_registered_function_as_a_layer(monkeypatch):
    from mmpretrain.registry import MODELS

    def load_pretrained_model(**options):
        raise AssertionError("The function was called.")

    # mmpretrain registers such a function if its multimodal requirements are installed.
    load_pretrained_model.__module__ = "mmpretrain.models.utils.huggingface"
    monkeypatch.setitem(MODELS.module_dict, "AutoModelForCausalLM", load_pretrained_model)
    options = dict(arch="atto", act_cfg=dict(type="AutoModelForCausalLM"), pretrained=None)
    with pytest.raises(UserError, match="expected a layer"):
        BACKBONES.build(dict(type="mmpretrain.ConvNeXt", **options))


def test_mmpretrain_transformer_output_is_pooled():
    arch = dict(embed_dims=16, num_layers=1, num_heads=2, feedforward_channels=32)
    config = dict(type="mmpretrain.VisionTransformer", arch=arch, img_size=32, out_type="raw")
    backbone = BACKBONES.build(config | dict(pretrained=None, input_size=32))
    assert backbone(IMAGES).shape == (2, backbone.width) == (2, 16)


def test_format_2_timm_file_options_are_dropped():
    files = dict(
        checkpoint_path="absent.pth", cache_dir="cache", pretrained_cfg_overlay={"file": "a"}
    )
    backbone = TIMM_IN_MMPRETRAIN | {"pretrained": None}
    config = migrate_config({"model": {"backbone": backbone | files}}, {"format": 2})
    expected = BACKBONES.build(backbone).eval()
    actual = BACKBONES.build(config["model"]["backbone"]).eval()
    actual.load_state_dict(expected.state_dict())
    assert torch.equal(actual(IMAGES), expected(IMAGES))
