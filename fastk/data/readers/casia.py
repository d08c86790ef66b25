"""CASIA-FASD, also called CASIA-MFSD (Zhang et al., 2012)."""

from pathlib import Path
from typing import ClassVar

from fastk.data.readers.preprocessed import SPLIT_AND_LABEL
from fastk.data.readers.public import NameFields, PublicDataset
from fastk.registry import DATASETS
from fastk.structures import Sample

SPECIES = {
    **dict.fromkeys(("1", "2", "hr_1"), ""),
    **dict.fromkeys(("3", "4", "hr_2"), "warped_photo"),
    **dict.fromkeys(("5", "6", "hr_3"), "cut_photo"),
    **dict.fromkeys(("7", "8", "hr_4"), "replay"),
}
TRAINING_SUBJECT_COUNT = 20
FILE = r"(?P<file>[1-8]|hr_[1-4])"


@DATASETS.register_module("casia")
class CasiaFasd(PublicDataset):
    """CASIA-FASD, with one sample per video. The options are those of `PublicDataset`.

    Directory numbers restart in test_release but denote other people, so those count from 21.
    """

    domain = "casia"
    title = "CASIA-FASD"
    request_url = "http://www.cbsr.ia.ac.cn/english/FaceAntiSpoofDatabases.asp"
    directory_pattern = r"(cbsr|casia)(?!.*(surf|cefa|webface|mask)).*"
    layouts = (rf"(?P<set>train|test)_release/(?P<person>\d+)/{FILE}",)
    preprocessed_layout = rf"{SPLIT_AND_LABEL}(?P<person>\d+)_{FILE}_frame0"
    example = "train_release/1/HR_1.avi"
    official_counts: ClassVar = {"train": (60, 180), "test": (90, 270)}

    def parse_sample(self, path: Path, name: NameFields) -> Sample:
        split = name["set"]
        attack = SPECIES[name["file"]]
        subject = int(name["person"]) + (TRAINING_SUBJECT_COUNT if split == "test" else 0)
        video = f"{subject}_{name['file'].upper()}"
        return self.create_sample(path, attack, f"{subject:02}", video, split)
