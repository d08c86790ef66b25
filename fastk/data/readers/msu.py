"""MSU-MFSD (Wen et al., 2015)."""

import re
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from fastk.data.readers.preprocessed import SPLIT_AND_LABEL
from fastk.data.readers.public import NameFields, PublicDataset
from fastk.errors import UserError
from fastk.registry import DATASETS
from fastk.structures import Sample

VIDEO = (
    r"(?P<video>(?:real|(?P<attack>attack))_client(?P<client>\d{3})_(?:android|laptop)_sd_"
    r"(?(attack)(?P<species>ipad_video|iphone_video|printed_photo)_)scene01)"
)


@DATASETS.register_module("msu")
class MsuMfsd(PublicDataset):
    """MSU-MFSD, with one sample per video. The options are those of `PublicDataset`.

    The split comes from the two subject lists that ship beside scene01/.
    """

    domain = "msu"
    title = "MSU-MFSD"
    request_url = "http://biometrics.cse.msu.edu/Publications/Databases/MSUMobileFaceSpoofing/"
    directory_pattern = r"msu(?!.*ussa).*"
    layouts = (VIDEO,)
    preprocessed_layout = f"{SPLIT_AND_LABEL}{VIDEO}_frame0"
    example = "scene01/real/real_client001_android_SD_scene01.mp4"
    official_counts: ClassVar = {"train": (30, 90), "test": (40, 120)}

    @cached_property
    def splits(self) -> dict[int, str]:
        splits: dict[int, str] = {}
        for split in self.official_counts:
            name = f"{split}_sub_list.txt"
            if not (files := self.find_files(name)):
                raise UserError(f"{self.root} lacks {name}, which ships with {self.title}.")
            for client in map(int, re.findall(rb"\d+", files[0].read_bytes())):
                if splits.setdefault(client, split) != split:
                    raise UserError(f"Both subject lists in {self.root} name client {client}.")
        return splits

    def parse_sample(self, path: Path, name: NameFields) -> Sample:
        client = int(name["client"])
        attack = name["species"]
        if not (split := name.get("set") or self.splits.get(client)):
            raise UserError(f"Neither subject list of {self.title} names the client of {path}.")
        boxes = self.find_box_annotations("frame corners", path.with_suffix(".face"))
        return self.create_sample(path, attack, f"{client:03}", name["video"], split, shipped=boxes)
