"""Features from the middle blocks of a network, which keep more texture than the last one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import ConvNeXt
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones.backbone import Backbone, check_input_size
from fastk.models.text_encoder import TextEncoder
from fastk.registry import BACKBONES


def pool_block_output(x: Tensor) -> Tensor:
    """Pools maps [B, C, H, W] to [B, C], or tokens [B, N, W] to [B, 2W].

    Tokens are normalised, and the first is concatenated with the mean of the others.
    """
    if x.ndim == 4:
        return x.float().mean(dim=(2, 3))
    x = F.layer_norm(x.float(), x.shape[-1:])
    return torch.cat([x[:, 0], x[:, 1:].mean(dim=1)], dim=1)


class BlockFeatureExtractor(nn.Module):
    """Concatenates the pooled outputs of the blocks `block_indices` of `source`."""

    def __init__(self, source: Backbone, block_indices: Sequence[int], embedding: bool) -> None:
        super().__init__()
        self.source = source
        self.block_indices = block_indices
        self.embedding = embedding
        if not embedding:
            source.blocks = source.blocks[: block_indices[-1] + 1]
            source.pool = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        x = self.source.stem(images)
        features = []
        for index, block in enumerate(self.source.blocks):
            x = self.source.run_block(block, x, for_pool=False)
            if index in self.block_indices:
                features.append(pool_block_output(x))
        if self.embedding:
            features.append(self.source.pool(x).float())
        return torch.cat(features, dim=1)


class ParallelConcat(nn.ModuleList):
    """Runs each module on the same images, and concatenates their features."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([module(images) for module in self], dim=1)


def _build_extractor(
    source: Mapping[str, Any], blocks: Sequence[int], embedding: bool = False
) -> BlockFeatureExtractor:
    backbone: Backbone = BACKBONES.build(source)
    first_block: Any = backbone.blocks[0]
    if type(first_block) is ConvNeXt:  # TimmModel keeps a ConvNeXt as one block
        backbone.stem = first_block.stem
        backbone.blocks = nn.ModuleList(first_block.stages)
        backbone.feature_maps = True
    if not (backbone.token_width or backbone.feature_maps):
        raise UserError(
            "PooledBlocks needs a source that has blocks: a ViT, ResNet or ConvNeXt; got "
            f"{source.get('name', source['type'])}."
        )
    block_indices = backbone.block_indices(blocks)
    if not block_indices:
        raise UserError(f"PooledBlocks needs at least one block; got {blocks=}.")
    return BlockFeatureExtractor(backbone, block_indices, embedding)


def _get_preprocessing(backbone: Backbone) -> dict[str, Any]:
    return {
        "size": backbone.input_size,
        "mean": backbone.mean.flatten().tolist(),
        "std": backbone.std.flatten().tolist(),
    }


@BACKBONES.register_module()
class PooledBlocks(Backbone):
    """Concatenates the pooled outputs of several blocks: images [B, 3, H, W] to [B, width].

    Later blocks are removed. The engine treats the whole network as one block.

    Args:
        source: A config of `BACKBONES`, for a ViT, a ResNet or a ConvNeXt.
        blocks: The indices of the blocks to pool.
        shrink: Crops are this many times the source's input size, and are averaged down to it.
        beside: The `source` and `blocks` of a second network, whose features are appended.
        embedding: Keeps all the source's blocks, and appends its own pooled feature last.
        input_size: The crops' width and height, before `shrink`. It sets that of each source.
    """

    def __init__(
        self,
        source: Mapping[str, Any],
        blocks: Sequence[int],
        shrink: int = 1,
        beside: Mapping[str, Any] | None = None,
        embedding: bool = False,
        input_size: int | None = None,
    ) -> None:
        if shrink < 1:
            raise UserError(f"PooledBlocks needs shrink >= 1; got {shrink=}.")
        check_input_size(input_size)
        if input_size and input_size % shrink:
            raise UserError(f"PooledBlocks has {input_size=}; expected a multiple of {shrink=}.")
        size_option = {"input_size": input_size // shrink} if input_size else {}
        primary = _build_extractor({**source, **size_option}, blocks, embedding)
        preprocessing = _get_preprocessing(primary.source)
        extractor: nn.Module = primary
        if beside is not None:
            if not isinstance(beside, Mapping) or beside.keys() != {"source", "blocks"}:
                raise UserError(
                    f"`beside` is a dict of a `source` and its `blocks`, or None; got {beside!r}."
                )
            secondary = _build_extractor({**beside["source"], **size_option}, beside["blocks"])
            secondary_preprocessing = _get_preprocessing(secondary.source)
            if secondary_preprocessing != preprocessing:
                raise UserError(
                    f"`source` takes {preprocessing}, so `beside` must too, not "
                    f"{secondary_preprocessing}."
                )
            # A head expects the embedding in the last values of the feature.
            extractor = ParallelConcat([secondary, primary] if embedding else [primary, secondary])
        size = preprocessing["size"]
        with torch.no_grad():
            width = extractor.eval()(torch.zeros(1, 3, size, size)).shape[1]
        super().__init__(
            nn.AvgPool2d(shrink) if shrink > 1 else nn.Identity(),
            [extractor.train()],
            nn.Identity(),
            width=width,
            input_size=size * shrink,
            mean=preprocessing["mean"],
            std=preprocessing["std"],
        )
        self._source = (primary.source,)  # a tuple is not registered as a submodule

    def create_text_encoder(self) -> TextEncoder:
        return self._source[0].create_text_encoder()
