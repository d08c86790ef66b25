"""Checks that image features are compared only with text features of the same CLIP."""

from collections.abc import Mapping
from typing import Any

from fastk.errors import UserError
from fastk.models.fas_model import FASModel

Config = Mapping[str, Any]


def _get_clip_key(config: Config) -> tuple[Any, ...]:
    """Returns the options that identify a model's weights, with their defaults."""
    return (
        config.get("type", "OpenClipViT"),
        config.get("name"),
        str(config.get("pretrained", True)),
        config.get("revision", "main"),
        config.get("architecture") or {},
    )


def _get_embedding_source(backbone: Config) -> Config | None:
    """Returns the config of the network whose final embedding the backbone outputs, if any."""
    if backbone["type"] == "PooledBlocks":
        return _get_embedding_source(backbone["source"]) if backbone.get("embedding") else None
    return None if backbone.get("projected") is False else backbone


def _is_in_text_space(backbone: Config, model_config: Config) -> bool:
    image_source = _get_embedding_source(backbone)
    if not image_source:
        return False
    text_source = model_config.get("text_encoder") or model_config["backbone"]
    while text_source.get("type") == "PooledBlocks":
        text_source = text_source["source"]
    if image_source is text_source:  # the text encoder comes from this backbone
        return True
    return _get_clip_key(image_source) == _get_clip_key(text_source)


def require_shared_embedding_space(model: FASModel, model_config: Config) -> None:
    """Raises if a head or a loss compares text with image features of an unrelated encoder.

    A component lists such features in `compares_with_text`: "image", or the names of branches.
    Equal widths do not make two feature spaces comparable.
    """
    for component in (model.head, *model.losses.values()):
        for name in getattr(component, "compares_with_text", ()):
            branch = (model_config.get("branches") or {}).get(name) or {}
            backbone = branch.get("backbone") or model_config["backbone"]
            if not _is_in_text_space(backbone, model_config):
                raise UserError(
                    f"{type(component).__name__} compares image and text features directly, but "
                    f"the output of {backbone.get('name', backbone['type'])} is not in the text "
                    "encoder's embedding space. Use the projected image encoder and the text "
                    "encoder of one CLIP, or a component with a trained projection, such as "
                    "SimilarityHead with model.head.projection=True."
                )
