"""Divides the ViTs of transformers into segments, and wraps their text models."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from fastk.models.backbones.backbone import Segments
from fastk.models.backbones.patches import PatchProjection
from fastk.models.text_encoder import TextEncoder
from fastk.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class ViTLayout:
    """The submodule names of one family of ViTs, and its pooling."""

    blocks: str = "layers"
    norm: str = "layernorm"
    attention: str = "attention"
    branches: tuple[str, str] = ("attention", "mlp")
    pooling: Literal["token", "mean", "head"] = "token"
    head: str | None = None  # with pooling="head", maps the normalised tokens to the feature
    embedding_options: tuple[str, ...] = ()  # the flags that make `embeddings` accept any size


RESAMPLE = ("interpolate_pos_encoding",)
VIT = ViTLayout(embedding_options=RESAMPLE)
DINOV2 = ViTLayout(blocks="encoder.layer", branches=("layer_scale1", "layer_scale2"))
CLIP = ViTLayout(
    blocks="encoder.layers",
    norm="post_layernorm",
    attention="self_attn",
    branches=("self_attn", "mlp"),
    embedding_options=RESAMPLE,
)
SIGLIP = replace(CLIP, pooling="head", head="head")
VIT_LAYOUTS = {  # by the config's model_type
    "vit": VIT,
    "vit_mae": VIT,
    "vit_msn": VIT,
    "deit": VIT,
    "ijepa": replace(VIT, pooling="mean"),
    "beit": ViTLayout(pooling="head", head="pooler"),
    "dinov2": DINOV2,
    "dinov2_with_registers": DINOV2,
    "dinov3_vit": replace(DINOV2, blocks="model.layer", norm="norm"),
    "clip": CLIP,
    "clip_vision_model": CLIP,
    "metaclip_2": CLIP,
    "siglip": SIGLIP,
    "siglip_vision_model": SIGLIP,
    "siglip2": SIGLIP,
    "siglip2_vision_model": SIGLIP,
}


def _get_patch_convolution(vit: Any) -> nn.Conv2d:
    """Returns the patch embedding. NaFlex's is a linear layer, which is converted."""
    layer = next(m for m in vit.embeddings.modules() if isinstance(m, nn.Conv2d | nn.Linear))
    if isinstance(layer, nn.Conv2d):
        return layer
    patch_size = vit.config.patch_size
    convolution = nn.Conv2d(3, layer.out_features, patch_size, patch_size)
    weight = rearrange(layer.weight.detach(), "o (h w c) -> o c h w", h=patch_size, c=3)
    convolution.weight, convolution.bias = nn.Parameter(weight.contiguous()), layer.bias
    return convolution


