"""A transformers checkpoint. ViTs are divided into blocks; any other vision model is one block."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones.backbone import (
    Backbone,
    Segments,
    check_input_size,
    check_normalization,
)
from fastk.models.backbones.transformers_segments import (
    VIT_LAYOUTS,
    ViTStem,
    create_text_encoder,
    split_vit,
)
from fastk.models.hub import translate_checkpoint_errors
from fastk.models.initialization import IS_RESTORING_WEIGHTS
from fastk.models.text_encoder import TEXT_ENCODER_ADVICE, TextEncoder
from fastk.registry import BACKBONES

# A ViT's feature does not depend on these, and classifier checkpoints lack them.
UNUSED_VIT_WEIGHTS = ("pooler.dense.", "embeddings.mask_token")


class PooledOutput(nn.Module):
    """Runs a whole model, and returns its `pooler_output` as [B, width]."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images).pooler_output.flatten(1)


def _read_config(name: str, revision: str) -> Any:
    """Returns the checkpoint's config. Raises if it is not that of a supported model."""
    from transformers import AutoConfig, PreTrainedConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    with translate_checkpoint_errors("config", name):
        model_type = PreTrainedConfig.get_config_dict(name, revision=revision)[0].get("model_type")
        # timm_wrapper passes arbitrary arguments from config.json to timm, which can load files.
        other_types = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.keys() - {"timm_wrapper"}
        if model_type not in VIT_LAYOUTS.keys() | other_types:
            raise UserError(
                f"name={name!r} has {model_type=} in its config.json; expected an image "
                f"classifier of transformers, or one of {', '.join(VIT_LAYOUTS)}. For a timm or "
                "open_clip model, use the backbone TimmModel or OpenClipViT."
            )
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def _read_preprocessing(name: str, revision: str) -> tuple[Any, Sequence[float], Sequence[float]]:
    """Returns the image processor's output size, or None if it has none, its mean and its std."""
    from transformers import AutoImageProcessor

    with translate_checkpoint_errors("image processor", name):
        processor = AutoImageProcessor.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    sizes = dict((processor.crop_size if processor.do_center_crop else processor.size) or {})
    size = sizes.get("height") or sizes.get("shortest_edge")
    if not processor.do_normalize:
        return size, (0.0,) * 3, (1.0,) * 3
    return size, processor.image_mean, processor.image_std


def _get_native_size(vision_config: Any) -> int:
    """Returns the config's image size; for NaFlex, that of a square of `num_patches`."""
    if hasattr(vision_config, "num_patches"):
        return isqrt(vision_config.num_patches) * vision_config.patch_size
    return vision_config.image_size


def _build_model(config: Any, source: str | None, revision: str) -> Any:
    """Returns the model of `config` in eval mode, with the weights of `source` or random ones."""
    from transformers import AutoModel
    from transformers.initialization import no_init_weights

    is_vit = config.model_type in VIT_LAYOUTS
    # Always explicit: the implementation that config.json names could be code on the hub.
    options = {
        "attn_implementation": "sdpa" if is_vit else "eager",
        "dtype": torch.float32,
        "trust_remote_code": False,
    }
    if not source:
        # Only for ViTs, whose non-persistent buffers are known to be set by their constructors.
        with no_init_weights() if is_vit and IS_RESTORING_WEIGHTS.get() else nullcontext():
            return AutoModel.from_config(config, **options).eval()
    with translate_checkpoint_errors("weights", source):
        model, report = AutoModel.from_pretrained(
            source,
            config=config,
            revision=revision,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported below, by name
            **options,
        )
    keys = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if keys := sorted(key for key in keys if not (is_vit and key.startswith(UNUSED_VIT_WEIGHTS))):
        raise UserError(
            f"The weights '{source}' do not fit this {type(model).__name__}: {len(keys)} tensors "
            f"are missing or have another shape, such as {keys[0]}."
        )
    return model.eval()


def _wrap_whole_model(model: Any, name: str, input_size: int) -> tuple[Segments, int]:
    """Returns segments with `model` as the only block, and their output width."""
    block = PooledOutput(model)
    try:
        with torch.no_grad():
            width = block(torch.zeros(1, 3, input_size, input_size)).shape[1]
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"name={name!r} gives no pooler_output for images of {input_size=}: {error}"
        ) from None
    return Segments(nn.Identity(), [block], nn.Identity()), width


@BACKBONES.register_module()
class TransformersModel(Backbone):
    """A transformers vision or image-text model: images [B, 3, H, W] to features [B, width].

    The config, the image processor and the tokenizer are always read from `name`, even with
    `pretrained=None`. No code in the checkpoint is executed.

    Args:
        name: A hub repository, such as "facebook/dinov2-small", or a `save_pretrained` directory.
        pretrained: True for the weights of `name`; another repository or directory with weights
            for the same architecture; or None for random ones.
        input_size: The images' width and height. By default it is the image processor's.
        revision: The branch, tag or commit of `name`.
        projected: Whether to apply a CLIP's final projection into the text encoder's space.
        mean: The mean of each colour channel. It overrides the image processor's.
        std: The standard deviation of each colour channel. It overrides the image processor's.
    """

    path_options = ("name",)  # a saved run stores a directory's absolute path

    def __init__(
        self,
        name: str,
        pretrained: bool | str | None = True,
        input_size: int | None = None,
        revision: str = "main",
        projected: bool = True,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        check_normalization(mean, std)
        config = _read_config(name, revision)
        vision_config = getattr(config, "vision_config", config)
        if (num_channels := getattr(vision_config, "num_channels", 3)) != 3:
            raise UserError(f"name={name!r} has {num_channels=}; expected 3, for RGB images.")
        is_vit = config.model_type in VIT_LAYOUTS
        check_input_size(input_size, vision_config.patch_size if is_vit else 1)
        if not (input_size and mean and std):
            default_size, default_mean, default_std = _read_preprocessing(name, revision)
            input_size = input_size or default_size or _get_native_size(vision_config)
            mean, std = mean or default_mean, std or default_std
        if pretrained is True:
            model = _build_model(config, name, revision)
        else:
            model = _build_model(config, str(pretrained) if pretrained else None, "main")
        if is_vit:
            segments, width = split_vit(model, input_size, projected)
        else:
            segments, width = _wrap_whole_model(model, name, input_size)
        super().__init__(
            segments.stem,
            segments.blocks,
            segments.pool,
            width=width,
            input_size=input_size,
            mean=mean,
            std=std,
            **segments.layout,
        )
        self.train()
        self.pools_class_token = getattr(segments.pool, "pools_class_token", False)
        self.model_type = config.model_type
        # Not a submodule: FASModel creates and owns the text encoder if it has prompts.
        has_text_model = hasattr(model, "text_model")
        self._text_encoder_factory = (
            partial(create_text_encoder, model, name, revision) if has_text_model else None
        )

    def create_text_encoder(self) -> TextEncoder:
        if not self._text_encoder_factory:
            raise UserError(
                f"Prompts need a text encoder, and model_type={self.model_type!r} has none. "
                + TEXT_ENCODER_ADVICE
            )
        return self._text_encoder_factory().train()

    def run_block(self, block: nn.Module, x: Tensor, for_pool: bool) -> Tensor:
        if isinstance(self.stem, ViTStem):
            return block(x, **self.stem.get_block_arguments())
        return block(x)
