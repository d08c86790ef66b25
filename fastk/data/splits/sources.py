"""Reads the datasets of a protocol."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastk.data.readers.public import MissingDatasetError, PublicDataset
from fastk.errors import UserError, format_list
from fastk.registry import DATASETS
from fastk.runtime.datasets.manifest import Manifest
from fastk.structures import Sample


def find_absent_datasets(datasets: Mapping[str, Mapping[str, Any]], data_root: str) -> list[str]:
    """Returns the titles of the public datasets that are absent, without reading any."""
    readers = (DATASETS.build(config, data_root=data_root) for config in datasets.values())
    return [
        reader.title
        for reader in readers
        if isinstance(reader, PublicDataset) and not reader.root.is_dir()
    ]


def read_datasets(
    datasets: Mapping[str, Mapping[str, Any]],
    data_root: str,
    unseen_attacks: Sequence[str] = (),
    column_synonyms: bool = True,
) -> tuple[list[Sample], list[str]]:
    """Returns the samples and caveats of all datasets. One error lists all the missing ones.

    Args:
        datasets: By name, configs of `DATASETS`.
        data_root: The directory that contains the public datasets.
        unseen_attacks: The protocol's unseen species, on which some official splits depend.
        column_synonyms: Whether a manifest's `person_id` is read as `subject`, and so on.
    """
    samples, caveats, missing = [], [], []
    for config in datasets.values():
        reader = DATASETS.build(config, data_root=data_root)
        if isinstance(reader, PublicDataset):
            reader.unseen_attacks = unseen_attacks
        if isinstance(reader, Manifest):
            reader.column_synonyms = column_synonyms
        try:
            dataset_samples = reader.read()
        except MissingDatasetError as error:
            missing.append(error)
        else:
            samples += dataset_samples
            caveats += reader.caveats(dataset_samples)
    if missing:
        raise UserError(
            "Missing datasets. They are licensed, so fastk cannot fetch them."
            f"{format_list(missing)}\n"
            "If they are elsewhere, pass --data-root. To try fastk without them, run "
            "`make demo`, or: fastk train ccpe/demo"
        )
    return samples, caveats


def read_dataset(dataset: Mapping[str, Any]) -> tuple[str, list[Sample], list[str]]:
    """Returns the name, samples and caveats of `dataset`, a config of `DATASETS`."""
    name = Path(dataset.get("root") or dataset["type"]).name
    return name, *read_datasets({name: dataset}, "data")
