"""OULU-NPU (Boulkenafet et al., 2017)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import ClassVar

from fastk.data.readers.preprocessed import SPLIT_AND_LABEL
from fastk.data.readers.public import Counts, NameFields, PublicDataset
from fastk.errors import UserError
from fastk.registry import DATASETS
from fastk.structures import Sample

SPECIES = {1: "", 2: "print", 3: "print", 4: "replay", 5: "replay"}
PHONES = range(1, 7)
VIDEO = r"(?P<video>[1-6]_[1-3]_\d\d_[1-5])"


def _get_official_split(user: int) -> str:
    if user <= 20:
        return "train"
    return "dev" if user <= 35 else "test"


def _get_zf_split(phone: int, session: int, user: int, file: int) -> str:
    """OULU-ZF (Qin et al., 2020). It tests phones 4 to 6 on the users that it trains on.

    Its dev list also has the kinds of video that it tests as unseen. Those are left out here.
    """
    split = _get_official_split(user)
    is_unseen = file in (3, 5) or (file, session) == (1, 1)
    if phone == 3:
        return split if split == "dev" and not is_unseen else ""
    if is_unseen:
        tested_split = "test" if phone < 3 else "train"
        return "test" if split == tested_split else ""
    return split if split == "train" else ""


@DATASETS.register_module("oulu")
class OuluNpu(PublicDataset):
    """OULU-NPU, with one sample per video.

    A name is phone_session_user_file. The user decides the split, and the file the class.

    Args:
        root: The dataset's directory. By default it is found under `data_root`.
        protocol: Keeps only the videos of an official protocol, 1 to 4, or of "zf" (OULU-ZF).
        phone: The phone that protocols 3 and 4 test on, from 1 to 6.
    """

    domain = "oulu"
    title = "OULU-NPU"
    request_url = "https://sites.google.com/site/oulunpudatabase/"
    directory_pattern = r"oulu.*"
    layouts = (VIDEO,)
    preprocessed_layout = f"{SPLIT_AND_LABEL}{VIDEO}_frame0"
    example = "Train_files/1_1_01_1.avi"
    official_counts: ClassVar = {"train": (360, 1440), "dev": (270, 1080), "test": (360, 1440)}

    def __init__(
        self,
        root: str | None = None,
        data_root: str = "data",
        protocol: int | str | None = None,
        phone: int | None = None,
    ) -> None:
        super().__init__(root, data_root)
        self.protocol = protocol and str(protocol)
        self.phone = phone
        if self.protocol not in (None, "1", "2", "3", "4", "zf"):
            raise UserError(f"OULU-NPU's protocol is 1, 2, 3, 4 or 'zf', not {protocol!r}.")
        if phone not in (PHONES if self.protocol in ("3", "4") else [None]):
            raise UserError(
                "OULU-NPU's protocols 3 and 4, and no other, take a phone from 1 to 6. "
                f"Got protocol={protocol!r} and phone={phone!r}."
            )

    def _get_split(self, phone: int, session: int, user: int, file: int) -> str:
        """Returns a video's split, or "" if the protocol does not use the video."""
        if self.protocol == "zf":
            return _get_zf_split(phone, session, user, file)
        split = _get_official_split(user)
        is_test = split == "test"
        # Protocols 1 to 3 each keep one condition for the test set; protocol 4 keeps all three.
        conditions = {
            "1": is_test == (session == 3),
            "2": file == 1 or is_test == (file in (3, 5)),
            "3": is_test == (phone == self.phone),
        }
        required = [
            is_met for number, is_met in conditions.items() if self.protocol in (number, "4")
        ]
        return split if all(required) else ""

    def parse_sample(self, path: Path, name: NameFields) -> Sample:
        _, _, user, file = map(int, name["video"].split("_"))
        eyes = self.find_box_annotations("frame eyes", path.with_suffix(".txt"))
        split = _get_official_split(user)
        return self.create_sample(
            path, SPECIES[file], f"{user:02}", name["video"], split, shipped=eyes
        )

    def select_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        splits = (self._get_split(*map(int, sample.video.split("_"))) for sample in samples)
        return [
            replace(sample, split=split)
            for sample, split in zip(samples, splits, strict=True)
            if split
        ]

    def get_expected_counts(self, samples: Sequence[Sample]) -> tuple[Counts, Sequence[Sample]]:
        if not self.protocol:
            return super().get_expected_counts(samples)
        all_videos = product(PHONES, (1, 2, 3), range(1, 56), SPECIES)
        totals = Counter((self._get_split(*fields), fields[3] == 1) for fields in all_videos)
        counts = {name: (totals[name, True], totals[name, False]) for name in self.official_counts}
        return counts, self.select_samples(samples)
