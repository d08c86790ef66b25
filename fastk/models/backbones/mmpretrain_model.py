"""Any mmpretrain backbone, as one block: `dict(type="mmpretrain.ResNet", depth=18, ...)`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from fastk.common.patching import patch_attribute
from fastk.errors import UserError, suggest_name
from fastk.models.backbones.backbone import Backbone, check_input_size
from fastk.models.weights import load_weights_strictly, read_weights
from fastk.registry import BACKBONES

LAYER_MODULE_PREFIXES = ("torch.nn.", "mmcv.cnn.", "mmpretrain.models.utils.")
CLASSIFIER_PREFIXES = ("fc.", "head.")
# TIMMBackbone passes these to timm, which reads or writes the paths in them.
TIMM_FILE_OPTIONS = ("checkpoint_path", "cache_dir", "pretrained_cfg", "pretrained_cfg_overlay")


class PooledModel(nn.Module):
    """Averages a model's last output over its positions."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        x = self.model(images)
        while isinstance(x, list | tuple):
            x = x[-1]
        if x.ndim == 4:  # feature maps [B, C, H, W]
            return x.mean(dim=(2, 3))
        if x.ndim == 3:  # tokens [B, N, W]
            return x.mean(dim=1)
        return x


def _iterate_type_names(options: object) -> Iterator[Any]:
    """Yields the value of every key in nested options that mmpretrain looks up in a registry."""
    if isinstance(options, Mapping):
        if "type" in options:
            yield options["type"]
        if isinstance(options.get("norm_layer"), str):
            yield options["norm_layer"]
        yield from _iterate_type_names(list(options.values()))
    elif isinstance(options, list | tuple):
        for item in options:
            yield from _iterate_type_names(item)


def _check_timm_options(options: Mapping[str, Any]) -> None:
    """Raises if the options of TIMMBackbone name a file, a directory or a hub repository."""
    keys = [key for key in TIMM_FILE_OPTIONS if options.get(key)]
    if ":" in str(options.get("model_name")):  # "hf-hub:" or "local-dir:"
        keys.append("model_name")
    if keys:
        raise UserError(
            f"mmpretrain.TIMMBackbone has {keys[0]}={options[keys[0]]!r}; expected no path or "
            "repository. Use the backbone TimmModel, and set its `pretrained`."
        )


def _build_backbone(name: str, options: Mapping[str, Any]) -> Any:
    try:
        from mmpretrain.models import backbones
        from mmpretrain.registry import MODELS
    except ImportError as error:
        raise UserError(
            f"mmpretrain.{name} needs the mmpretrain extra ({error}). "
            'In the directory of its source, run: pip install ".[mmpretrain]"'
        ) from None
    if name not in backbones.__all__:
        raise UserError(
            f"mmpretrain has no backbone '{name}'. {suggest_name(name, backbones.__all__)}"
        )
    if "init_cfg" in options:
        raise UserError(
            f"init_cfg={options['init_cfg']} is not supported, because it ignores mismatched "
            "weights. Set `pretrained` instead."
        )
    if name == "TIMMBackbone":
        _check_timm_options(options)
    # MMEngine would import and call any dotted name in a saved run's config. The registry also has
    # functions that call transformers' `from_pretrained`, with any `trust_remote_code`.
    for layer in _iterate_type_names(options):
        layer_class = isinstance(layer, str) and "." not in layer and MODELS.get(layer)
        is_module_class = isinstance(layer_class, type) and issubclass(layer_class, nn.Module)
        if not (is_module_class and layer_class.__module__.startswith(LAYER_MODULE_PREFIXES)):
            raise UserError(
                f"The options of mmpretrain.{name} have type={layer!r}; expected a layer."
            )
    try:
        return getattr(backbones, name)(**options)
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"mmpretrain.{name} has invalid options: {error}") from None


@BACKBONES.register_module("mmpretrain")
class MMPretrainModel(Backbone):
    """An mmpretrain backbone as one block: images [B, 3, H, W] to features [B, width].

    Args:
        name: The class in mmpretrain. A config gives it as `type="mmpretrain.NAME"`.
        pretrained: A weights file, a URL, a hub repository, or None for random weights.
        options: The arguments of that class. A config writes them next to `type`.
        input_size: The images' width and height, which mmpretrain's backbones do not state.
        mean: The mean of each colour channel, for normalisation.
        std: The standard deviation of each colour channel.
    """

    def __init__(
        self,
        name: str,
        pretrained: str | None,
        options: Mapping[str, Any],
        input_size: int = 224,
        mean: Sequence[float] = IMAGENET_DEFAULT_MEAN,
        std: Sequence[float] = IMAGENET_DEFAULT_STD,
    ) -> None:
        check_input_size(input_size)
        model = _build_backbone(name, options)
        if pretrained:
            weights = read_weights(str(pretrained))
            # A classifier's checkpoint has either a "backbone." prefix, or no prefix and a head.
            backbone_weights = {
                key.removeprefix("backbone."): tensor
                for key, tensor in weights.items()
                if key.startswith("backbone.")
            }
            if not backbone_weights:
                backbone_weights = {
                    key: tensor
                    for key, tensor in weights.items()
                    if not key.startswith(CLASSIFIER_PREFIXES)
                }
            load_weights_strictly(model, backbone_weights, pretrained)
        else:
            # MMEngine writes a line per parameter directly to the log file, whatever the log level.
            with patch_attribute(model, "_dump_init_info", lambda: None):
                model.init_weights()
        block = PooledModel(model).eval()
        with torch.no_grad():
            width = block(torch.zeros(1, 3, input_size, input_size)).shape[1]
        super().__init__(
            nn.Identity(),
            [block.train()],
            nn.Identity(),
            width=width,
            input_size=input_size,
            mean=mean,
            std=std,
        )
