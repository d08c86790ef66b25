"""SiW-Mv2 (Guo et al., 2022)."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from fastk.data.readers.lists import read_list_rows
from fastk.data.readers.public import NameFields, PublicDataset
from fastk.errors import UserError
from fastk.registry import DATASETS
from fastk.structures import Sample


@DATASETS.register_module("siw_mv2")
class SiwMv2(PublicDataset):
    """SiW-Mv2, with one sample per video.

    The directory gives the species. Splits need the owner's four lists. Subjects are unknown.

    Args:
        root: The dataset's directory. By default it is found under `data_root`.
        leave_one_out: Follows the owner's Protocol II: tests every video of the unseen attack.
    """

    domain = "siw_mv2"
    title = "SiW-Mv2"
    request_url = "https://github.com/CHELSEA234/Multi-domain-learning-FAS"
    directory_pattern = r"siwmv2.*"
    layouts = (r"(?:live|spoof/(?P<species>\w+))/(?P<video>\w+_\d+)",)
    example = "Spoof/Makeup_Cosmetic/Makeup_Co_5.mov"
    official_counts: ClassVar = {"all": (785, 915)}

    def __init__(
        self, root: str | None = None, data_root: str = "data", leave_one_out: bool = False
    ) -> None:
        super().__init__(root, data_root)
        self.leave_one_out = leave_one_out

    @cached_property
    def splits(self) -> dict[str, str]:
        """The split of each video. The `_all` lists contain only attacks, with repeats."""
        files = {
            file.name.lower(): file for file in self.find_files(r"(train|test)list_(live|all)\.txt")
        }
        if 0 < len(files) < 4:
            raise UserError(
                f"{self.root} holds only {', '.join(files)}. Add the rest of "
                "{train,test}list_{live,all}.txt, or remove these."
            )
        return {
            row[0]: name.partition("list")[0]
            for name, file in files.items()
            for row in read_list_rows(file)
        }

    def parse_sample(self, path: Path, name: NameFields) -> Sample:
        attack, video = name["species"], name["video"]
        return Sample(path, not attack, attack, self.domain, "", video, self.splits.get(video, ""))

    def select_samples(self, samples: list[Sample]) -> list[Sample]:
        if self.leave_one_out and self.splits:
            samples = [
                replace(sample, split="test") if sample.attack in self.unseen_attacks else sample
                for sample in samples
            ]
        listed = [sample for sample in samples if sample.split] if self.splits else samples
        if unlisted_count := len(samples) - len(listed):
            self.notes.append(
                f"{unlisted_count} videos of {self.title} are in no list and are left out."
            )
        return listed
