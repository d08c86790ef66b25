"""Estimates a captioner's cost per image from its architecture, without downloading weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from fastk.data.captioners.image_text import build_meta_model
from fastk.registry import CAPTIONERS

TOKENS_PER_WORD = 4 / 3


@dataclass(frozen=True)
class CaptionerCost:
    """An estimate for a caption of full length, without attention's matrix multiplications.

    `params` and `gflops` are None if the model's config is neither built in nor cached locally.
    """

    model: str
    params: int | None = None
    gflops: float | None = None


def _count_weights(module: nn.Module) -> int:
    """Returns the number of weights in linear and convolutional layers."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return sum(layer.weight.numel() for layer in layers)


def estimate_captioner_cost(config: Mapping[str, Any]) -> CaptionerCost:
    """Estimates the cost of captioning one image. `config` is a config of `CAPTIONERS`."""
    settings = CAPTIONERS.get_settings(config)
    if config["type"] != "ImageTextCaptioner":
        return CaptionerCost(config["type"])
    try:
        model = build_meta_model(settings["model"], settings["revision"], local_files_only=True)
        vision_config = model.config.vision_config
        patch_count = (vision_config.image_size // vision_config.patch_size) ** 2
        vision_tower = next(
            module for module in model.modules() if getattr(module, "config", None) is vision_config
        )
    except AttributeError, OSError, StopIteration, ValueError:
        return CaptionerCost(settings["model"])
    # BLIP-2 reduces an image to its query tokens, and SmolVLM merges neighbouring patches.
    merged_patch_count = patch_count // getattr(model.config, "scale_factor", 1) ** 2
    image_tokens = getattr(model.config, "num_query_tokens", None) or merged_patch_count
    instruction_tokens = TOKENS_PER_WORD * len((settings["instruction"] or "").split())
    new_tokens = settings["max_new_tokens"]
    vision_weights = _count_weights(vision_tower)
    head_weights = _count_weights(model.get_output_embeddings())
    language_weights = _count_weights(model) - vision_weights - head_weights
    macs = (
        vision_weights * patch_count
        + language_weights * (image_tokens + instruction_tokens + new_tokens)
        + head_weights * new_tokens
    )
    return CaptionerCost(settings["model"], model.num_parameters(), 2 * macs / 1e9)
