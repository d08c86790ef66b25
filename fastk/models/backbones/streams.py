"""Backbones that encode each modality as a stream of its own, for a head to fuse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones.backbone import Backbone
from fastk.registry import BACKBONES


@dataclass
class StreamState:
    """What `SharedStreams` and its adapters share during one forward pass."""

    present: Tensor = field(init=False, repr=False)  # bool [B, modalities]
    certainty: Tensor = field(init=False, repr=False)  # [B, modalities, N], of the current block


def stack_modalities(tensors: Mapping[str, Tensor], modalities: Sequence[str]) -> Tensor:
    """Stacks the tensors [B, ...] of `modalities` as [B, modalities, ...]."""
    return torch.stack([tensors[name] for name in modalities], dim=1)


def _expand_to_rgb(images: Tensor) -> Tensor:
    return images.expand(-1, 3, -1, -1)


def _build_source(source: Mapping[str, Any], input_size: int | None) -> Backbone:
    return BACKBONES.build({**source, "input_size": input_size} if input_size else source)


def _get_preprocessing(source: Backbone) -> dict[str, Any]:
    return {
        "input_size": source.input_size,
        "mean": source.mean.flatten().tolist(),
        "std": source.std.flatten().tolist(),
    }


@BACKBONES.register_module()
class SeparateStreams(Backbone):
    """A separate copy of a backbone for each modality, as `streams.NAME`.

    It makes "modality_features" [B, modalities, stream_width], which are zero for an absent
    modality. The pooled feature is their concatenation.

    Args:
        source: A config of `BACKBONES`. Depth and infrared are repeated in its three channels.
        input_size: The images' width and height. It overrides that of `source`.
    """

    makes = ("modality_features",)

    def __init__(
        self, modalities: Sequence[str], source: Mapping[str, Any], input_size: int | None = None
    ) -> None:
        streams = {name: _build_source(source, input_size) for name in modalities}
        first = streams[modalities[0]]
        width = first.width * len(modalities)
        super().__init__(nn.Identity(), [], nn.Identity(), width=width, **_get_preprocessing(first))
        self.modalities = tuple(modalities)
        self.stream_width = first.width
        self.streams = nn.ModuleDict(streams)

    def forward_modalities(
        self, inputs: Mapping[str, Tensor], present: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        pooled = {
            name: torch.where(present[name][:, None], stream(_expand_to_rgb(inputs[name])), 0)
            for name, stream in self.streams.items()
        }
        features = stack_modalities(pooled, self.modalities)
        return features.flatten(1), {"modality_features": features}


@BACKBONES.register_module()
class SharedStreams(Backbone):
    """One ViT for all modalities. Its blocks get tokens [B * modalities, N, W], sample by sample.

    It makes "modality_features" [B, modalities, stream_width], and the last block's patch tokens
    as "modality_tokens" [B, modalities, patches, W]. Both are zero for an absent modality. The
    pooled feature is the concatenation of the former.

    Args:
        source: A config of `BACKBONES`. Depth and infrared are repeated in its three channels.
        embeddings: Adds `embeddings.NAME` [N, W], initially zero, to the stem's output. This gives
            each modality its own class token and position embedding.
        input_size: The images' width and height. It overrides that of `source`.
    """

    makes = ("modality_features", "modality_tokens")

    def __init__(
        self,
        modalities: Sequence[str],
        source: Mapping[str, Any],
        embeddings: bool = False,
        input_size: int | None = None,
    ) -> None:
        vit = _build_source(source, input_size)
        super().__init__(
            vit.stem,
            vit.blocks,
            vit.pool,
            width=vit.width * len(modalities),
            token_width=vit.require_tokens(self),
            branches=vit.branches,
            sublayers=vit.sublayers,
            prefix_token_count=vit.prefix_token_count,
            **_get_preprocessing(vit),
        )
        self.modalities = tuple(modalities)
        self.stream_width = vit.width
        self._source = (vit,)  # a tuple is not registered as a submodule
        self.stream_state = StreamState()
        self.embeddings = nn.ParameterDict()
        if embeddings:
            token_shape = vit.block_shape(0)
            for name in modalities:
                self.embeddings[name] = nn.Parameter(torch.zeros(token_shape))

    def attach(self, adapter: nn.Module, index: int, branch: str | None = None) -> None:
        if hasattr(adapter, "made"):
            raise UserError(
                f"{type(adapter).__name__} makes a tensor for each image, but SharedStreams has "
                f"{len(self.modalities)} streams for each. Remove its entry from model.adapters."
            )
        super().attach(adapter, index, branch)

    def run_block(self, block: nn.Module, x: Tensor, for_pool: bool) -> Tensor:
        return self._source[0].run_block(block, x, for_pool=False)

    def forward_modalities(
        self, inputs: Mapping[str, Tensor], present: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        shape = (-1, len(self.modalities))
        images = torch.stack([_expand_to_rgb(inputs[name]) for name in self.modalities], dim=1)
        mask = stack_modalities(present, self.modalities)
        tokens = self(images.flatten(0, 1), stop=1)
        if self.embeddings:
            embeddings = torch.stack([*self.embeddings.values()])
            tokens = (tokens.unflatten(0, shape) + embeddings).flatten(0, 1)
        self.stream_state.present = mask
        tokens = self(tokens, start=1, stop=-1)
        vars(self.stream_state).clear()  # a traced tensor must not outlive the trace
        features = torch.where(mask[..., None], self.pool(tokens).unflatten(0, shape), 0)
        patches = tokens[:, self.prefix_token_count :].unflatten(0, shape)
        return features.flatten(1), {
            "modality_features": features,
            "modality_tokens": torch.where(mask[..., None, None], patches, 0),
        }
