"""Divides timm's ViTs, ResNets and DenseNets into segments. Any other model is one block."""

from itertools import batched
from typing import Any

from timm.layers import PatchEmbed
from timm.models import (
    Beit,
    DenseNet,
    Eva,
    NaFlexVit,
    ResNet,
    VisionTransformer,
    VisionTransformerRelPos,
)
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from fastk.models.backbones.backbone import (
    Backbone,
    Segments,
    check_input_size,
    copy_with_submodules,
)
from fastk.models.backbones.patches import PatchProjection

VIT_CLASSES = (VisionTransformer, Eva, Beit, NaFlexVit, VisionTransformerRelPos)
LEGACY_SPLIT_CLASSES = (VisionTransformer, ResNet)  # without their subclasses
VIT_POOL_MEMBERS = ("attn_pool", "fc_norm", "head", "head_dist")


class ViTStem(nn.Module):
    """The layers of `vit` before its blocks, and the position encodings that the blocks share."""

    rope: Tensor | None

    def __init__(self, vit: Any, input_size: int) -> None:
        super().__init__()
        excluded = {"blocks", "norm", "patch_drop", *VIT_POOL_MEMBERS}
        layers: Any = copy_with_submodules(vit, {*vit._modules, *vit._parameters} - excluded)
        self.vit = layers
        self.vit.blocks = nn.Sequential()
        if isinstance(vit, Eva | NaFlexVit):
            self.vit.patch_drop = None
        embedding = vit.embeds if isinstance(vit, NaFlexVit) else vit.patch_embed
        if type(embedding) is PatchEmbed:
            embedding.proj = PatchProjection.from_layer(embedding.proj)
        rope = getattr(vit, "rope", None)
        fixed_rope = None
        if rope is not None:
            self.grid_size = embedding.dynamic_feat_size((input_size, input_size))
            if not list(rope.parameters()):
                # In eval mode: random rescaling would have to be shared by all blocks.
                fixed_rope = rope.eval().get_embed(shape=self.grid_size)
                self.vit.rope = None
        self.register_buffer("rope", fixed_rope, persistent=False)

    def get_block_arguments(self, block: Any) -> dict[str, Tensor]:
        """Returns the position encodings that the model passes to `block`, by keyword."""
        if self.rope is not None:
            return {"rope": self.rope}
        if (rope := getattr(self.vit, "rope", None)) is not None:  # learned, for each block
            return {"rope": rope.get_embed(shape=self.grid_size)[block.rope_index]}
        if (bias := getattr(self.vit, "rel_pos_bias", None)) is not None:
            return {"shared_rel_pos_bias": bias()}
        if (bias := getattr(self.vit, "shared_rel_pos", None)) is not None:
            return {"shared_rel_pos": bias.get_bias()}
        return {}

    def forward(self, images: Tensor) -> Tensor:
        return self.vit.forward_features(images)


class ViTPool(nn.Module):
    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.norm = vit.norm
        self.vit: Any = copy_with_submodules(vit, VIT_POOL_MEMBERS)

    def forward(self, x: Tensor) -> Tensor:
        return self.vit.forward_head(self.norm(x))


def _find_branches(block: nn.Module) -> tuple[str, ...]:
    """Returns the children that end the residual branches; none if they run in parallel."""
    if type(block) is Block:
        return "ls1", "ls2"
    is_sequential = {"attn", "mlp", "drop_path1", "drop_path2"} <= block._modules.keys()
    return ("drop_path1", "drop_path2") if is_sequential else ()


def split_model(model: Any, input_size: int, legacy_blocks: bool = False) -> Segments:
    """Divides a timm model for images of `input_size` pixels into its stem, blocks and pooling.

    With `legacy_blocks`, only `LEGACY_SPLIT_CLASSES` are divided, as in run formats 1 and 2.
    """
    if isinstance(model, VIT_CLASSES) and (type(model) is VisionTransformer or not legacy_blocks):
        embedding: Any = getattr(model, "patch_embed", None)
        if type(embedding) is PatchEmbed:
            check_input_size(input_size, max(embedding.patch_size))
        stem = ViTStem(model, input_size)
        if getattr(stem.vit, "rope", None) is not None:
            for index, block in enumerate(model.blocks):
                block.rope_index = index
        layout = {
            "token_width": model.embed_dim,
            "prefix_token_count": model.num_prefix_tokens,
            "branches": _find_branches(model.blocks[0]),
        }
        return Segments(stem, [*model.blocks], ViTPool(model), layout)
    if type(model) is ResNet:
        layers = nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool)
        blocks = [model.layer1, model.layer2, model.layer3, model.layer4]
        return Segments(layers, blocks, model.global_pool, {"feature_maps": True})
    if type(model) is DenseNet and not legacy_blocks:
        # Each dense block is followed by its transition; the last, by the final norm.
        stem_length = [*model.features._modules].index("denseblock1")
        pairs = batched(model.features[stem_length:], 2, strict=True)
        blocks = [nn.Sequential(*pair) for pair in pairs]
        layers = nn.Sequential(*model.features[:stem_length])
        return Segments(layers, blocks, model.global_pool, {"feature_maps": True})
    return Segments(nn.Identity(), [model], nn.Identity())


def run_timm_block(stem: nn.Module, block: nn.Module, x: Tensor) -> Tensor:
    """Runs one block of the model whose stem is `stem`."""
    return block(x, **stem.get_block_arguments(block)) if isinstance(stem, ViTStem) else block(x)


def accept_single_block_keys(backbone: Backbone, model: nn.Module) -> None:
    """Lets `backbone` load the state dict of a stored run in which `model` was one block."""
    if type(model) in LEGACY_SPLIT_CLASSES or model in backbone.modules():
        return
    current_keys = {tensor: key for key, tensor in backbone.state_dict(keep_vars=True).items()}
    renamed_keys = {
        key: current_keys[tensor]
        for key, tensor in model.state_dict(prefix="blocks.0.", keep_vars=True).items()
        if tensor in current_keys
    }
    backbone.renamed_keys = renamed_keys

    def rename_keys(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
        for stored_key, key in renamed_keys.items():
            if prefix + stored_key in state:
                state[prefix + key] = state.pop(prefix + stored_key)

    backbone.register_load_state_dict_pre_hook(rename_keys)
