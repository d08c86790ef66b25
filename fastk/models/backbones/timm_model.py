"""Any timm model. ViTs, ResNets and DenseNets are divided into blocks; any other is one block."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import timm
from timm.models import Eva, VisionTransformer, eva, vision_transformer
from torch import Tensor, nn

from fastk.errors import UserError, suggest_name
from fastk.models.backbones.backbone import Backbone, check_input_size, check_normalization
from fastk.models.backbones.timm_segments import (
    accept_single_block_keys,
    run_timm_block,
    split_model,
)
from fastk.models.clip import PRETRAINED_ADVICE
from fastk.models.initialization import skip_overwritten_initialization
from fastk.models.weights import convert_to_timm_keys, load_weights_strictly, read_weights
from fastk.registry import BACKBONES
from fastk.runtime.common.downloads import translate_download_errors


def _create_model(name: str, pretrained: bool, options: Mapping[str, Any]) -> nn.Module:
    try:
        # With num_classes=0 timm would load non-strictly, so the classifier is removed afterwards.
        with (
            translate_download_errors(f"The weights of {name}", PRETRAINED_ADVICE),
            skip_overwritten_initialization(is_pretrained=False),
        ):
            model = timm.create_model(name, pretrained, **options)
    except (AssertionError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"{name} could not be built with pretrained={pretrained}: {str(error)[:400]}\n"
            f"{PRETRAINED_ADVICE}"
        ) from None
    model.reset_classifier(0)
    return model


def _load_weights(model: Any, source: str) -> None:
    weights = convert_to_timm_keys(read_weights(source))
    # Both filters resample the position embedding.
    if isinstance(model, VisionTransformer):
        weights = vision_transformer.checkpoint_filter_fn(weights, model)
    elif isinstance(model, Eva):
        weights = eva.checkpoint_filter_fn(weights, model)
    classifier_names = model.pretrained_cfg["classifier"] or ()
    if isinstance(classifier_names, str):
        classifier_names = [classifier_names]
    prefixes = tuple(f"{name}." for name in classifier_names)
    weights = {key: tensor for key, tensor in weights.items() if not key.startswith(prefixes)}
    load_weights_strictly(model, weights, source)


@BACKBONES.register_module()
class TimmModel(Backbone):
    """A timm model without its classifier: images [B, 3, H, W] to features [B, width].

    Args:
        name: The model's name in timm. Its weights tag decides the default normalisation.
        pretrained: True for timm's weights; a file, URL or hub repository; or None for random ones.
        input_size: The images' width and height. By default it is that of the pretrained model.
        architecture: Numeric arguments for the model's constructor, such as `depth`.
        random_blocks: The indices of blocks that start from random weights.
        first_blocks: Keeps only this many blocks of a ViT, a ResNet or a DenseNet.
        mean: The mean of each colour channel. It overrides that of the weights.
        std: The standard deviation of each colour channel. It overrides that of the weights.
        legacy_blocks: Keeps a DenseNet, or a ViT of any class but `VisionTransformer`, as one
            block. Runs of formats 1 and 2 set it.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool | str | None,
        input_size: int | None = None,
        architecture: Mapping[str, Any] | None = None,
        random_blocks: Sequence[int] = (),
        first_blocks: int | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        legacy_blocks: bool = False,
    ) -> None:
        check_normalization(mean, std)
        check_input_size(input_size)
        model_name, _, tag = name.partition(".")
        tagged_names = timm.list_pretrained(f"{model_name}.*")
        if not timm.is_model(model_name) or (tag and name not in tagged_names):
            if "/" in name:
                hint = "For a checkpoint of transformers, use the backbone TransformersModel."
            elif tagged_names:
                hint = suggest_name(name, tagged_names)
            else:
                hint = suggest_name(model_name, timm.list_models())
            raise UserError(f"timm has no model '{name}'. {hint}")
        options = {**(architecture or {})}
        for key, value in options.items():  # timm's non-numeric options can load files
            values = value if isinstance(value, list | tuple) else [value]
            if not all(isinstance(item, int | float) for item in values):
                raise UserError(f"architecture has {key}={value}; expected only numbers.")
        pretrained_config = timm.get_pretrained_cfg(name)
        if input_size and pretrained_config and pretrained_config.fixed_input_size:
            options["img_size"] = input_size
        model: Any = _create_model(name, pretrained is True, options)
        if pretrained and pretrained is not True:
            _load_weights(model, str(pretrained))

        data_config = timm.data.resolve_model_data_config(model)
        input_size = input_size or data_config["input_size"][-1]
        segments = split_model(model, input_size, legacy_blocks)
        super().__init__(
            segments.stem,
            segments.blocks,
            segments.pool,
            width=model.head_hidden_size,
            input_size=input_size,
            mean=mean or data_config["mean"],
            std=std or data_config["std"],
            **segments.layout,
        )
        is_distilled = hasattr(model, "dist_token")  # it pools two tokens
        self.pools_class_token = (
            bool(self.token_width) and model.global_pool == "token" and not is_distilled
        )
        accept_single_block_keys(self, model)
        if indices := self.block_indices(random_blocks):
            untrained_model = _create_model(name, False, options)
            untrained = split_model(untrained_model, input_size, legacy_blocks).blocks
            for index in indices:
                self.blocks[index] = untrained[index]
        if first_blocks is not None:
            (last_index,) = self.block_indices([first_blocks - 1])
            del self.blocks[last_index + 1 :]
            if self.feature_maps:
                self.width = self.block_shape(-1)[0]

    def forward_intermediates(
        self, x: Tensor, start: int, blocks: Collection[int]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """If the model is a single block, `blocks` indexes timm's `forward_intermediates`."""
        model: Any = self.blocks[0]
        if not blocks or self.token_width or self.feature_maps:
            return super().forward_intermediates(x, start, blocks)
        try:
            x, maps = model.forward_intermediates(self(x, start, 1))
            return model.forward_head(x), {index: maps[index] for index in blocks}
        except (AttributeError, IndexError) as error:
            raise UserError(
                f"This timm model cannot return the outputs of blocks {blocks}: {error}"
            ) from None

    def run_block(self, block: Any, x: Tensor, for_pool: bool) -> Tensor:
        if not (for_pool and self.pools_class_token and type(block) is vision_transformer.Block):
            return run_timm_block(self.stem, block, x)
        # Only the class token is pooled, so the MLP skips the other tokens.
        attended = block.attn(block.norm1(x))[:, :1]
        x = x[:, :1] + block.drop_path1(block.ls1(attended))
        return x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
