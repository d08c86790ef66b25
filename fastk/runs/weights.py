"""A run's weights: one file, or with frozen tensors in shared files or in public ones."""

import os
import shutil
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file, save_model
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.runs.directory import RunDirectory
from fastk.runs.weight_references import (
    find_references,
    iterate_referenced_tensors,
    serialize_references,
)
from fastk.runtime.common.files import hash_file, write_atomically

ENCODERS = ("backbone", "text_encoder", "branches")


def save_weights(model: nn.Module, directory: RunDirectory) -> None:
    """Writes all of `model`'s tensors to model.safetensors in `directory`."""
    with write_atomically(directory.weights) as temporary_path:
        save_model(model, str(temporary_path))
        shutil.copymode(directory.config, temporary_path)  # safetensors sets mode 0600


def _write_tensors(tensors: Mapping[str, Tensor], file: Path, directory: RunDirectory) -> None:
    # Cloned, because a file cannot hold two views of one storage.
    copies = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
    with write_atomically(file) as temporary_path:
        save_file(copies, temporary_path)
        shutil.copymode(directory.config, temporary_path)


def save_weights_with_references(
    model: nn.Module, model_config: Mapping[str, Any], directory: RunDirectory
) -> list[str]:
    """As `save_weights`, but refers to unchanged public weights. Returns notes on those."""
    state = model.state_dict()
    references, notes = find_references(state, model_config)
    for reference in references:
        megabytes = sum(state.pop(key).nbytes for key in reference.tensors) / 1e6
        notes.append(f"{megabytes:.0f} MB of unchanged weights refer to {reference}.")
    if references:
        directory.write_json(directory.weight_references, serialize_references(references))
    _write_tensors(state, directory.weights, directory)
    return notes


def _deduplicate_file(file: Path, store: Path) -> None:
    """Hard-links `file` to an identical file in `store`, if the file system supports it."""
    shared_file = store / f"{hash_file(file)}.safetensors"
    with suppress(OSError):
        store.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.link(file, shared_file)
        if not shared_file.samefile(file) and hash_file(shared_file) == shared_file.stem:
            with write_atomically(file) as temporary_path:
                os.link(shared_file, temporary_path)


def save_shared_weights(
    model: nn.Module, directory: RunDirectory, trained_keys: Set[str], store: Path
) -> None:
    """Writes each encoder's frozen tensors to a file in frozen/, and the rest to the weights file.

    Args:
        model: The trained model.
        directory: The run directory.
        trained_keys: The state-dict keys that training changes.
        store: The directory in which identical frozen files are hard-linked.
    """
    files: dict[Path, dict[str, Tensor]] = {directory.weights: {}}
    for key, tensor in model.state_dict().items():
        submodule = key.partition(".")[0]
        is_frozen = submodule in ENCODERS and key not in trained_keys
        file = directory.frozen / f"{submodule}.safetensors" if is_frozen else directory.weights
        files.setdefault(file, {})[key] = tensor
    for file, tensors in files.items():
        _write_tensors(tensors, file, directory)
        if file != directory.weights:
            _deduplicate_file(file, store)


def iterate_weights(directory: RunDirectory) -> Iterator[tuple[str, Tensor]]:
    """Yields each state-dict key and tensor of a finished run."""
    for file in directory.list_weight_files():
        try:
            yield from load_file(file).items()
        except SafetensorError as error:
            raise UserError(f"{file} is damaged: {error}") from None
    if references_file := directory.find_weight_references():
        yield from iterate_referenced_tensors(references_file)


def iterate_renamed_weights(
    directory: RunDirectory, model: nn.Module
) -> Iterator[tuple[str, Tensor]]:
    """As `iterate_weights`, but applies the `renamed_keys` of each backbone in `model`."""
    renamed_keys = {
        f"{name}.{stored_key}": f"{name}.{key}"
        for name, module in model.named_modules(remove_duplicate=False)
        for stored_key, key in getattr(module, "renamed_keys", {}).items()
    }
    for key, tensor in iterate_weights(directory):
        yield renamed_keys.get(key, key), tensor


def load_weights(model: nn.Module, directory: RunDirectory) -> None:
    """Loads the run's weights into `model`. Raises on a missing, unexpected or misshapen tensor."""
    state = dict(iterate_weights(directory))
    tensors = model.state_dict(keep_vars=True)
    stored = {id(tensor): state[key] for key, tensor in tensors.items() if key in state}
    # A tensor with two names may be stored under only one.
    state |= {
        key: stored[id(tensor)]
        for key, tensor in tensors.items()
        if key not in state and id(tensor) in stored
    }
    try:
        missing_keys, unexpected_keys = model.load_state_dict(state, strict=False)
        if missing_keys or unexpected_keys:
            raise RuntimeError(
                f"missing keys {sorted(missing_keys)[:3]}, unexpected keys {unexpected_keys[:3]}."
            )
    except RuntimeError as error:
        raise UserError(
            f"The weights of {directory.location} are damaged or do not fit the config: {error}"
        ) from None
