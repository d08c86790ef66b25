"""CASIA-SURF CeFA (Liu et al., 2021), as its full release or its challenge release."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from fastk.data.readers.clip_frames import select_clip_frames, validate_frame_count
from fastk.data.readers.lists import read_list_labels
from fastk.data.readers.masked_faces import ANONYMOUS_FACE, MASKED_FACE, MaskedFaceDataset
from fastk.data.readers.preprocessed import SPLIT_AND_LABEL
from fastk.data.readers.public import Counts, NameFields
from fastk.registry import DATASETS
from fastk.structures import Sample

SPECIES = {"1": "", "2": "cloth", "3": "photo", "4": "screen"}
ETHNICITIES = {"1": "Africa", "2": "Central Asia", "3": "East Asia"}
CLIP = r"(?P<video>(?P<race>[1-3])_(?P<person>\d{3})_\d_\d_(?P<instrument>[1-4]))"
FRAME = r"/(?:profile|color)/(?P<frame>\d+)"


def _get_official_split(person: int) -> str:
    if person < 200:
        return "train"
    return "dev" if person < 300 else "test"


@DATASETS.register_module("cefa")
class CasiaCefa(MaskedFaceDataset):
    """CASIA-SURF CeFA, with one sample per colour frame.

    A clip's name gives its class, so the owner's lists, where 0 is live, are never read. Only the
    challenge's anonymised clips need its `_ref` lists, where 1 is live.

    Args:
        root: The dataset's directory. By default it is found under `data_root`.
        frames: How many evenly spaced frames of each clip to use. None uses all.
        masks: Whether to include the 3D and silicone mask attacks.
        mmdg_lists: Keeps only the frames in MMDG's C-train.txt, C-val.txt and C-test.txt.
    """

    domain = "cefa"
    title = "CASIA-CeFA"
    request_url = (
        "https://sites.google.com/view/face-anti-spoofing-challenge/dataset-download/"
        "casia-surf-cefacvpr2020"
    )
    directory_pattern = r"(casia)?(surf)?cefa.*"
    layouts = (
        # Masks first: their last field is the lighting, so a final 1 is not live.
        rf"(?P<mask>3d|silicone)-mask/(?P<person>[^/]+)/(?P<video>[^/]+){FRAME}",
        CLIP + FRAME,
        rf"(?P<video>(?P<split>dev|test)/\d{{6}}){FRAME}",
    )
    preprocessed_layout = rf"{SPLIT_AND_LABEL}{CLIP}_(?P<frame>\d+)"
    example = "Ethnicity/AF/AF-000/1_000_1_1_1/color/0001.jpg"
    official_counts: ClassVar = {"train": (600, 1800), "dev": (300, 900), "test": (600, 1800)}
    list_letter = "C"
    listed_counts: ClassVar = {"train": (1200, 3600), "dev": (600, 1800), "test": (1200, 5535)}

    def __init__(
        self,
        root: str | None = None,
        data_root: str = "data",
        frames: int | None = None,
        masks: bool = True,
        mmdg_lists: bool | None = None,
    ) -> None:
        super().__init__(root, data_root)
        validate_frame_count(frames, "CeFA")
        self.frames = frames
        self.masks = masks
        self.mmdg_lists = mmdg_lists

    @cached_property
    def labels(self) -> dict[str, bool]:
        files = self.find_files(r"4@\d_(dev|test)_ref\.txt")
        return {
            clip: live for file in files for clip, live in read_list_labels(file, live="1").items()
        }

    def parse_sample(self, path: Path, name: NameFields) -> Sample | None:
        video = name["video"]
        if "split" in name:
            if (live := self.labels.get(video)) is None:
                return None
            return Sample(
                path, live, "", self.domain, "", video, name["split"], shipped=ANONYMOUS_FACE
            )
        if "mask" in name:
            attack = f"{name['mask']}_mask"
            split = "test"
            person = f"{attack}_{name['person']}"
            video = f"{person}_{video}"
        else:
            attack = SPECIES[name["instrument"]]
            split = _get_official_split(int(name["person"]))
            person = f"{name['race']}_{name['person']}"  # numbers repeat across races
        extra = (("ethnicity", ETHNICITIES[name["race"]]),) if "race" in name else ()
        return self.create_sample(
            path, attack, person, video, split, shipped=MASKED_FACE, extra=extra
        )

    def get_release_counts(self, samples: Sequence[Sample]) -> tuple[Counts, Sequence[Sample]]:
        """Mask attacks are not counted, because they differ between copies of the dataset."""
        return self.official_counts, [
            sample for sample in samples if not sample.attack.endswith("_mask")
        ]

    def select_samples(self, samples: list[Sample]) -> list[Sample]:
        if not self.masks:
            samples = [sample for sample in samples if not sample.attack.endswith("_mask")]
        if not self.frames or self.preprocessed:
            return samples
        return select_clip_frames(samples, self.frames)
