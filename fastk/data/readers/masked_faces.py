"""The base of CASIA-SURF and CeFA, which ship each frame as three faces on black."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from fastk.data.readers.mmdg_lists import select_listed_frames
from fastk.data.readers.public import IMAGE_SUFFIXES, Counts, PublicDataset
from fastk.runtime.modalities import DEPTH, INFRARED
from fastk.structures import DatasetAnnotations, PlaneSource, Sample

MASKED_FACE = DatasetAnnotations("masked")
ANONYMOUS_FACE = DatasetAnnotations("masked", validates=False)


class MaskedFaceDataset(PublicDataset):
    """A dataset whose depth and infrared frames were cropped separately from the colour ones."""

    suffixes = IMAGE_SUFFIXES
    list_letter: ClassVar[str]  # of MMDG's lists
    listed_counts: ClassVar[Counts]  # of the distinct frames in those lists
    mmdg_lists: bool | None = None

    def filter_samples(self, samples: list[Sample]) -> list[Sample]:
        return select_listed_frames(samples, self, self.list_letter) if self.mmdg_lists else samples

    @abstractmethod
    def get_release_counts(self, samples: Sequence[Sample]) -> tuple[Counts, Sequence[Sample]]:
        """As `get_expected_counts`, for the whole release."""

    def get_expected_counts(self, samples: Sequence[Sample]) -> tuple[Counts, Sequence[Sample]]:
        if not self.mmdg_lists:
            return self.get_release_counts(samples)
        self.unit = "images"
        return self.listed_counts, samples

    @cached_property
    def _files_by_name(self) -> dict[str, Path]:
        return {str(path): path for path in self.files}

    def find_planes(self, sample: Sample) -> tuple[PlaneSource, ...]:
        """Replaces color/1.jpg with depth/1.jpg, or the anonymised 1-color.jpg with 1-depth.jpg."""
        # String operations: building a Path for each frame of CeFA would be slow.
        directory, _, file_name = str(sample.path).rpartition(os.sep)
        number, separator, suffix = file_name.partition("-color")
        prefix = f"{directory}{os.sep}{number}-"
        if not separator:
            prefix, suffix = directory.rpartition(os.sep)[0] + os.sep, os.sep + file_name
        return tuple(
            PlaneSource(name, path, registered=False)
            for name in (DEPTH, INFRARED)
            if (path := self._files_by_name.get(prefix + name + suffix))
        )
