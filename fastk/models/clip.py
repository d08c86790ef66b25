"""Builds CLIP models with open_clip, and runs their transformer blocks."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import open_clip
from open_clip.transformer import ResidualAttentionBlock
from torch import Tensor

from fastk.errors import UserError, suggest_name
from fastk.models.initialization import skip_overwritten_initialization
from fastk.models.text_encoder import TEXT_ENCODER_ADVICE, TextEncoder
from fastk.models.tokenizer import Tokenizer
from fastk.runtime.common.downloads import translate_download_errors
from fastk.runtime.model_files import resolve_model_file

ARCHITECTURE_KEYS = ("embed_dim", "vision_cfg", "text_cfg")
# Any other option of open_clip's selects another transformer, tokenizer mode or attention mask.
SUPPORTED_TEXT_OPTIONS = {
    *("context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio", "ls_init_value"),
    *("act_kwargs", "norm_kwargs", "proj_bias", "proj_type", "no_causal_mask"),
    *("pool_type", "eos_id", "hf_tokenizer_name", "tokenizer_kwargs"),
}
SUPPORTED_TOKENIZER_OPTIONS = {"clean", "strip_sep_token"}
POOL_TYPES: dict[str, Any] = {"argmax": "eos", "eos": "eos", "last": "last"}
RESNET_STRIDE = 32
PRETRAINED_ADVICE = (
    "`pretrained` may also be the path of a weights file, or None for random weights."
)


def _check_weights(name: str, pretrained: str, quick_gelu: bool) -> None:
    if tag_config := open_clip.get_pretrained_cfg(name, pretrained):
        if tag_config.get("quick_gelu", False) != quick_gelu:  # open_clip would only warn
            expected = name.removesuffix("-quickgelu") if quick_gelu else f"{name}-quickgelu"
            raise UserError(
                f"pretrained={pretrained!r} was trained with a different activation than "
                f"name={name!r}: use '{expected}'."
            )
    elif not Path(pretrained).is_file():
        hint = suggest_name(pretrained, open_clip.list_pretrained_tags_by_model(name))
        raise UserError(f"'{pretrained}' is neither a file nor a weight tag of {name}. {hint}")


def _check_architecture(architecture: Mapping[str, Any]) -> None:
    """Allows only sizes. open_clip's other options load files, which a saved run must not do."""
    for key, value in architecture.items():
        values = value.values() if isinstance(value, Mapping) else [value]
        is_numeric = all(isinstance(item, int | float) for item in values)
        if key not in ARCHITECTURE_KEYS or not is_numeric:
            raise UserError(
                f"architecture has {key}={value}; expected only numbers, under the keys "
                f"{', '.join(ARCHITECTURE_KEYS)}."
            )


def _check_stride(input_size: int, vision_config: Mapping[str, Any]) -> None:
    """Raises if the image encoder cannot take images of `input_size` pixels."""
    if isinstance(vision_config.get("layers"), list):  # CLIP's ResNet
        if input_size % RESNET_STRIDE:
            raise UserError(f"{input_size=}; CLIP's ResNets need a multiple of {RESNET_STRIDE}.")
    elif input_size < (patch_size := vision_config.get("patch_size") or 1):
        raise UserError(f"{input_size=}; expected at least the patch size, {patch_size}.")


