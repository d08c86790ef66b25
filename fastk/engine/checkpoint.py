"""The state of an unfinished run, written atomically as safetensors and without pickle."""

import json
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fastk.engine.distributed import ranks
from fastk.errors import UserError
from fastk.runtime.common.files import write_atomically
from fastk.runtime.common.json_files import FORMAT, require_format


def _compute_checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(
            tensors[name].detach().reshape(-1).view(torch.uint8).numpy().data, checksum
        )
    return torch.tensor(checksum)


def write_state(state: Mapping[str, Any], file: Path) -> None:
    """Writes `state` as safetensors. The tensor "outline" holds its structure as JSON."""
    tensors: dict[str, Tensor] = {}

    def encode_node(node: Any) -> Any:
        if isinstance(node, Tensor):
            name = str(len(tensors))
            # Always copy: safetensors rejects tensors that share memory.
            tensors[name] = node.detach().to("cpu", copy=True).contiguous()
            return {"tensor": name}
        if isinstance(node, Mapping):  # as pairs, since an optimizer's keys are integers
            return {"items": [[key, encode_node(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return [encode_node(item) for item in node]
        return node

    try:
        structure = bytearray(json.dumps(encode_node(state)).encode())
    except TypeError as error:
        raise UserError(
            f"A checkpoint can hold only tensors, numbers, strings, lists and dicts: {error}"
        ) from None
    tensors["outline"] = torch.frombuffer(structure, dtype=torch.uint8)
    save_file(tensors | {"crc32": _compute_checksum(tensors)}, file)


def read_state(file: Path, device: torch.device | str = "cpu") -> dict[str, Any]:
    """Returns the state that `write_state` wrote to `file`, with its tensors on `device`."""

    def decode_node(node: dict[str, Any]) -> Any:
        if "tensor" in node:
            # Always copy: a memory-mapped tensor would keep the file open.
            return tensors[node["tensor"]].to(device, copy=True)
        return dict(node["items"])

    try:
        tensors = load_file(file)
        if "crc32" in tensors and tensors.pop("crc32") != _compute_checksum(tensors):
            raise ValueError("its checksum differs")
        return json.loads(tensors["outline"].numpy().tobytes(), object_hook=decode_node)
    except KeyError, SafetensorError, ValueError:
        raise UserError(f"{file} is damaged. Delete it to start this run again.") from None


class Checkpoint:
    """A run's checkpoint file.

    Attributes:
        step: The step of the last save or resume.
        saved_at: The `time.monotonic()` of the last save.
        context: Saved with every state: the cross-validation fold and the earlier folds' scores.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path = path
        self.device = device
        self.step = 0
        self.saved_at = time.monotonic()
        self.context: dict[str, Any] = {}

    def load(self) -> dict[str, Any] | None:
        """Returns the saved state, or None if the file does not exist."""
        if not ranks.run_on_rank_zero(self.path.exists):
            return None
        state = require_format(read_state(self.path, self.device), self.path)
        if state["device"] != self.device.type:  # the optimizer's state depends on the device type
            raise UserError(
                f"This run started on {state['device']} and cannot resume on {self.device.type}."
            )
        if state["processes"] != ranks.get_world_size():  # the batches depend on the world size
            raise UserError(
                f"This run started with {state['processes']} processes "
                f"and cannot resume with {ranks.get_world_size()}."
            )
        return state

    @contextmanager
    def report_write_errors(self, path: Path) -> Iterator[None]:
        """Converts an error in writing `path` to a UserError that names the last saved step."""
        try:
            yield
        except (OSError, SafetensorError) as error:
            status = "Nothing was saved"
            if self.step:
                status = f"The checkpoint of step {self.step} is kept"
            raise UserError(
                f"{path} could not be written: {error}\n"
                f"{status}. Free some disk space, and continue with --resume."
            ) from None

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Saves `state` as the state after `step` steps. Only rank 0 writes."""
        header = {"format": FORMAT, "device": self.device.type, "processes": ranks.get_world_size()}
        if ranks.get_rank() == 0:
            with self.report_write_errors(self.path), write_atomically(self.path) as temporary_path:
                write_state({**header, "iter": step, **self.context, **state}, temporary_path)
        self.step = step
        self.saved_at = time.monotonic()
