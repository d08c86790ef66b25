"""`protocol.unlabeled`: the target data that training may read without its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from fastk.errors import UserError
from fastk.runtime.media.discovery import is_media, walk_files
from fastk.structures import Note, Sample

SPLIT_DESCRIPTIONS = {
    "test": "the target, test files included",
    "train": "the target's train split",
}


def remove_labels(samples: Sequence[Sample]) -> list[Sample]:
    """Returns records with only the path, the domain and the face annotations. `live` is False."""
    return [
        Sample(sample.path, False, domain=sample.domain, shipped=sample.shipped)
        for sample in samples
    ]


@dataclass(frozen=True)
class UnlabeledData:
    """The origin of the unlabelled data.

    Attributes:
        origin: "test" for the tested samples themselves, "train" for the target's train split, or
            a directory of images and videos.
    """

    origin: str

    @classmethod
    def from_option(cls, value: object) -> UnlabeledData | None:
        """Parses `protocol.unlabeled`, where True means "test"."""
        if value is None or value is False:
            return None
        if value is True:
            return cls("test")
        if not (value and isinstance(value, str | PathLike)):
            raise UserError(
                f"protocol.unlabeled is 'test', 'train', a directory or None; not {value!r}."
            )
        return cls(str(value))

    @property
    def label(self) -> str:
        """The mark of a table's row."""
        kind = f"{self.origin} split" if self.origin in SPLIT_DESCRIPTIONS else "directory"
        return f"unlabelled target {kind}"

    def _read_directory(self) -> list[Sample]:
        directory = Path(self.origin).expanduser().absolute()
        paths = [*filter(is_media, walk_files(directory))] if directory.is_dir() else []
        if not paths:
            raise UserError(
                f"protocol.unlabeled={self.origin!r} is not 'test', 'train', or a directory that "
                "contains images or videos."
            )
        return [Sample(path, False) for path in paths]

    def select_samples(self, target: Sequence[Sample]) -> list[Sample]:
        """Returns the declared samples. `target` must not have been filtered by its labels."""
        if self.origin not in SPLIT_DESCRIPTIONS:
            return self._read_directory()
        samples = [sample for sample in target if self.origin == "test" or sample.split == "train"]
        if not samples:
            raise UserError(
                f"protocol.unlabeled={self.origin!r}, but the target has no such sample. Name a "
                "domain with protocol.target, or give its data that split."
            )
        return samples

    def create_note(self, sample_count: int) -> Note:
        """Returns the note that declares the data in the results."""
        origin = SPLIT_DESCRIPTIONS.get(self.origin, f"the directory {Path(self.origin).name}")
        return Note.from_text(
            "unlabeled",
            f"Training may read {sample_count} files of {origin}, without their labels. This is "
            "domain adaptation, and not domain generalisation.",
        )
