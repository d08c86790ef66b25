"""Selects the reader for the path of a user's data."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from fastk.errors import UserError
from fastk.runtime.datasets.folder import Folder
from fastk.runtime.datasets.manifest import Manifest
from fastk.runtime.datasets.reader import Reader
from fastk.runtime.datasets.samples import Sample

READER_TYPES: dict[str, type[Reader]] = {"folder": Folder, "manifest": Manifest}


def make_dataset_config(
    data: str | Path | None, live_label: str | None = None
) -> dict[str, Any] | None:
    """Returns the reader config for `data`, a directory or a manifest; None if `data` is None.

    `live_label` is the code that means live, for a manifest whose labels are codes.
    """
    if data is None:
        return None
    if not isinstance(data, str | PathLike):
        raise UserError(
            f"data is the path of a directory or manifest, not a {type(data).__name__}."
        )
    if not (data and (path := Path(data).expanduser().absolute()).exists()):
        raise UserError(f"There is no folder or manifest '{data}'.")
    if path.is_dir():
        return {"type": "folder", "root": str(path)}
    label = None if live_label is None else str(live_label)
    return {"type": "manifest", "root": str(path), "live_label": label}


def read_user_data(dataset: Mapping[str, Any]) -> tuple[str, list[Sample], list[str]]:
    """Returns the name, samples and notes of a result of `make_dataset_config`."""
    options = {**dataset}
    reader = READER_TYPES[options.pop("type")](**options)
    samples = reader.read()
    return Path(dataset["root"]).name, samples, reader.caveats(samples)
