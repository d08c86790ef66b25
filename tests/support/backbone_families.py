"""A small model with random weights for each family of backbones. Nothing is downloaded."""

import json
from string import ascii_lowercase

import open_clip
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support.training import TINY_CLIP

TINY_VIT = dict(patch_size=8, embed_dim=48, num_heads=3, depth=3)
TINY_LAYERS = dict(hidden_size=48, num_hidden_layers=3, num_attention_heads=3, intermediate_size=64)
TINY_VISION = TINY_LAYERS | dict(image_size=32, patch_size=8)
WORDS = ["a", "photo", "of", "face", "fake", "live", "real", "spoof", "man", "phone", "very", "."]
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
CONTEXT_LENGTH = 32
TEXT_MODEL_TYPES = ("clip", "metaclip_2", "siglip", "siglip2")


def perturb_weights(model):
    """Adds noise, so that no bias is zero and no scale is one."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def write_tokenizer(directory, has_sos, pad_token):
    """Writes a case-sensitive tokenizer with one token for each word."""
    vocabulary = {word: i for i, word in enumerate(["<pad>", "<eos>", "<sos>", "<unk>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        "<sos> $A <eos>" if has_sos else "$A <eos>", special_tokens=[("<eos>", 1), ("<sos>", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<eos>",
        pad_token=pad_token,
        unk_token="<unk>",
        padding_side="right",
    ).save_pretrained(directory)


def write_character_tokenizer(directory, pad_token):
    """Writes a SigLIP 2 tokenizer with one token for each letter, and one for "the"."""
    tokens = ["<pad>", "<eos>", "<unk>", "\u2581", "th", "the", "\u2581the", ".", *ascii_lowercase]
    transformers.Siglip2Tokenizer(
        {token: index for index, token in enumerate(tokens)},
        merges=[("t", "h"), ("th", "e"), ("\u2581", "the")],
        pad_token=pad_token,
        add_eos_token=True,
        padding_side="right",
    ).save_pretrained(directory)


def write_checkpoint(directory, model_type, pad_token="<pad>", **options):
    """Writes a transformers checkpoint, and returns its model."""
    if model_type in TEXT_MODEL_TYPES:
        text = TINY_LAYERS | dict(vocab_size=40, max_position_embeddings=CONTEXT_LENGTH)
        text |= dict(pad_token_id=0, eos_token_id=1, bos_token_id=2)
        vision = TINY_VISION | (dict(num_patches=16) if model_type == "siglip2" else {})
        options = dict(text_config=text, vision_config=vision, projection_dim=24)
        if model_type == "siglip2":
            write_character_tokenizer(directory, pad_token)
        else:
            write_tokenizer(directory, has_sos=model_type != "siglip", pad_token=pad_token)
    elif model_type != "resnet":
        options = TINY_VISION | options
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = perturb_weights(transformers.AutoModel.from_config(config))
    model.save_pretrained(directory)
    processor = dict(image_processor_type="ViTImageProcessor", image_mean=MEAN, image_std=STD)
    processor["size"] = dict(height=32, width=32)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def register_open_clip_model(directory, name, source_name, **changes):
    """Registers `name` as open_clip's config `source_name`, with `changes` merged in."""
    config = open_clip.get_model_config(source_name)
    for key, value in changes.items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    (directory / f"{name}.json").write_text(json.dumps(config))
    open_clip.add_model_config(directory / f"{name}.json")
    return dict(type="OpenClipViT", name=name, pretrained=None)


def write_families(directory):
    """Returns a backbone config for each family, by name."""
    families = {}
    for model_type in ("clip", "siglip", "dinov2", "dinov3_vit", "vit"):
        write_checkpoint(directory / model_type, model_type)
        families[f"transformers_{model_type}"] = dict(
            type="TransformersModel", name=str(directory / model_type)
        )
    for family, name, input_size, architecture in [
        ("timm_vit", "vit_base_patch16_224", 32, TINY_VIT),
        ("timm_eva", "vit_small_patch16_dinov3", 32, TINY_VIT | dict(init_values=1.0)),
        ("timm_resnet", "resnet18", 64, dict(channels=[8, 8, 16, 16])),
        ("timm_other", "test_efficientnet", 32, {}),
    ]:
        families[family] = dict(
            type="TimmModel",
            name=name,
            pretrained=None,
            input_size=input_size,
            architecture=architecture,
        )
    families["open_clip_vit"] = dict(
        type="OpenClipViT", name="ViT-B-16", pretrained=None, architecture=TINY_CLIP
    )
    text = TINY_CLIP["text_cfg"]
    trunk = dict(image_size=32, timm_model_kwargs=TINY_VIT | dict(img_size=32))
    local_tokenizer = dict(hf_tokenizer_name=str(directory / "siglip"), vocab_size=40)
    for family, source_name, vision_config, text_config in [
        ("open_clip_siglip", "ViT-B-16-SigLIP2", trunk, text | local_tokenizer),
        ("open_clip_eva", "EVA02-B-16", trunk, text),
        ("open_clip_resnet", "RN50", dict(image_size=64, layers=[1] * 4, width=4), text),
    ]:
        families[family] = register_open_clip_model(
            directory,
            f"tiny_{family}",
            source_name,
            embed_dim=48,
            vision_cfg=vision_config,
            text_cfg=text_config,
        )
    return families
