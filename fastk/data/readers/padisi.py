"""PADISI-Face (Rostami et al., 2021), as its multi-spectral release."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from fastk.data.readers.public import Counts, NameFields, PublicDataset
from fastk.errors import UserError
from fastk.registry import DATASETS
from fastk.runtime.datasets.tables import read_table
from fastk.runtime.modalities import DEPTH, INFRARED
from fastk.structures import DatasetAnnotations, PlaneSource, Sample

SPECIES = {  # by the start of `ground_truth`; its last two digits are the instrument
    "m000": "",
    "m501": "funny_eyes",
    "m502": "paper",
    "m503": "mannequin",
    "m504": "half_mask",
    "m505": "transparent_mask",
    "m506": "makeup",
    "m507": "silicone",
    "m508": "paper_glasses",
    "m509": "tattoo",
}
SPLITS = {"train": "train", "valid": "dev", "test": "test"}
CHANNELS = {DEPTH: 4, INFRARED: 3}
FOLD_COUNTS: Sequence[Counts] = (
    {"train": (597, 493), "dev": (145, 127), "test": (363, 304)},
    {"train": (596, 482), "dev": (148, 127), "test": (361, 315)},
    {"train": (581, 494), "dev": (143, 125), "test": (381, 305)},
)
FACE_CROP = DatasetAnnotations("crop")


def _parse_species(cell: str) -> str:
    if not (re.fullmatch(r"m\d{5}", code := cell.lower()) and code[:4] in SPECIES):
        raise ValueError("is neither m00000 nor an attack from m501SS to m509SS")
    return SPECIES[code[:4]]


def _parse_split(cell: str) -> str:
    if cell.lower() not in SPLITS:
        raise ValueError(f"is none of {', '.join(SPLITS)}")
    return SPLITS[cell.lower()]


@DATASETS.register_module("padisi")
class PadisiFace(PublicDataset):
    """PADISI-Face, with one sample per NPZ capture. The owner's CSV files give labels and splits.

    The colour-only release is a pickle, which can run code, and is never loaded.

    Args:
        root: The dataset's directory. By default it is found under `data_root`.
        fold: The owner's partition: 0, 1 or 2. MMDG's lists are partition 0.
    """

    domain = "padisi"
    title = "PADISI-Face"
    request_url = "https://github.com/vimal-isi-edu/PADISI_USC_Dataset"
    directory_pattern = r"padisi(?!.*finger).*"
    layouts = (r"(?:id_[0-9a-f]+_)?(?P<trial>[0-9a-z]{8})(?:_face_\w+)?",)
    suffixes = (".npz",)
    example = "ID_<transaction_id>_<trial_id>_<trial_name>.npz of the multi-spectral release"
    unit = "images"

    def __init__(self, root: str | None = None, data_root: str = "data", fold: int = 0) -> None:
        super().__init__(root, data_root)
        if type(fold) is not int or fold not in range(len(FOLD_COUNTS)):
            raise UserError(f"{self.title} has {fold=}; expected 0, 1 or 2.")
        self.fold = fold

    def _read_column(self, name: str, column: str, parse: Callable[[str], str]) -> dict[str, str]:
        """Returns the parsed `column` of the owner's file padisi_USC_FACE_`name`.csv, by trial."""
        file_name = f"padisi_USC_FACE_{name}.csv"
        if not (files := self.find_files(re.escape(file_name))):
            raise UserError(
                f"{self.root} has no {file_name}. Copy the directory data/face_partitions into "
                f"it, from {self.request_url}"
            )
        table = read_table(files[0], ("trial_id", column))
        values: dict[str, str] = {}
        trials = table.parse_column("trial_id", str.lower)
        for row, value in enumerate(table.parse_column(column, parse)):
            if values.setdefault(trials[row], value) != value:
                raise table.create_error(row, f"trial {trials[row]} has another {column} above")
        return values

    @cached_property
    def _annotations(self) -> dict[str, tuple[str, str, str]]:
        """The attack, person and split of each trial."""
        attacks = self._read_column("ground_truth", "ground_truth", _parse_species)
        people = self._read_column("ground_truth", "participant_id", str)
        partition = f"dataset_partition_3folds_part{self.fold}"
        splits = self._read_column(partition, "partition_name", _parse_split)
        return {
            trial: (attacks[trial], people[trial], splits[trial])
            for trial in attacks.keys() & splits.keys()
        }

    def parse_sample(self, path: Path, name: NameFields) -> Sample | None:
        if (trial := name["trial"]) not in self._annotations:
            return None
        attack, person, split = self._annotations[trial]
        return self.create_sample(path, attack, person, trial, split, shipped=FACE_CROP)

    def find_planes(self, sample: Sample) -> tuple[PlaneSource, ...]:
        return tuple(PlaneSource(name, sample.path, channel) for name, channel in CHANNELS.items())

    def get_expected_counts(self, samples: Sequence[Sample]) -> tuple[Counts, Sequence[Sample]]:
        return FOLD_COUNTS[self.fold], samples
