"""Loads pretrained weights from a file, a URL or the hub."""

import pickle
import re
from collections.abc import Mapping
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from zipfile import is_zipfile

import open_clip
import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from timm.models import get_pretrained_cfg, is_model, load_state_dict
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.runtime.common.downloads import download_file, translate_download_errors
from fastk.runtime.model_files import FILES, Source

Weights = dict[str, Tensor]
HUB_FILE = "model.safetensors"
REPOSITORY_PATTERN = r"\w[\w.-]*/\w[\w.-]*"
SOURCE_ADVICE = f"`pretrained` may be a weights file, or a directory that contains {HUB_FILE}."
TIMM_KEY_REPLACEMENTS = {  # for the ViT and DINOv2 checkpoints of transformers
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
    r"^classifier": "head",
}


def _read_legacy_format(content: bytes) -> Weights:
    """Reads torch's pre-1.6 format. That can execute code, so the checksum must be pinned."""
    if sha256(content).hexdigest() not in {source.sha256 for source in FILES.values()}:
        raise ValueError(
            "it is corrupt, or in torch's format from before 1.6, which can run code. If you trust "
            "it, convert it: torch.save(torch.load(FILE, 'cpu', weights_only=False), NEW_FILE)"
        )
    return torch.load(BytesIO(content), "cpu", weights_only=False)


def read_weights(source: str) -> Weights:
    """Reads a state dict.

    Args:
        source: A file, an HTTPS URL, or a hub repository or directory with model.safetensors.
    """
    path = Path(source).expanduser()
    try:
        if source.startswith("https://"):
            # torch's own download has no timeout, and caches a truncated response.
            path = Path(torch.hub.get_dir(), "checkpoints", Path(urlsplit(source).path).name)
            with translate_download_errors(f"The weights '{source}'", SOURCE_ADVICE):
                if not path.exists():
                    download_file(source, path)
            state = torch.hub.load_state_dict_from_url(
                source, map_location="cpu", weights_only=True
            )
            return state.get("state_dict", state)
        if not path.exists():
            with translate_download_errors(f"The weights '{source}'", SOURCE_ADVICE):
                path = Path(hf_hub_download(source, HUB_FILE))
        if path.is_file() and path.suffix != ".safetensors" and not is_zipfile(path):
            return _read_legacy_format(path.read_bytes())
        return load_state_dict(str(path / HUB_FILE if path.is_dir() else path))
    except (OSError, RuntimeError, ValueError, SafetensorError, pickle.PickleError) as error:
        raise UserError(
            f"The weights '{source}' could not be read: {str(error).strip()[:300]}\n{SOURCE_ADVICE}"
        ) from None


def _find_public_source(name: str, pretrained: bool | str, revision: str) -> Source | None:
    """Returns the Hub file of a component with these options. Only one of FILES is pinned."""
    if pretrained in FILES:
        return FILES[str(pretrained)]
    if pretrained is True:
        timm_config = get_pretrained_cfg(name) if is_model(name) else None
        repository = (timm_config.hf_hub_id or "") if timm_config else name
    elif tag_config := open_clip.get_pretrained_cfg(name, pretrained):
        return Source("", "/".join(tag_config.get("hf_hub", "").split("/")[:2]))
    else:
        repository = str(pretrained)
    return None if Path(repository).exists() else Source("", repository, revision, HUB_FILE)


def list_public_sources(config: Mapping[str, Any]) -> list[Source]:
    """Returns the Hub's safetensors files that the components of a `model` config start from."""
    sources = []
    if isinstance(pretrained := config.get("pretrained"), bool | str) and pretrained:
        name, revision = (str(config.get(key) or "") for key in ("name", "revision"))
        source = _find_public_source(name, pretrained, revision)
        if source and re.fullmatch(REPOSITORY_PATTERN, source.repository):
            sources.append(source)
    for child in config.values():
        if isinstance(child, Mapping):
            sources += list_public_sources(child)
    return [*dict.fromkeys(sources)]


def convert_to_timm_keys(weights: Weights) -> Weights:
    """Converts a transformers ViT's keys to timm's and fuses QKV. Returns other weights as is."""
    if not any("embeddings.patch_embeddings" in name for name in weights):
        return weights
    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in TIMM_KEY_REPLACEMENTS.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith(("pooler", "mask_token")):  # not used to extract features
            renamed[name] = tensor
    for name in [name for name in renamed if ".query." in name]:
        qkv = [renamed.pop(name.replace("query", kind)) for kind in ("query", "key", "value")]
        renamed[name.replace("query", "qkv")] = torch.cat(qkv)
    return renamed


def load_weights_strictly(module: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Loads `weights`, and raises a UserError unless all names and shapes match."""
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        details = "\n".join(line[:200] for line in str(error).splitlines()[1:4])
        raise UserError(
            f"The weights '{source}' do not fit this {type(module).__name__}:\n{details}"
        ) from None
