"""CLIP's image encoders (Radford et al., 2021) and their successors, from open_clip."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from einops import rearrange
from open_clip.modified_resnet import ModifiedResNet
from open_clip.timm_model import TimmModel
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones.backbone import (
    Backbone,
    Segments,
    check_input_size,
    copy_with_submodules,
)
from fastk.models.backbones.patches import PatchProjection
from fastk.models.backbones.timm_segments import (
    accept_single_block_keys,
    run_timm_block,
    split_model,
)
from fastk.models.backbones.weight_rounding import round_matrices
from fastk.models.clip import create_text_encoder, load_clip, run_residual_block
from fastk.models.initialization import IS_RESTORING_WEIGHTS
from fastk.models.text_encoder import TextEncoder
from fastk.registry import BACKBONES


class PatchEmbedding(nn.Module):
    def __init__(self, vit: VisionTransformer) -> None:
        super().__init__()
        self.patches = PatchProjection.from_layer(vit.conv1)
        self.norm = vit.ln_pre
        self.class_token = vit.class_embedding
        self.positions = vit.positional_embedding

    def forward(self, images: Tensor) -> Tensor:
        x = rearrange(self.patches(images), "b c h w -> b (h w) c")
        x = torch.cat([self.class_token.to(x.dtype).expand(x.shape[0], 1, -1), x], dim=1)
        return self.norm(x + self.positions)


class Pooling(nn.Module):
    def __init__(self, vit: VisionTransformer, projected: bool) -> None:
        super().__init__()
        self.vit: Any = copy_with_submodules(vit, ("ln_post", "attn_pool", "attn_pool_contrastive"))
        self.projection = vit.proj if projected else None

    def forward(self, x: Tensor) -> Tensor:
        pooled, _ = self.vit._pool(x)
        return pooled if self.projection is None else pooled @ self.projection


class ResNetStem(nn.Module):
    def __init__(self, resnet: ModifiedResNet) -> None:
        super().__init__()
        members = [name for name in resnet._modules if not name.startswith(("layer", "attnpool"))]
        self.resnet: Any = copy_with_submodules(resnet, members)

    def forward(self, images: Tensor) -> Tensor:
        return self.resnet.stem(images)


def _split_image_tower(
    tower: nn.Module, name: str, projected: bool, legacy_blocks: bool
) -> tuple[Segments, int | None]:
    """Returns the segments and their output width; None stands for the config's `embed_dim`."""
    if isinstance(tower, VisionTransformer):
        layout = {"token_width": tower.transformer.width, "branches": ("ls_1", "ls_2")}
        blocks = [*tower.transformer.resblocks]
        segments = Segments(PatchEmbedding(tower), blocks, Pooling(tower, projected), layout)
        return segments, tower.proj.shape[1 if projected else 0]
    if isinstance(tower, ModifiedResNet):
        blocks = [tower.layer1, tower.layer2, tower.layer3, tower.layer4]
        segments = Segments(ResNetStem(tower), blocks, tower.attnpool, {"feature_maps": True})
        if not projected:
            tower.attnpool.c_proj = nn.Identity()
        return segments, None if projected else tower.attnpool.v_proj.out_features
    if not isinstance(tower, TimmModel):
        raise UserError(
            f"name={name!r} has a {type(tower).__name__} image encoder; expected a ViT, CLIP's "
            "ResNet or a timm model."
        )
    if not projected:
        tower.trunk.reset_classifier(0)  # some towers use the classifier as their projection
    segments = split_model(tower.trunk, tower.image_size[0], legacy_blocks)
    segments.pool = nn.Sequential(segments.pool, tower.head if projected else nn.Identity())
    return segments, None if projected else tower.trunk.head_hidden_size


@BACKBONES.register_module()
class OpenClipViT(Backbone):
    """The image encoder of an open_clip model: images [B, 3, H, W] to features [B, width].

    Args:
        name: The model's name in open_clip, such as "ViT-B-16-quickgelu" or "RN50-quickgelu".
        pretrained: An open_clip tag, a weights file, or None for random weights.
        architecture: Overrides open_clip's sizes, such as `dict(vision_cfg=dict(layers=2))`.
        projected: Whether to apply the final projection into the text encoder's space.
        input_size: The images' width and height. By default it is that of the pretrained model.
        round_weights: Whether the blocks' matrices are rounded to 4 bits. While they stay frozen,
            an export stores them in a seventh of the space, and gives the same scores.
        legacy_blocks: Keeps a timm ViT of any class but `VisionTransformer` as one block. Runs of
            formats 1 and 2 set it.
    """

    def __init__(
        self,
        name: str,
        pretrained: str | None,
        architecture: Mapping[str, Any] | None = None,
        projected: bool = True,
        input_size: int | None = None,
        round_weights: bool = False,
        legacy_blocks: bool = False,
    ) -> None:
        check_input_size(input_size)
        clip, config = load_clip(name, pretrained, architecture, input_size)
        tower: Any = getattr(clip, "visual", None)
        segments, width = _split_image_tower(tower, name, projected, legacy_blocks)
        super().__init__(
            segments.stem,
            segments.blocks,
            segments.pool,
            width=width or config["embed_dim"],
            input_size=tower.image_size[0],
            mean=tower.preprocess_cfg["mean"],
            std=tower.preprocess_cfg["std"],
            **segments.layout,
        )
        if round_weights and not IS_RESTORING_WEIGHTS.get():
            round_matrices(self.blocks)
        self.pools_class_token = (
            isinstance(tower, VisionTransformer)
            and tower.pool_type == "tok"
            and tower.attn_pool is None
        )
        if isinstance(tower, TimmModel) and projected:
            accept_single_block_keys(self, tower.trunk)
        # Not a submodule: FASModel creates and owns the text encoder if it has prompts.
        self._text_encoder_factory = partial(create_text_encoder, clip, config)

    def create_text_encoder(self) -> TextEncoder:
        return self._text_encoder_factory()

    def run_block(self, block: nn.Module, x: Tensor, for_pool: bool) -> Tensor:
        if type(block) is not ResidualAttentionBlock:
            return run_timm_block(self.stem, block, x)
        return run_residual_block(block, x, first_token_only=for_pool and self.pools_class_token)
