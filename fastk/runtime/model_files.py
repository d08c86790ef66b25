"""Pretrained models that are single files: where each comes from, and its checksum."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from fastk.errors import UserError, format_list
from fastk.runtime.common.downloads import download_file, find_download_cause
from fastk.runtime.common.files import hash_file

YUNET = "face_detection_yunet_2023mar.onnx"
SILENT_FACE_URL = (
    "https://raw.githubusercontent.com/minivision-ai/Silent-Face-Anti-Spoofing/"
    "b6d5f04ad78778917853b25c778acef6d5626d15/resources/anti_spoof_models/"
)


@dataclass(frozen=True)
class Source:
    """A file's SHA-256 and its Hugging Face repository. With none, it is in Silent-Face."""

    sha256: str
    repository: str = ""
    revision: str = ""
    file: str = "open_clip_model.safetensors"


FILES = {
    YUNET: Source(
        "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
        "opencv/face_detection_yunet",
        "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
        YUNET,
    ),
    "2.7_80x80_MiniFASNetV2.pth": Source(
        "a5eb02e1843f19b5386b953cc4c9f011c3f985d0ee2bb9819eea9a142099bec0"
    ),
    "4_0_0_80x80_MiniFASNetV1SE.pth": Source(
        "84ee1d37d96894d5e82de5a57df044ef80a58be2b218b5ed7cdfd875ec2f5990"
    ),
    "clip_vit_b32.safetensors": Source(
        "e6d1bd7789aa45192b3bf90570a789b478bae1b74ebcce7eddd908e83a2b7c31",
        "timm/vit_base_patch32_clip_224.openai",
        "a6f597a30f7b82c51704746581f9a4e41421e878",
    ),
}


def get_download_url(name: str) -> str:
    if not (source := FILES[name]).repository:
        return SILENT_FACE_URL + name
    return f"https://huggingface.co/{source.repository}/resolve/{source.revision}/{source.file}"


def _find_model_file(name: str) -> Path:
    """Returns the file's path in FASTK_MODELS or a cache, after downloading it if necessary."""
    directory = os.environ.get("FASTK_MODELS")
    if directory and (path := Path(directory, name).expanduser()).is_file():
        return path
    from huggingface_hub import constants, hf_hub_download

    if (source := FILES[name]).repository:
        return Path(hf_hub_download(source.repository, source.file, revision=source.revision))
    if not (path := user_cache_path("fastk") / "models" / name).is_file():
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        download_file(get_download_url(name), path, source.sha256)
    return path


def verify_model_file(name: str, path: Path) -> Path:
    if hash_file(path) != FILES[name].sha256:
        raise UserError(f"{path} is not {name}: its SHA-256 differs. Download it again.")
    return path


def find_models(names: Iterable[str]) -> list[Path]:
    """Returns each file from FASTK_MODELS, or downloads it. One error lists all that fail."""
    paths, missing = [], []
    for name in names:
        try:
            paths.append(_find_model_file(name))
        except Exception as error:  # hf_xet reports a failed transfer as a RuntimeError
            cause = find_download_cause(error) or error
            missing.append(f"{name}, from {get_download_url(name)}\n    Cause: {cause}")
    if missing:
        raise UserError(
            "These model files could not be downloaded. Save them under these names in one "
            f"directory, and set FASTK_MODELS to it:{format_list(missing)}"
        )
    return paths


def resolve_model_file(name: str) -> str:
    """The path of a file of `FILES`, once it is verified. Any other name is returned as it is."""
    return str(verify_model_file(name, *find_models([name]))) if name in FILES else name
