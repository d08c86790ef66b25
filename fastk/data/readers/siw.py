"""SiW (Liu et al., 2018)."""

from pathlib import Path
from typing import ClassVar

from fastk.data.readers.public import NameFields, PublicDataset
from fastk.errors import UserError
from fastk.registry import DATASETS
from fastk.structures import Sample

SPECIES = {"1": "", "2": "print", "3": "replay"}
REPLAY_MEDIA = range(1, 5)


@DATASETS.register_module("siw")
class Siw(PublicDataset):
    """SiW, with one sample per video.

    A name is subject-sensor-type-medium-session.

    Args:
        root: The dataset's directory. By default it is found under `data_root`.
        tested_medium: From 1 to 4, for the owner's protocol 2. The only attacks are then replays:
            on this medium in the test split, and on the other three in the train split.
    """

    domain = "siw"
    title = "SiW"
    request_url = "http://cvlab.cse.msu.edu/siw-spoof-in-the-wild-database.html"
    directory_pattern = r"siw(?!m).*"
    layouts = (
        r"(?P<split>train|test)/(?:live|spoof)/\d{3}/"
        r"(?P<video>(?P<person>\d{3})-\d-(?P<type>[1-3])-\d-\d(?:\.m)?)",
    )
    example = "Train/live/003/003-1-1-1-1.mov"
    official_counts: ClassVar = {"train": (714, 1703), "test": (599, 1462)}

    def __init__(
        self, root: str | None = None, data_root: str = "data", tested_medium: int | None = None
    ) -> None:
        super().__init__(root, data_root)
        if tested_medium not in (None, *REPLAY_MEDIA):
            raise UserError(f"SiW's tested_medium is from 1 to 4, or None; not {tested_medium!r}.")
        self.tested_medium = tested_medium

    def _is_in_protocol_2(self, sample: Sample) -> bool:
        if sample.attack != "replay":
            return sample.live
        is_tested_medium = int(sample.video.split("-")[3]) == self.tested_medium
        return is_tested_medium == (sample.split == "test")

    def select_samples(self, samples: list[Sample]) -> list[Sample]:
        return [*filter(self._is_in_protocol_2, samples)] if self.tested_medium else samples

    def parse_sample(self, path: Path, name: NameFields) -> Sample:
        # A video named x.m.mov has its boxes in x.m.face or in x.face.
        box_files = path.with_suffix(".face"), path.with_suffix("").with_suffix(".face")
        boxes = self.find_box_annotations("corners", *box_files)
        attack = SPECIES[name["type"]]
        return self.create_sample(
            path, attack, name["person"], name["video"], name["split"], shipped=boxes
        )
