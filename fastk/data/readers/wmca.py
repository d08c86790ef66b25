"""WMCA (George et al., 2019), as its preprocessed RGB and CDIT releases."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import ClassVar

from fastk.data.readers.lists import read_list_rows
from fastk.data.readers.mmdg_lists import iterate_listed_frames
from fastk.data.readers.preprocessed import SPLIT_AND_LABEL
from fastk.data.readers.public import Counts, NameFields, PublicDataset
from fastk.errors import UserError
from fastk.registry import DATASETS
from fastk.runtime.datasets.labels import SPLITS
from fastk.runtime.modalities import DEPTH, INFRARED
from fastk.structures import DatasetAnnotations, PlaneSource, Sample

# By type and instrument, since the type alone does not give the species.
INSTRUMENTS: dict[str, dict[int, Sequence[int]]] = {
    "": {0: range(100)},
    "glasses": {1: (1, 4, 5, 6, 7, 15, 16)},
    "rigidmask": {1: (2, 13, 14), 2: range(12, 18)},
    "fakehead": {2: range(1, 8)},
    "papermask": {2: range(8, 12)},
    "flexiblemask": {2: (18, *range(75, 100))},
    "print": {3: (1, 2, 3, 4, 6, 7, 8, 9, 11, 12, 13, 14)},
    "replay": {3: (5, 10, 15), 4: range(1, 19)},
}
SPECIES = {
    f"{kind}_{number:02}": species
    for species, kinds in INSTRUMENTS.items()
    for kind, numbers in kinds.items()
    for number in numbers
}
CDIT_CHANNELS = {DEPTH: 1, INFRARED: 2}  # 0 is grey, and 3 thermal
VIDEO = r"(?P<video>(?P<client>\d{3})_\d\d_\d{3}_(?P<instrument>\d_\d\d))"


@DATASETS.register_module("wmca")
class Wmca(PublicDataset):
    """WMCA, with one sample per HDF5 recording.

    A name is client_session_presenter_type_instrument. Splits need PROTOCOL-grandtest.csv.
    Depth and infrared come from the CDIT release, if it is in the same directory.

    Args:
        root: The dataset's directory. By default it is found under `data_root`.
        leave_one_out: Takes the splits from the unseen attack's PROTOCOL-LOO_*.csv, if it exists.
        mmdg_lists: Takes the splits from MMDG's W-train.txt, W-val.txt and W-test.txt.
    """

    domain = "wmca"
    title = "WMCA"
    request_url = "https://www.idiap.ch/en/scientific-research/data/wmca"
    directory_pattern = r"(idiap)?wmca(?!.*cdit).*|preprocessedfacestationrgb"
    layouts = (VIDEO,)
    preprocessed_layout = rf"{SPLIT_AND_LABEL}[\d.]{{8}}_{VIDEO}_(?P<frame>\d+)"
    suffixes = (".hdf5",)
    example = "WMCA_preprocessed_RGB/WMCA/face-station/31.01.18/514_01_035_1_05.hdf5"
    official_counts: ClassVar = {"train": (124, 441), "dev": (108, 449), "test": (115, 442)}

    def __init__(
        self,
        root: str | None = None,
        data_root: str = "data",
        leave_one_out: bool = False,
        mmdg_lists: bool | None = None,
    ) -> None:
        super().__init__(root, data_root)
        self.leave_one_out = leave_one_out
        self.mmdg_lists = mmdg_lists

    def _is_cdit_file(self, path: Path) -> bool:
        """The CDIT (grey, depth, infrared, thermal) release has the RGB release's file names."""
        return path.suffix == ".hdf5" and "cdit" in str(path)[len(str(self.root.parent)) :].lower()

    @cached_property
    def files(self) -> list[Path]:
        return [path for path in self._listing[0] if not self._is_cdit_file(path)]

    @cached_property
    def _cdit_files(self) -> dict[str, Path]:
        return {path.stem: path for path in self._listing[0] if self._is_cdit_file(path)}

    def find_planes(self, sample: Sample) -> tuple[PlaneSource, ...]:
        if not (path := self._cdit_files.get(sample.video)):
            return ()
        return tuple(PlaneSource(name, path, channel) for name, channel in CDIT_CHANNELS.items())

    @cached_property
    def splits(self) -> dict[str, str]:
        if self.mmdg_lists:
            return {path.parts[-3]: split for path, split in iterate_listed_frames(self, "W")}
        return self._read_protocol_splits("grandtest")

    def _read_protocol_splits(self, protocol: str) -> dict[str, str]:
        splits = {}
        for file in self.find_files(rf"protocol-{re.escape(protocol)}s?\.csv"):  # as in LOO_prints
            for row in read_list_rows(file):
                name, split = row[0], row[-1]
                if split not in SPLITS:
                    raise UserError(f"{file} gives no split for {name}. Restore the original.")
                splits[PurePosixPath(name).name] = SPLITS[split]
        return splits

    def parse_sample(self, path: Path, name: NameFields) -> Sample | None:
        video = name["video"]
        attack = SPECIES.get(name["instrument"])
        if attack is None or (self.splits and video not in self.splits):
            return None
        # FLIP extracts two sets of frames from each video: one for training, one for testing.
        role = {"train": "source", "test": "target"}.get(name.get("set", ""), "")
        split = self.splits.get(video, "")
        annotations = DatasetAnnotations("masked", role=role)
        return self.create_sample(path, attack, name["client"], video, split, shipped=annotations)

    def select_samples(self, samples: list[Sample]) -> list[Sample]:
        if not (self.leave_one_out and len(self.unseen_attacks) == 1):
            return samples
        if splits := self._read_protocol_splits(f"loo_{self.unseen_attacks[0]}"):
            return [
                replace(sample, split=splits[sample.video])
                for sample in samples
                if sample.video in splits
            ]
        return samples

    def get_expected_counts(self, samples: Sequence[Sample]) -> tuple[Counts, Sequence[Sample]]:
        if not self.preprocessed:
            counts = self.official_counts if self.splits else {"all": (347, 1332)}
            return counts, samples
        # FLIP's lists lack two of the attacks, and test on prints and replays alone.
        roles = [replace(sample, split=sample.shipped.role) for sample in samples if sample.shipped]
        return {"source": (347, 1330), "target": (347, 548)}, roles
