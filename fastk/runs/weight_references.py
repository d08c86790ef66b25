"""Tensors that a run shares with public weights, stored as references to a pinned Hub file.

A tensor is matched by its bytes and not by its name. So restoring it needs no model library, and a
tensor that training or loading changed is never referred to.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastk.errors import UserError
from fastk.models.weights import REPOSITORY_PATTERN, list_public_sources
from fastk.runtime.common.downloads import translate_download_errors
from fastk.runtime.common.files import hash_file
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.common.json_files import read_json, require_keys
from fastk.runtime.model_files import FILES, Source, find_models

PART_COUNTS = (1, 3)  # a fused QKV projection is three public tensors
MIN_SHARED_FRACTION = 0.1  # of a public file's bytes; less is not worth its download
SOURCE_PATTERNS = {
    "sha256": r"[0-9a-f]{64}",
    "repository": REPOSITORY_PATTERN,
    "revision": r"[0-9a-f]{40}",
    "file": r"\w[\w.-]*\.safetensors",
}
DOWNLOAD_ADVICE = "To need no download, save the run again with --self-contained."


@dataclass(frozen=True)
class WeightReference:
    """The tensors of a run that one public file holds.

    Attributes:
        tensors: By state-dict key, its `shape`, and the `keys` in `source` that it concatenates.
    """

    source: Source
    tensors: dict[str, dict[str, list[Any]]]

    def __str__(self) -> str:
        return f"{self.source.repository}@{self.source.revision}/{self.source.file}"


def _find_source_file(source: Source) -> Path:
    """Returns the local file of `source`, after downloading it if necessary."""
    if names := [name for name, known_source in FILES.items() if known_source == source]:
        return find_models(names)[0]  # which also looks in FASTK_MODELS
    with translate_download_errors(f"The public weights {source.repository}", DOWNLOAD_ADVICE):
        # The cached file comes first: without a revision, it is the one that training read.
        location = source.repository, source.file
        cached = try_to_load_from_cache(*location, revision=source.revision or None)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(*location, revision=source.revision or None))


def _hash_tensor(tensor: Tensor) -> str:
    return hash_values(tensor.detach().to("cpu", torch.float32).reshape(-1).numpy())


def _match_tensors(state: Mapping[str, Tensor], file: Path) -> dict[str, dict[str, list[Any]]]:
    with safe_open(file, "pt") as public:
        keys_by_digest = {_hash_tensor(public.get_tensor(key)): key for key in public.offset_keys()}
    matches = {}
    for name, tensor in state.items():
        for part_count in PART_COUNTS if tensor.dtype == torch.float32 else ():
            parts = tensor.reshape(-1).chunk(part_count)
            keys = [keys_by_digest.get(_hash_tensor(part)) for part in parts]
            if all(keys):
                matches[name] = {"keys": keys, "shape": [*tensor.shape]}
                break
    return matches


def find_references(
    state: Mapping[str, Tensor], model_config: Mapping[str, Any]
) -> tuple[list[WeightReference], list[str]]:
    """Finds the tensors of `state` in the public files that `model_config` starts from.

    Returns the references, and a note on each file that is not available.
    """
    references, notes, remaining = [], [], {**state}
    for source in list_public_sources(model_config):
        try:
            file = _find_source_file(source)
            tensors = _match_tensors(remaining, file)
        except UserError, SafetensorError:
            notes.append(
                f"{source.repository}/{source.file} is not available, so its weights were copied."
            )
            continue
        if sum(state[name].nbytes for name in tensors) < MIN_SHARED_FRACTION * file.stat().st_size:
            continue
        pinned = source
        if source.sha256:
            _verify_source_file(source, file)
        else:  # the Hub's cache has a directory for each commit
            pinned = replace(source, sha256=hash_file(file), revision=file.parent.name)
        references.append(WeightReference(pinned, tensors))
        remaining = {name: tensor for name, tensor in remaining.items() if name not in tensors}
    return references, notes


def _verify_source_file(source: Source, file: Path) -> None:
    if hash_file(file) != source.sha256:
        raise UserError(
            f"{file} is not {source.file} of {source.repository}@{source.revision}: its SHA-256 "
            "differs. Delete it, and download it again."
        )


def serialize_references(references: list[WeightReference]) -> dict[str, Any]:
    return {"references": [*map(asdict, references)]}


def _read_references(file: Path) -> Iterator[WeightReference]:
    for entry in require_keys(read_json(file), file, {"references": list})["references"]:
        source = Source(**entry["source"])
        for key, pattern in SOURCE_PATTERNS.items():
            if not re.fullmatch(pattern, value := getattr(source, key)):
                raise ValueError(f"{key} is {value!r}")
        yield WeightReference(source, entry["tensors"])


def iterate_referenced_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields the keys and tensors that the JSON `file` refers to. It downloads what is missing."""
    try:
        for reference in _read_references(file):
            source_file = _find_source_file(reference.source)
            _verify_source_file(reference.source, source_file)
            with safe_open(source_file, "pt") as public:
                for name, entry in reference.tensors.items():
                    parts = [public.get_tensor(key).float().reshape(-1) for key in entry["keys"]]
                    yield name, torch.cat(parts).reshape(entry["shape"])
    except (
        AttributeError,
        KeyError,
        RuntimeError,
        SafetensorError,
        TypeError,
        ValueError,
    ) as error:
        raise UserError(f"{file} is damaged: {error!r}") from None
