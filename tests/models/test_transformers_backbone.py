"""Compares TransformersModel and its text encoder with transformers' own forward passes."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from einops import rearrange
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torchvision.transforms import Normalize

from fastk.errors import UserError
from fastk.models.backbones import TransformersModel
from fastk.models.backbones.transformers_segments import VIT_LAYOUTS
from fastk.models.initialization import IS_RESTORING_WEIGHTS
from fastk.structures import Prompt
from support.backbone_families import (
    CONTEXT_LENGTH,
    MEAN,
    STD,
    TEXT_MODEL_TYPES,
    TINY_VISION,
    write_checkpoint,
)

CHECKPOINT = Path("checkpoint")
SENTENCES = ["a photo of a live face.", "a man", "", " ".join(["very"] * 100)]
CONFIG_OPTIONS = {
    "beit": dict(use_relative_position_bias=True, use_shared_relative_position_bias=True),
    "dinov3_vit": dict(num_register_tokens=4),
    "siglip2_vision_model": dict(num_patches=16),
    "vit_mae": dict(mask_ratio=0.0),
}


def create_images(size):
    return torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))


def compute_reference_features(model, images):
    model_type = model.config.model_type
    encode = getattr(model, "get_image_features", model)
    if model_type.startswith("siglip2"):
        patches = rearrange(images, "b c (h p) (w q) -> b (h w) (p q c)", p=8, q=8)
        shapes = torch.full((2, 2), images.shape[-1] // 8)
        return encode(patches, torch.ones(patches.shape[:2]), shapes).pooler_output
    if model_type.startswith("dino"):
        return encode(images).pooler_output
    output = encode(images, interpolate_pos_encoding=True)
    if model_type == "ijepa":
        return output.last_hidden_state.mean(dim=1)
    if model_type.startswith(("vit", "deit")):  # the input of their classifiers
        return output.last_hidden_state[:, 0]
    return output.pooler_output


@pytest.mark.parametrize("model_type", VIT_LAYOUTS)
def test_vit_matches_transformers_at_native_and_other_size(model_type):
    reference = write_checkpoint(CHECKPOINT, model_type, **CONFIG_OPTIONS.get(model_type, {}))
    for input_size in (None, 48):
        backbone = TransformersModel(str(CHECKPOINT), input_size=input_size).eval()
        images = create_images(input_size or 32)
        expected = compute_reference_features(reference, Normalize(MEAN, STD)(images))
        assert (backbone.input_size, backbone.width) == (images.shape[-1], expected.shape[1])
        assert_close(backbone(backbone(images, stop=2), start=2), expected, atol=1e-5, rtol=1e-4)
        patch_count = (backbone.input_size // 8) ** 2
        assert backbone.block_shape(2) == (backbone.prefix_token_count + patch_count, 48)


@pytest.mark.parametrize("model_type", VIT_LAYOUTS)
def test_vit_without_initialisation_is_restored_by_its_state_dict(model_type):
    write_checkpoint(CHECKPOINT, model_type, **CONFIG_OPTIONS.get(model_type, {}))
    expected = TransformersModel(str(CHECKPOINT), input_size=48).eval()
    with IS_RESTORING_WEIGHTS.set(True):
        actual = TransformersModel(str(CHECKPOINT), None, 48).eval()
    actual.load_state_dict(expected.state_dict())
    assert_close(actual(create_images(48)), expected(create_images(48)))


def test_convolutional_model_is_one_block():
    sizes = dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    reference = write_checkpoint(CHECKPOINT, "resnet", **sizes)
    backbone = TransformersModel(str(CHECKPOINT), input_size=40).eval()
    images = create_images(40)
    assert_close(backbone(images), reference(Normalize(MEAN, STD)(images)).pooler_output[..., 0, 0])
    assert (len(backbone.blocks), backbone.width) == (1, 16)


def test_classifier_checkpoint_gives_classifier_input():
    write_checkpoint(CHECKPOINT, "vit")
    reference = transformers.ViTForImageClassification(transformers.ViTConfig(**TINY_VISION)).eval()
    reference.save_pretrained("classifier")
    backbone = TransformersModel(str(CHECKPOINT), pretrained="classifier").eval()
    images = create_images(32)
    expected = reference(Normalize(MEAN, STD)(images)).logits
    assert_close(reference.classifier(backbone(images)), expected)


def test_unprojected_clip_gives_pooler_output():
    reference = write_checkpoint(CHECKPOINT, "clip")
    backbone = TransformersModel(str(CHECKPOINT), projected=False).eval()
    images = create_images(32)
    expected = reference.vision_model(Normalize(MEAN, STD)(images)).pooler_output
    assert_close(backbone(images), expected)


def tokenize_to_length(name, sentences, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = dict(padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    return tokenizer(sentences, **options).input_ids


@pytest.mark.parametrize("pad_token", ["<pad>", "<eos>"])
@pytest.mark.parametrize("model_type", TEXT_MODEL_TYPES)
def test_text_features_match_transformers_in_any_batch(model_type, pad_token):
    reference = write_checkpoint(CHECKPOINT, model_type, pad_token)
    encoder = TransformersModel(str(CHECKPOINT)).create_text_encoder().eval()
    tokens = tokenize_to_length(CHECKPOINT, SENTENCES, CONTEXT_LENGTH)
    expected = reference.get_text_features(tokens).pooler_output
    for rows in (slice(0, 1), slice(1, 3), slice(2, 3), slice(0, 4)):
        assert_close(encoder(Prompt(encoder.tokenize(SENTENCES[rows]))), expected[rows])

    # Context vectors that are the embeddings of words give the feature of those words.
    context = encoder.token_embedding(encoder.tokenize_words("a photo of"))
    placeholders = encoder.tokenize(
        [encoder.create_placeholder_text(len(context)) + "a live face."]
    )
    assert_close(encoder(Prompt(placeholders, context)), expected[:1])


def test_siglip_text_is_lowercased():
    write_checkpoint(CHECKPOINT, "siglip")
    encoder = TransformersModel(str(CHECKPOINT)).create_text_encoder()
    expected = tokenize_to_length(CHECKPOINT, ["a live face"], 4)
    assert torch.equal(encoder.tokenize(["A Live FACE"]), expected)


def update_config(**changes):
    file = CHECKPOINT / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def remove_tensor():
    weights = load_file(CHECKPOINT / "model.safetensors")
    del weights["layernorm.bias"]
    save_file(weights, CHECKPOINT / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (None, dict(name="./missing/dinov2"), "config of './missing/dinov2' could not be loaded"),
        (None, dict(name="checkpoint/config.json"), "is a file; expected a transformers"),
        (None, dict(input_size=4), "input_size=4; expected a whole number of pixels, at least 8"),
        (None, dict(mean=0.5), "expected three numbers"),
        (lambda: update_config(model_type="bert"), {}, "model_type='bert' .* expected an image"),
        (lambda: update_config(model_type="timm_wrapper"), {}, "use the backbone TimmModel"),
        (lambda: update_config(hidden_size=24), {}, "do not fit this Dinov2Model"),
        (lambda: update_config(hidden_size="wide"), {}, "config of 'checkpoint' could not be"),
        (lambda: update_config(num_channels=1), {}, "num_channels=1; expected 3"),
        (remove_tensor, {}, "do not fit .* layernorm.bias"),
        (lambda: (CHECKPOINT / "model.safetensors").write_text("?"), {}, "weights of 'checkpoint'"),
        ((CHECKPOINT / "preprocessor_config.json").unlink, {}, "image processor of 'checkpoint'"),
    ],
)
def test_invalid_checkpoint_or_option_raises(damage, options, message):
    write_checkpoint(CHECKPOINT, "dinov2")
    if damage:
        damage()
    with pytest.raises(UserError, match=message):
        TransformersModel(**dict(name=str(CHECKPOINT)) | options)


def test_missing_tokenizer_raises_only_for_prompts():
    write_checkpoint(CHECKPOINT, "clip")
    for file in CHECKPOINT.glob("tokenizer*"):
        file.unlink()
    backbone = TransformersModel(str(CHECKPOINT))
    with pytest.raises(UserError, match="tokenizer of 'checkpoint'"):
        backbone.create_text_encoder()


def test_code_named_by_checkpoint_is_not_executed():
    reference = write_checkpoint(CHECKPOINT, "dinov2")
    (CHECKPOINT / "custom.py").write_text("open('executed', 'w').close()")
    update_config(auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"})
    images = create_images(32)
    expected = reference(Normalize(MEAN, STD)(images)).pooler_output
    assert_close(TransformersModel(str(CHECKPOINT)).eval()(images), expected)
    assert not Path("executed").exists()


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/siglip2-base-patch16-224"])
@torch.no_grad()
def test_published_weights_match_transformers(name):
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    reference = transformers.AutoModel.from_pretrained(name).eval()
    backbone = TransformersModel(name).eval()
    images = create_images(224)[:1]
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = processor(images, do_rescale=False, do_resize=False, return_tensors="pt").pixel_values
    expected = compute_reference_features(reference, pixels)
    assert_close(backbone(images), expected, atol=1e-4, rtol=0)
    if "siglip" in name:
        encoder = backbone.create_text_encoder().eval()
        expected = reference.get_text_features(tokenize_to_length(name, SENTENCES[:2], 64))
        actual = encoder(Prompt(encoder.tokenize(SENTENCES[:2])))
        assert_close(actual, expected.pooler_output, atol=1e-4, rtol=0)
