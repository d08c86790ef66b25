"""CASIA-SURF (Zhang et al., 2019), as its challenge release, or one that names every clip."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import ClassVar

from fastk.data.readers.lists import read_list_labels
from fastk.data.readers.masked_faces import ANONYMOUS_FACE, MASKED_FACE, MaskedFaceDataset
from fastk.data.readers.preprocessed import SPLIT_AND_LABEL
from fastk.data.readers.public import Counts, NameFields
from fastk.registry import DATASETS
from fastk.runtime.datasets.labels import SPLITS
from fastk.structures import Sample

SPLIT = r"(?P<split>training|val|testing)"
PART = r"(?:real|fake)_(?:[a-z]+_)?part"
CLIP = r"(?P<person>clkj_[a-z]+\d+)[/_](?P<clip>real|0[1-6]_[a-z]+_[sb])\.rssdk[/_]color"
# The separator is an underscore in FLIP's flattened names.
FILE = rf"{SPLIT}[/_](?:{PART}[/_]{CLIP}|\d{{4}})[/_](?P<frame>\d+)(?(person)|-color)"
# The copy with all six cuts in every split names the split in the part's directory.
FULL_COPY_FILE = rf"(?:real|fake)_(?P<split>train|val|test)_part/{CLIP}/(?P<frame>\d+)"
FRAME_COUNTS = {"train": (8942, 20324), "dev": (2994, 6614), "test": (17458, 40252)}
TRAINED_CUTS = ("04", "05", "06")


@DATASETS.register_module("surf")
class CasiaSurf(MaskedFaceDataset):
    """CASIA-SURF, with one sample per colour frame.

    A clip's name gives its class, so the newer lists, where 0 is live, are never read. Only the
    challenge's anonymised frames need its private lists, where 1 is live.

    Args:
        root: The dataset's directory. By default it is found under `data_root`.
        unseen_cuts: Uses the print attacks cut in ways 4 to 6 only for train and dev, and the
            other attacks only for test.
        mmdg_lists: Keeps only the frames in MMDG's S-train.txt, S-val.txt and S-test.txt.
    """

    domain = "surf"
    title = "CASIA-SURF"
    request_url = (
        "https://sites.google.com/view/face-anti-spoofing-challenge/dataset-download/"
        "casia-surfcvpr2019"
    )
    directory_pattern = r"(casia)?surf(?!.*(cefa|mask)).*"
    layouts = tuple(layout.replace("[/_]", "/") for layout in (FILE, FULL_COPY_FILE))
    preprocessed_layout = SPLIT_AND_LABEL + FILE
    example = "Training/real_part/CLKJ_AS0005/real.rssdk/color/1.jpg"
    official_counts: ClassVar = {"train": (300, 900), "dev": (100, 300), "test": (600, 1791)}
    list_letter = "S"
    listed_counts: ClassVar = {"train": (898, 5379), "dev": (300, 1800), "test": (1796, 10712)}

    def __init__(
        self,
        root: str | None = None,
        data_root: str = "data",
        unseen_cuts: bool = False,
        mmdg_lists: bool | None = None,
    ) -> None:
        super().__init__(root, data_root)
        self.unseen_cuts = unseen_cuts
        self.mmdg_lists = mmdg_lists

    @cached_property
    def labels(self) -> dict[tuple[str, str], bool]:
        """Whether each (split, file name) is live. A line has three paths, in any order."""
        return {
            (SPLITS[file.name.lower().partition("_")[0]], PurePosixPath(entry).name): live
            for file in self.find_files(r"(val|test)_private_list\.txt")
            for entry, live in read_list_labels(file, live="1").items()
        }

    def parse_sample(self, path: Path, name: NameFields) -> Sample | None:
        split = SPLITS[name["split"]]
        if person := name["person"]:
            attack = "" if name["clip"] == "real" else name["clip"]
            video = f"{person}_{name['clip']}"
            return self.create_sample(path, attack, person, video, split, shipped=MASKED_FACE)
        live = self.labels.get((split, path.name.lower()))
        if self.preprocessed:
            live = name["label"] == "real"
        if live is None:
            return None
        attack = "" if live else "print"
        return Sample(path, live, attack, self.domain, split=split, shipped=ANONYMOUS_FACE)

    def select_samples(self, samples: list[Sample]) -> list[Sample]:
        if not self.unseen_cuts:
            return samples
        return [
            sample
            for sample in samples
            if sample.live or sample.attack.startswith(TRAINED_CUTS) != (sample.split == "test")
        ]

    def get_release_counts(self, samples: Sequence[Sample]) -> tuple[Counts, Sequence[Sample]]:
        """Counts frames instead of clips if any frame has no clip name."""
        is_anonymous = any(not sample.video for sample in samples)
        self.unit = "images" if is_anonymous else "videos"
        counts = FRAME_COUNTS if is_anonymous else self.official_counts
        return counts, samples
