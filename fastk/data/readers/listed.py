"""The base of the datasets whose splits are the owner's lists, DATASET@pPROTOCOL_UNIT_SPLIT.txt."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from fastk.data.readers.lists import read_list_rows
from fastk.data.readers.public import IMAGE_SUFFIXES, Counts, PublicDataset
from fastk.errors import UserError
from fastk.structures import Sample

LISTS_URL = "https://github.com/liuajian/CASIA-FAS-Dataset"
SPLITS = ("train", "dev", "test")


class ListedDataset(PublicDataset):
    """A dataset of images. A path gives the class, and the lists of one protocol give the split.

    The lists' labels are never read, because the owner's documents disagree on which is live.

    Args:
        root: The dataset's directory. By default it is found under `data_root`.
        protocol: The owner's protocol, such as 1 or 2.1. None means 1.
    """

    request_url = LISTS_URL
    suffixes = IMAGE_SUFFIXES
    list_prefix: ClassVar[str]  # of the lists' names
    list_unit: ClassVar[str]  # "image" or "video": what a line names
    counts_by_protocol: ClassVar[Mapping[str, Sequence[tuple[int, int]]]]  # for each of SPLITS

    def __init__(
        self, root: str | None = None, data_root: str = "data", protocol: float | str | None = None
    ) -> None:
        super().__init__(root, data_root)
        self.protocol = "1" if protocol is None else str(protocol)
        if self.protocol not in self.counts_by_protocol:
            raise UserError(
                f"{self.title}'s protocol is one of {', '.join(self.counts_by_protocol)}; "
                f"not {protocol!r}."
            )

    @cached_property
    def splits(self) -> dict[str, str]:
        """The split of each listed path, which is in lower case and relative to Data/."""
        splits: dict[str, str] = {}
        for split in SPLITS:
            name = f"{self.list_prefix}@p{self.protocol}_{self.list_unit}_{split}.txt"
            if not (files := self.find_files(re.escape(name))):
                raise UserError(
                    f"{self.root} has no {name}. Copy the owner's protocol/ directory into it, "
                    f"from {LISTS_URL}"
                )
            for path, *_ in read_list_rows(files[0]):
                entry = path.rpartition("/data/")[2]
                if splits.setdefault(entry, split) != split:
                    raise UserError(
                        f"{files[0]} lists {entry}, which is also in the {splits[entry]} list. "
                        "Restore the original lists."
                    )
        return splits

    def get_expected_counts(self, samples: Sequence[Sample]) -> tuple[Counts, Sequence[Sample]]:
        return dict(zip(SPLITS, self.counts_by_protocol[self.protocol], strict=True)), samples

    def select_samples(self, samples: list[Sample]) -> list[Sample]:
        return [sample for sample in samples if sample.split]
