"""Idiap Replay-Attack (Chingovska et al., 2012)."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar

from fastk.data.readers.preprocessed import SPLIT_AND_LABEL
from fastk.data.readers.public import NameFields, PublicDataset
from fastk.registry import DATASETS
from fastk.runtime.datasets.labels import SPLITS
from fastk.structures import Sample

SUPPORT = r"(?P<support>real|fixed|hand)"
VIDEO = (
    r"(?P<video>(?:attack_(?P<device>print|mobile|highdef)_)?client(?P<client>\d{3})_session01_"
    r"(?(device)\w+|webcam_authenticate_\w+))"
)


@DATASETS.register_module("replay")
class ReplayAttack(PublicDataset):
    """Replay-Attack, with one sample per video. The options are those of `PublicDataset`.

    Enrolment videos belong to no split and are left out. The species is the attack device.
    """

    domain = "replay"
    title = "Replay-Attack"
    request_url = "https://www.idiap.ch/en/scientific-research/data/replayattack"
    directory_pattern = r"(idiap)?replay(?!.*mobile).*|idiap"
    layouts = (rf"(?P<set>train|devel|test)/(?:attack/)?{SUPPORT}/{VIDEO}",)
    preprocessed_layout = f"{SPLIT_AND_LABEL}{SUPPORT}_{VIDEO}_frame0"
    example = "train/real/client001_session01_webcam_authenticate_adverse_1.mov"
    official_counts: ClassVar = {"train": (60, 300), "dev": (60, 300), "test": (80, 400)}

    @cached_property
    def face_files(self) -> dict[str, Path]:
        return {
            f"{file.parent.name}_{file.stem}".lower(): file for file in self.find_files(r".*\.face")
        }

    def parse_sample(self, path: Path, name: NameFields) -> Sample:
        attack = name["device"]
        split = SPLITS[name["set"]]
        video = f"{name['support']}_{name['video']}"  # fixed/ and hand/ hold the same file names
        boxes = self.find_box_annotations("frame box", self.face_files.get(video))
        return self.create_sample(path, attack, name["client"], video, split, shipped=boxes)