def load_clip(
    name: str,
    pretrained: str | None,
    architecture: Mapping[str, Any] | None = None,
    input_size: int | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Returns an open_clip model and its model config.

    Args:
        name: The model's name in open_clip.
        pretrained: An open_clip tag, a weights file, or None for random weights.
        architecture: Overrides sizes in the model config, as in `dict(vision_cfg=dict(layers=2))`.
        input_size: The images' width and height, to which position embeddings are resampled.
    """
    if name not in open_clip.list_models():
        hint = suggest_name(name, open_clip.list_models())
        raise UserError(f"open_clip has no model '{name}'. {hint}")
    _check_architecture(architecture or {})
    config = open_clip.get_model_config(name)
    overrides = {
        key: {**config.get(key, {}), **value} if isinstance(value, Mapping) else value
        for key, value in (architecture or {}).items()
    }
    size_options = {}
    if input_size:
        vision_config = (config | overrides).get("vision_cfg", {})
        _check_stride(input_size, vision_config)
        size_options["force_image_size"] = input_size
        overrides["vision_cfg"] = vision_config | {"image_size": input_size}
    if pretrained:
        pretrained = resolve_model_file(pretrained)
        _check_weights(name, pretrained, config.get("quick_gelu", False))
    # open_clip warns about random weights even when a saved run's weights are loaded next.
    logging.getLogger("open_clip").setLevel(logging.CRITICAL)
    is_download = pretrained and open_clip.get_pretrained_cfg(name, pretrained)
    subject = f"The '{pretrained}' weights of {name}"
    download_context = (
        translate_download_errors(subject, PRETRAINED_ADVICE) if is_download else nullcontext()
    )
    try:
        with download_context, skip_overwritten_initialization(bool(pretrained)):
            clip = open_clip.create_model(
                name, pretrained, pretrained_text=False, **size_options, **overrides
            )
    except (OSError, RuntimeError, TypeError) as error:
        raise UserError(
            f"{name} could not be built with pretrained={pretrained}: {str(error)[:400]}\n"
            f"{PRETRAINED_ADVICE}"
        ) from None
    return clip, config | overrides


def create_text_encoder(clip: Any, config: Mapping[str, Any]) -> TextEncoder:
    """Returns the text encoder of `clip`, whose open_clip model config is `config`."""
    text_config = config.get("text_cfg", {})
    tokenizer_name = text_config.get("hf_tokenizer_name")
    tokenizer_options = text_config.get("tokenizer_kwargs", {})
    pool_type = text_config.get("pool_type", "argmax")
    unsupported_options = text_config.keys() - SUPPORTED_TEXT_OPTIONS
    unsupported_options |= config.keys() & {"multimodal_cfg"}
    if tokenizer_options.keys() - (SUPPORTED_TOKENIZER_OPTIONS if tokenizer_name else set()):
        unsupported_options.add("tokenizer_kwargs")
    # "argmax" finds EOS only in CLIP's vocabulary, where it has the highest id.
    if pool_type not in POOL_TYPES or (tokenizer_name and pool_type == "argmax"):
        unsupported_options.add("pool_type")
    if unsupported_options or not text_config:
        raise UserError(
            "Prompts need a text encoder with CLIP's architecture or SigLIP's, and this model's "
            f"config differs in {', '.join(sorted(unsupported_options)) or 'text_cfg'}. "
            f"{TEXT_ENCODER_ADVICE}"
        )
    tower = getattr(clip, "text", clip)
    return TextEncoder(
        Tokenizer(tokenizer_name, **tokenizer_options),
        tower.token_embedding,
        tower.positional_embedding,
        tower.transformer.resblocks,
        tower.ln_final,
        tower.text_projection,
        run_block=run_residual_block,
        is_causal=tower.attn_mask is not None,
        pooling=POOL_TYPES[pool_type],
        log_scale=clip.logit_scale.item(),
    )


def run_residual_block(
    block: ResidualAttentionBlock,
    x: Tensor,
    mask: Tensor | None = None,
    first_token_only: bool = False,
) -> Tensor:
    """Runs the block, computing Q, K and V with one matrix multiplication instead of three.

    Args:
        x: Tokens [B, N, W].
        mask: An additive attention mask [N, N].
        first_token_only: Computes only the first token's output, [B, 1, W]. All tokens still
            provide keys and values.
    """
    normed = block.ln_1(x)
    if first_token_only:
        x = x[:, :1]
        attended = block.attn(normed[:, :1], normed, normed)
    else:
        attended = block.attn(normed, attn_mask=mask)
    x = x + block.ls_1(attended)
    return x + block.ls_2(block.mlp(block.ln_2(x)))
