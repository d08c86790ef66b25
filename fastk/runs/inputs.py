"""Digests of the files that a run reads, by content and not by path."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastk.cache.storage import hash_file_cached
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.media.discovery import walk_files
from fastk.structures import PIXEL_TARGET, Sample

# Hooks are excluded, because their paths are outputs.
INPUT_SECTIONS = ("model", "captioner", "augment", "train_cfg", "load_from")
DIRECTORY_OPTIONS = ("pretrained", "model", "name")  # may name a directory of weights


def hash_file_if_readable(path: Path) -> str | None:
    """Returns the SHA-256 of a file, or None if it cannot be read."""
    try:
        return hash_file_cached(path)
    except OSError:
        return None


def _iter_file_digests(node: Any, key: str) -> Iterator[tuple[str, str | None]]:
    if isinstance(node, Mapping | list | tuple):
        children = node.items() if isinstance(node, Mapping) else enumerate(node)
        for name, value in children:
            if name != "type":
                yield from _iter_file_digests(value, f"{key}.{name}")
    elif isinstance(node, str | Path) and os.path.isfile(node):
        yield key, hash_file_if_readable(Path(node))
    elif isinstance(node, str | Path) and os.path.isdir(node):
        if key == "load_from":
            weight_files = sorted(Path(node).glob("**/*.safetensors"))
            yield key, hash_values([*map(hash_file_if_readable, weight_files)])
        elif key.rpartition(".")[2] in DIRECTORY_OPTIONS:
            yield key, hash_values([*map(hash_file_if_readable, walk_files(Path(node)))])


def hash_config_files(config: Mapping[str, Any]) -> dict[str, str | None]:
    """Returns the digests of the weights and caption files that a config names, by dotted key."""
    sections = {key: config.get(key) for key in INPUT_SECTIONS}
    sections["protocol.crop"] = config["protocol"].get("crop")
    return dict(pair for key, node in sections.items() for pair in _iter_file_digests(node, key))


def hash_splits(
    splits: Mapping[str, list[Sample]],
    get_digest: Callable[[Path], str | None] = hash_file_if_readable,
    modalities: Collection[str] = (),
) -> dict[str, str]:
    """Returns each split's digest: of its files' contents, labels and face annotations.

    Depth and infrared files count only if they are among `modalities`.
    """

    def describe_sample(sample: Sample) -> list[Any]:
        labels = sample.live, sample.attack, sample.domain, sample.subject, sample.video
        files = [sample.path]
        if annotations := sample.shipped:
            files += annotations.later_frames
            if annotations.boxes:
                files.append(annotations.boxes[0])
        for plane in sample.planes:
            if plane.name in (*modalities, PIXEL_TARGET):
                files += [plane.path, *plane.later_frames]
        return [[*map(get_digest, files)], labels, sample.position, sample.extra]

    return {name: hash_values([*map(describe_sample, samples)]) for name, samples in splits.items()}
