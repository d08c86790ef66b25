"""CelebA-Spoof (Zhang et al., 2020)."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import ClassVar

from fastk import __version__
from fastk.cache.storage import Cache, hash_file_cached
from fastk.data.readers.lists import read_list_labels
from fastk.data.readers.public import IMAGE_SUFFIXES, Counts, NameFields, PublicDataset
from fastk.errors import UserError
from fastk.registry import DATASETS
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.media.discovery import walk_names
from fastk.structures import DatasetAnnotations, Note, Sample

SPECIES = (
    *("", "photo", "poster", "a4", "face_mask", "upper_body_mask", "region_mask"),
    *("pc", "pad", "phone", "3d_mask"),
)
# Indices into an image's annotations. The label 1 is spoof.
SPECIES_INDEX = 40
LABEL_INDEX = 43
LIST_PATTERN = r"(train|test)_label\.(json|txt)"
LIST_DIRECTORY = "intra_test"
BOX_FORMAT = "grid box"
SampleRow = tuple[str, bool, str, str, bool]  # path, live, attack, subject, has a box file


def _get_box_file(path: Path) -> Path:
    return path.with_name(f"{path.stem}_BB.txt")


@DATASETS.register_module("celeba")
class CelebASpoof(PublicDataset):
    """CelebA-Spoof, with one sample per image.

    The owner's lists give the class, because some attacks are stored in live/ directories.

    Args:
        root: The dataset's directory. By default it is found under `data_root`.
        per_class: Uses a fixed subset of the train split, with this many images of each class,
            as extra training data. It is used for validation only if it is the only source.
    """

    domain = "celeba"
    title = "CelebA-Spoof"
    request_url = "https://github.com/ZhangYuanhan-AI/CelebA-Spoof"
    directory_pattern = r"celebaspoof.*|celeb"
    layouts = (r"(?P<split>train|test)/(?P<person>\d+)/(?P<label>live|spoof)/(?P<frame>\d{6})",)
    preprocessed_layout = r"(?P<label>real|fake)/(?P<person>\d+)_(?:live|spoof)_(?P<frame>\d{6})"
    suffixes = IMAGE_SUFFIXES
    example = "Data/train/1/live/000001.jpg"
    official_counts: ClassVar = {"train": 494_405, "test": (19_923, 47_247)}
    unit = "images"

    def __init__(
        self, root: str | None = None, data_root: str = "data", per_class: int | None = None
    ) -> None:
        super().__init__(root, data_root)
        if per_class is not None and not (isinstance(per_class, int) and per_class > 0):
            raise UserError(f"per_class is a number above 0, or None; not {per_class!r}.")
        self.per_class = per_class

    def read(self) -> list[Sample]:
        """Returns the samples. The subset is cached, as choosing it reads half a million names."""
        if not (self.per_class and self.root.is_dir()):
            return super().read()
        cache = Cache("draws", __version__, self.root, self.per_class)
        key = self._hash_listing()
        if cached := cache.get_text(key):
            self.notes, rows = json.loads(cached)
            return [*map(self._from_row, rows)]
        samples = super().read()
        if not self.preprocessed:
            rows = [self._to_row(sample) for sample in samples]
            cache.put_text(key, json.dumps([self.notes, rows]))
        return samples

    def _hash_listing(self) -> str:
        """Returns a digest of the subset's inputs: every file name, and the label lists."""
        digests = []
        hidden: list[Path] = []
        for directory, entries in groupby(walk_names(self.root, hidden=hidden), itemgetter(0)):
            names = [name for _, name in entries]
            digests.append(hash_values(directory, names))
            if directory.name == LIST_DIRECTORY:
                digests += [
                    hash_file_cached(directory / name)
                    for name in names
                    if re.fullmatch(LIST_PATTERN, name.lower())
                ]
        return hash_values(digests, hidden)

    @staticmethod
    def _to_row(sample: Sample) -> SampleRow:
        return (
            str(sample.path),
            sample.live,
            sample.attack,
            sample.subject,
            bool(sample.shipped and sample.shipped.boxes),
        )

    def _from_row(self, row: SampleRow) -> Sample:
        file, live, attack, subject, has_box = row
        path = Path(file)
        annotations = DatasetAnnotations(
            boxes=(_get_box_file(path), BOX_FORMAT) if has_box else None, validates=False
        )
        return Sample(path, live, attack, self.domain, subject, "", "train", shipped=annotations)

    @cached_property
    def labels(self) -> dict[str, tuple[bool, str]]:
        """(is live, species) by path relative to Data/."""
        labels: dict[str, tuple[bool, str]] = {}
        files = [
            file for file in self.find_files(LIST_PATTERN) if file.parent.name == LIST_DIRECTORY
        ]
        for file in files:
            if file.suffix == ".json":
                try:
                    entries = json.loads(file.read_bytes()).items()
                    labels |= {
                        entry: (values[LABEL_INDEX] == 0, SPECIES[values[SPECIES_INDEX]])
                        for entry, values in entries
                    }
                except (ValueError, IndexError) as error:
                    raise UserError(f"{file} is damaged ({error}). Unpack it again.") from None
            elif file.with_suffix(".json") not in files:
                labels |= {
                    entry: (live, "") for entry, live in read_list_labels(file, live="0").items()
                }
        if not files:
            text = f"{self.title} lacks metas/intra_test/, so its folders give the labels."
            self.notes.append(
                Note.from_text("unofficial", f"{text} Some attacks lie in live/ folders.")
            )
        return {entry.lower().removeprefix("data/"): label for entry, label in labels.items()}

    def parse_sample(self, path: Path, name: NameFields) -> Sample | None:
        subject = f"celeba_{name['person']}"
        if self.preprocessed:
            return Sample(path, name["label"] == "real", "", self.domain, subject, split="train")
        relative_path = "/".join(path.parts[-4:]).lower()
        label = self.labels.get(relative_path) if self.labels else (name["label"] == "live", "")
        if not label:
            return None
        live, attack = label
        return Sample(path, live, "" if live else attack, self.domain, subject, "", name["split"])

    def get_expected_counts(self, samples: Sequence[Sample]) -> tuple[Counts, Sequence[Sample]]:
        if self.preprocessed:
            return {"train": (40_000, 40_000)}, samples
        if self.per_class:  # the subset does not use the test split
            return {"train": self.official_counts["train"]}, samples
        return self.official_counts, samples

    def select_samples(self, samples: list[Sample]) -> list[Sample]:
        if self.per_class:
            train = (sample for sample in samples if sample.split == "train")
            shuffled = sorted(train, key=lambda sample: hash_values(sample.path.stem[-6:]))
            classes = (
                [sample for sample in shuffled if sample.live == live] for live in (True, False)
            )
            samples = [sample for members in classes for sample in members[: self.per_class]]
        return [replace(sample, shipped=self._build_annotations(sample)) for sample in samples]

    def _build_annotations(self, sample: Sample) -> DatasetAnnotations:
        if self.preprocessed:
            annotations = DatasetAnnotations("crop")
        else:
            annotations = self.find_box_annotations(BOX_FORMAT, _get_box_file(sample.path))
        return replace(annotations, validates=not self.per_class)
