"""Runs every method, and every feature of a backbone, on a small model of each family."""

import re
from copy import deepcopy
from functools import cache

import onnxruntime
import open_clip
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import Normalize

from fastk.batching.feature_cache import FeatureCache
from fastk.config.loading import load_config
from fastk.engine.runner import FASRunner
from fastk.errors import UserError
from fastk.export.tracing import write_graph
from fastk.models.adapters import LoRA
from fastk.models.embedding_space import require_shared_embedding_space
from fastk.models.fas_model import FASModel
from fastk.profiling.complexity import measure_complexity
from fastk.registry import BACKBONES
from fastk.runs.saved_run import SavedRun
from fastk.structures import Batch, Prompt
from support.backbone_families import perturb_weights, write_families
from support.paths import TESTS_DIRECTORY
from support.training import (
    METHODS,
    build_loader,
    build_tiny_batch,
    get_tiny_overrides,
)

# The families in each column of the manual's table.
COLUMNS = {
    "ViT with text": [
        *("open_clip_vit", "open_clip_siglip", "open_clip_eva"),
        *("transformers_clip", "transformers_siglip"),
    ],
    "ViT": [
        *("timm_vit", "timm_eva"),
        *("transformers_vit", "transformers_dinov2", "transformers_dinov3_vit"),
    ],
    "CLIP ResNet": ["open_clip_resnet"],
    "timm ResNet": ["timm_resnet"],
    "One block": ["timm_other"],
}
VIT_FAMILIES = COLUMNS["ViT with text"] + COLUMNS["ViT"]
REFUSALS = {
    "No text": "Prompts need a text encoder",
    "No tokens": "needs a ViT: this backbone has no tokens",
    "No maps": "needs feature maps",
}


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return write_families(tmp_path_factory.mktemp("families"))


@cache
def read_compatibility_table():
    """Returns the manual's cell for each pair of a method's directory and a family."""
    page = (TESTS_DIRECTORY.parent / "docs/how-to/backbones.md").read_text()
    (table,) = re.findall(r"^\| Methods \|.*\n(?:\|.*\n)+", page, re.MULTILINE)
    header, _, *rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
    return {
        (method, family): cell
        for methods, *cells in rows
        for method in re.findall(r"`(\w+)`", methods)
        for column, cell in zip(header[1:], cells, strict=True)
        for family in COLUMNS[column]
    }


@cache
def load_model_config(config):
    return load_config(config, get_tiny_overrides(config)).model


def build_method(config, backbone):
    torch.manual_seed(0)
    model_config = {**load_model_config(config)}
    if backbone["type"] != "TimmModel":
        backbone = backbone | {"projected": model_config["backbone"].get("projected", True)}
    model_config["backbone"] = backbone
    model = FASModel(**model_config)
    require_shared_embedding_space(model, model_config)
    return model


@pytest.mark.parametrize("config", METHODS)
def test_method_trains_or_is_refused_as_documented(families, config):
    for family, backbone in families.items():
        cell = read_compatibility_table()[config.split("/")[0], family]
        if cell != "Yes":
            with pytest.raises(UserError, match=REFUSALS[cell]):
                build_method(config, backbone)
            continue
        model = build_method(config, backbone).train()
        batch = build_tiny_batch(model, views=3)
        sum(model.loss(model(batch), batch).values()).backward()
        components = {"block": model.backbone.blocks[0], **model.adapters, **model.prompts}
        for name, component in components.items():
            gradients = [p.grad for p in component.parameters() if p.grad is not None]
            if list(component.parameters()):
                assert 0 < torch.nn.utils.get_total_norm(gradients) < torch.inf, (family, name)


@pytest.mark.parametrize("family", VIT_FAMILIES)
def test_lora_equals_updated_query_and_value_weights(families, family):
    torch.manual_seed(0)
    backbone = BACKBONES.build(families[family]).eval()
    merged = deepcopy(backbone)
    lora = perturb_weights(LoRA(backbone, rank=2, alpha=4.0, blocks=[1]))
    weights = dict(merged.blocks[1].named_parameters())
    for layer in lora.layers:
        for letter in layer.down:
            (name,) = filter(
                re.compile(rf"(qkv\.|in_proj_|\b{letter}_proj\.)weight").search, weights
            )
            rows = slice(0, 48) if letter == "q" else slice(-48, None)
            weights[name].data[rows] += 2 * layer.up[letter] @ layer.down[letter]
    images = torch.rand(2, 3, 32, 32)
    assert sorted(letter for layer in lora.layers for letter in layer.down) == ["q", "v"]
    assert_close(backbone(images), merged(images))


