"""ROSE-Youtu (Li et al., 2018)."""

from pathlib import Path
from typing import ClassVar

from fastk.data.readers.public import NameFields, PublicDataset
from fastk.registry import DATASETS
from fastk.structures import Sample

SPECIES = {"g": "", "p": "print", "v": "replay", "m": "paper_mask"}
LAST_TRAINING_SUBJECT = 12


@DATASETS.register_module("rose")
class RoseYoutu(PublicDataset):
    """ROSE-Youtu, with one sample per video. The options are those of `PublicDataset`.

    A name is class_talking_camera_glasses_environment_subject_index. The subject in it decides
    the split, because some copies number their directories differently.
    """

    domain = "rose"
    title = "ROSE-Youtu"
    request_url = "https://rose1.ntu.edu.sg/dataset/faceLivenessDetection/"
    directory_pattern = r"rose.*"
    layouts = (
        r"(?P<video>(?P<kind>g|p[sq]|v[lm]|m[cful])_n?t_[a-z\d]+_w?g_[a-z]_(?P<person>\d+)_\d+)",
    )
    example = "13/G_NT_HW_wg_E_13_30.mp4"
    official_counts: ClassVar = {"train": (448, 1300), "test": (449, 1300)}

    def parse_sample(self, path: Path, name: NameFields) -> Sample:
        attack = SPECIES[name["kind"][0]]
        person = int(name["person"])
        split = "train" if person <= LAST_TRAINING_SUBJECT else "test"
        return self.create_sample(path, attack, f"{person:02}", name["video"], split)