def _embed_zero_image(vit: Any, layout: ViTLayout, size: int, patch_count: int) -> Tensor:
    """Returns the library's embedding of a zero image, [tokens, W], with resampled positions."""
    options: dict[str, Any] = dict.fromkeys(layout.embedding_options, True)
    if vit.config.model_type == "siglip2_vision_model":
        patches = torch.zeros(1, patch_count, 3 * vit.config.patch_size**2)
        return vit.embeddings(patches, torch.full((1, 2), size // vit.config.patch_size))[0]
    image = torch.zeros(1, 3, size, size)
    if vit.config.model_type == "vit_mae":  # it would drop and shuffle the patches
        vit.config.mask_ratio = 0.0
        return vit.embeddings(image, torch.arange(patch_count)[None], **options)[0][0]
    return vit.embeddings(image, **options)[0]


class ViTStem(nn.Module):
    """The embeddings of `vit` for one input size, and the position encodings that blocks share.

    Positions are resampled once here, where transformers would resample them in every pass.
    """

    rope: Tensor | None

    @torch.no_grad()
    def __init__(self, vit: Any, layout: ViTLayout, input_size: int) -> None:
        super().__init__()
        convolution = _get_patch_convolution(vit)
        self.patches = PatchProjection(convolution)
        self.grid_size = input_size // convolution.kernel_size[0]
        patch_count = self.grid_size**2
        tokens = _embed_zero_image(vit, layout, input_size, patch_count)
        prefix_tokens, positions = tokens[:-patch_count], tokens[-patch_count:]
        if convolution.bias is not None:
            positions = positions - convolution.bias
        has_positions = any("position" in name for name, _ in vit.embeddings.named_parameters())
        self.prefix_token_count = len(prefix_tokens)  # the class token and any registers
        self.prefix_tokens = nn.Parameter(prefix_tokens.clone()) if len(prefix_tokens) else None
        self.positions = nn.Parameter(positions.clone()) if has_positions else None
        self.dropout = getattr(vit.embeddings, "dropout", nn.Identity())
        self.norm = getattr(vit, "pre_layrnorm", nn.Identity())  # transformers' spelling
        self.position_bias = getattr(vit, "shared_position_bias", None)
        self.resolution = (input_size, input_size) if vit.config.model_type == "beit" else None
        rope = None
        if hasattr(vit, "rotary_emb"):  # in eval mode, so without DINOv3's random rescaling
            rope = torch.stack(vit.rotary_emb(torch.zeros(1, 3, input_size, input_size)))
        self.register_buffer("rope", rope, persistent=False)

    def get_block_arguments(self) -> dict[str, Any]:
        """Returns the arguments that the model passes to each block, by keyword."""
        arguments: dict[str, Any] = {"attention_mask": None}
        if self.rope is not None:
            arguments["position_embeddings"] = self.rope.unbind()
        if self.resolution:
            arguments["resolution"] = self.resolution
        if self.position_bias is not None:
            arguments["attention_mask"] = self.position_bias((self.grid_size, self.grid_size))
        return arguments

    def forward(self, images: Tensor) -> Tensor:
        x = rearrange(self.patches(images), "b c h w -> b (h w) c")
        if self.positions is not None:
            x = x + self.positions
        if self.prefix_tokens is not None:
            x = torch.cat([self.prefix_tokens.expand(x.shape[0], -1, -1), x], dim=1)
        return self.norm(self.dropout(x))


class ViTPool(nn.Module):
    def __init__(self, vit: Any, layout: ViTLayout, projection: nn.Module) -> None:
        super().__init__()
        self.norm = vit.get_submodule(layout.norm)
        self.head = getattr(vit, layout.head, None) if layout.head else None
        self.pools_class_token = layout.pooling == "token"
        self.projection = projection

    def forward(self, x: Tensor) -> Tensor:
        if self.pools_class_token:
            return self.projection(self.norm(x[:, 0]))
        x = self.norm(x)
        return self.projection(x.mean(dim=1) if self.head is None else self.head(x))


def split_vit(model: Any, input_size: int, projected: bool) -> tuple[Segments, int]:
    """Returns the segments of a model of `VIT_LAYOUTS` in eval mode, and their output width."""
    layout = VIT_LAYOUTS[model.config.model_type]
    vit = getattr(model, "vision_model", model)
    token_width = vit.config.hidden_size
    projection = getattr(model, "visual_projection", None) if projected else None
    stem = ViTStem(vit, layout, input_size)
    segments = Segments(
        stem,
        [*vit.get_submodule(layout.blocks)],
        ViTPool(vit, layout, projection or nn.Identity()),
        {
            "token_width": token_width,
            "prefix_token_count": stem.prefix_token_count,
            "branches": layout.branches,
            "sublayers": (layout.attention, "mlp"),
        },
    )
    return segments, projection.out_features if projection else token_width


def _run_text_block(block: nn.Module, x: Tensor, mask: Tensor | None) -> Tensor:
    return block(x, None if mask is None else mask[None, None])


def create_text_encoder(model: Any, name: str, revision: str) -> TextEncoder:
    """Returns the text encoder of a CLIP or a SigLIP, whose tokenizer is in checkpoint `name`."""
    tower = model.text_model
    is_siglip = VIT_LAYOUTS[model.config.model_type] is SIGLIP
    return TextEncoder(
        # SigLIP 2 was trained on lowercase text, but its Gemma tokenizer is case-sensitive.
        Tokenizer(name, revision, clean="lower" if is_siglip else "whitespace"),
        tower.embeddings.token_embedding,
        tower.embeddings.position_embedding.weight,
        tower.encoder.layers,
        tower.final_layer_norm,
        tower.head if is_siglip else model.text_projection,
        run_block=_run_text_block,
        is_causal=not is_siglip,
        pooling="last" if is_siglip else "eos",
        log_scale=model.logit_scale.item(),
    )