@pytest.mark.parametrize("family", VIT_FAMILIES)
def test_adapter_sites_cover_both_residual_branches(families, family):
    class ZeroOutput(torch.nn.Module):
        def forward(self, x):
            return 0 * x

    for sites in ("branches", "sublayers"):
        backbone = perturb_weights(BACKBONES.build(families[family]))
        for name in getattr(backbone, sites):
            backbone.attach(ZeroOutput(), 1, name)
        tokens = backbone(torch.rand(2, 3, 32, 32), stop=2)
        assert torch.equal(backbone(tokens, start=2, stop=3), tokens)
        with backbone.bypass_adapters():
            assert not torch.allclose(backbone(tokens, start=2, stop=3), tokens)


@pytest.mark.parametrize("family", ["open_clip_siglip", "open_clip_eva", "open_clip_resnet"])
def test_open_clip_features_match_open_clip_at_native_and_other_size(families, family):
    name = families[family]["name"]
    save_file(perturb_weights(open_clip.create_model(name)).state_dict(), "weights.safetensors")
    config = families[family] | dict(pretrained="weights.safetensors")
    for input_size in (None, 96):
        reference = open_clip.create_model(name, config["pretrained"], force_image_size=input_size)
        backbone = BACKBONES.build(config | dict(input_size=input_size)).eval()
        images = torch.rand(2, 3, *[input_size or backbone.input_size] * 2)
        normalize = Normalize(*map(reference.visual.preprocess_cfg.get, ("mean", "std")))
        assert_close(backbone(images), reference.eval().encode_image(normalize(images)))
        assert backbone.input_size == images.shape[-1]
    sentences = ["a photo of a Live face.", "a man"]
    encoder = backbone.create_text_encoder()
    expected = reference.encode_text(open_clip.get_tokenizer(name)(sentences))
    assert_close(encoder(Prompt(encoder.tokenize(sentences))), expected)


@pytest.mark.parametrize("family", ["timm_eva", "transformers_dinov3_vit"])
def test_flops_equal_torch_count(families, family):
    config = load_config("vit/frozen", {"model.backbone": families[family]})
    model = FASModel(**config.model).eval()
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(torch.rand(1, 3, 32, 32))
    assert measure_complexity(config).gflops * 1e9 == pytest.approx(counter.get_total_flops())


@pytest.mark.parametrize(
    ("config", "family"),
    [
        ("ccpe/demo", "transformers_siglip"),
        ("backbones/transformers_siglip2", "open_clip_resnet"),
        ("backbones/transformers_dinov2", "transformers_dinov3_vit"),
        ("foundpad/demo", "timm_eva"),
    ],
)
def test_cached_run_reloads_and_exports_with_uncached_scores(
    captures, families, config, family, tmp_path
):
    overrides = {
        key: value
        for key, value in get_tiny_overrides(config).items()
        if not key.startswith("model.backbone.")
    }
    overrides |= {"model.backbone": families[family], "work_dir": "run", "protocol.target": "c"}
    dataset = dict(type="folder", root=str(captures))
    runner = FASRunner.from_cfg(load_config(config, overrides, dataset=dataset))
    model = runner.train().eval()
    target = runner.data["target"]
    crops = torch.stack([torch.from_numpy(crop.image) for crop in target.crops])
    with torch.no_grad():
        # One at a time, so that each caption has a different amount of padding than in the cache.
        captions = target.captions or [""] * len(crops)
        logits = torch.cat(
            [
                model(crop.permute(2, 0, 1)[None] / 255, [caption])
                for crop, caption in zip(crops, captions, strict=True)
            ]
        )
    expected = logits[:, 1] - logits[:, 0]
    tolerance = dict(atol=min(1e-4, float(expected.std()) / 20), rtol=0)

    run = SavedRun("run", {"device": "cpu"})
    feature_cache = FeatureCache(run.model)
    assert feature_cache.depth >= 2
    assert_close(build_loader(target, feature_cache).compute_scores(), expected, **tolerance)

    write_graph(run, tmp_path / "model.onnx")
    feed = {"crops": crops.numpy()}
    if run.reads_captions:
        encoder = model.text_encoder
        feed["captions"] = encoder.tokenizer(target.captions, encoder.context_length).numpy()
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    assert_close(torch.from_numpy(scores), expected, **tolerance)


def test_text_encoder_comes_from_another_backbone(families):
    model_config = {**load_model_config("coop/ocim_leave_o")}
    model_config |= dict(
        backbone=families["timm_eva"], text_encoder=families["transformers_siglip"]
    )
    model = FASModel(**model_config)
    assert model.text_encoder.tokenizer.name == families["transformers_siglip"]["name"]
    with pytest.raises(UserError, match="not in the text encoder's embedding space"):
        require_shared_embedding_space(model, model_config)


@pytest.mark.parametrize("family", ["open_clip_siglip", "timm_eva", "transformers_clip"])
def test_slot_head_reads_exactly_the_patch_tokens(families, family):
    model_config = {**load_model_config("mvp_fas/ocim_leave_o")}
    model_config |= dict(backbone=families[family], text_encoder=families["transformers_siglip"])
    features = FASModel(**model_config)(Batch(torch.rand(1, 2, 3, 32, 32)))
    assert features.made["patches"].shape[1] == (32 // 8) ** 2
