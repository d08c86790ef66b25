"""CASIA-SURF HiFiMask (Liu et al., 2022)."""

from pathlib import Path
from typing import ClassVar

from fastk.data.readers.clip_frames import select_clip_frames, validate_frame_count
from fastk.data.readers.listed import ListedDataset
from fastk.data.readers.public import NameFields
from fastk.registry import DATASETS
from fastk.structures import Sample

SPECIES = {"0": "", "1": "transparent_mask", "2": "plaster_mask", "3": "resin_mask"}
CONDITIONS = ("skin", "scene", "light", "sensor")  # become columns of the score files


@DATASETS.register_module("hifimask")
class HiFiMask(ListedDataset):
    """HiFiMask, with one sample per frame.

    A clip's name is skin_subject_type_scene_light_sensor.

    Args:
        root: The dataset's directory. By default it is found under `data_root`.
        protocol: The owner's protocol: 1, 2.1, 2.2, 2.3 or 3. None means 1.
        frames: How many evenly spaced frames of each clip to use. None uses all ten.
    """

    domain = "hifimask"
    title = "CASIA-HiFiMask"
    directory_pattern = r"(casia)?(surf)?hifimask.*"
    layouts = (
        r"(?P<video>(?P<skin>[1-3])_(?P<person>\d\d)_(?P<type>[0-3])_(?P<scene>\d)_(?P<light>\d)_"
        r"(?P<sensor>\d))/(?P<frame>\d+)",
    )
    example = "Data/1_05_0_2_6_1/0000.png"
    list_prefix = "CASIA_HiFiMask"
    list_unit = "video"
    counts_by_protocol: ClassVar = {
        "1": [(8108, 24406), (1084, 3263), (4335, 13027)],
        "2.1": [(8108, 16315), (1084, 2180), (4335, 4326)],
        "2.2": [(8108, 16264), (1084, 2174), (4335, 4350)],
        "2.3": [(8108, 16233), (1084, 2172), (4335, 4351)],
        "3": [(1610, 2105), (216, 320), (4335, 13027)],
    }

    def __init__(
        self,
        root: str | None = None,
        data_root: str = "data",
        protocol: float | str | None = None,
        frames: int | None = None,
    ) -> None:
        super().__init__(root, data_root, protocol)
        validate_frame_count(frames, self.title)
        self.frames = frames

    def parse_sample(self, path: Path, name: NameFields) -> Sample:
        video = name["video"]
        extra = tuple((condition, name[condition]) for condition in CONDITIONS)
        split = self.splits.get(video, "")
        return self.create_sample(
            path, SPECIES[name["type"]], name["person"], video, split, extra=extra
        )

    def select_samples(self, samples: list[Sample]) -> list[Sample]:
        listed = super().select_samples(samples)
        return select_clip_frames(listed, self.frames) if self.frames else listed
