"""The base of the licensed benchmarks: finds their files, and checks that they are complete."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from fastk.data.readers import preprocessed
from fastk.errors import UserError, format_list
from fastk.runtime.datasets.labels import normalize_word
from fastk.runtime.datasets.reader import Reader
from fastk.runtime.media.discovery import VIDEO_SUFFIXES, describe_hidden_files, list_files
from fastk.structures import DatasetAnnotations, Note, PlaneSource, Sample

IMAGE_SUFFIXES = (".jpg", ".png")
NameFields = Mapping[str, str]  # a layout's groups, in lower case; empty if they did not match
Counts = Mapping[str, tuple[int, int] | int]  # by split, or "all": live and spoof, or both


class MissingDatasetError(UserError):
    """Names a missing dataset, its expected directory, and where to request it."""


class PublicDataset(Reader):
    """A dataset whose files are recognised by their official names, at any directory depth.

    If the release is absent, the preprocessed crops of FLIP and ViTAF are read instead.

    Args:
        root: The dataset's directory. By default it is found by its name under `data_root`.
        data_root: The directory that contains all datasets. fastk sets it from the config.
    """

    domain: ClassVar[str]
    title: ClassVar[str]
    request_url: ClassVar[str]
    directory_pattern: ClassVar[str]  # in lower case and without separators
    # These match the end of a path, in lower case and without the suffix.
    layouts: ClassVar[tuple[str, ...]]
    preprocessed_layout: ClassVar[str] = ""
    suffixes: ClassVar[Collection[str]] = VIDEO_SUFFIXES
    example: ClassVar[str]
    official_counts: ClassVar[Counts]
    unit = "videos"  # or "images": what the counts are of
    unseen_attacks: Sequence[str] = ()  # the protocol's, for owners whose splits depend on it

    def __init__(self, root: str | None = None, data_root: str = "data") -> None:
        self.root = Path(root) if root else self._find_root(Path(data_root).expanduser())
        self.root = self.root.expanduser().absolute()
        self.preprocessed = False
        self.notes: list[str] = []

    def _find_root(self, data_root: Path) -> Path:
        default_root = data_root / self.title
        if default_root.is_dir() or not data_root.is_dir():
            return default_root
        candidates = [
            directory
            for directory in sorted(data_root.iterdir())
            if directory.is_dir()
            and re.fullmatch(self.directory_pattern, normalize_word(directory.name))
        ]
        candidates = candidates or preprocessed.find_directories(data_root, self.domain)
        if len(candidates) > 1:
            raise UserError(
                f"Several directories could contain {self.title}. Move its files into "
                f"{default_root}, or set protocol.datasets.{self.domain}.root."
                + format_list(candidates)
            )
        return candidates[0] if candidates else default_root

    @abstractmethod
    def parse_sample(self, path: Path, name: NameFields) -> Sample | None:
        """Returns the sample for `path`, which matched a layout; None if its label is unknown."""

    def create_sample(
        self, path: Path, attack: str, person: str, video: str, split: str, **fields: Any
    ) -> Sample:
        """Returns a record in this dataset's domain. It is live if `attack` is empty."""
        subject = f"{self.domain}_{person}"
        return Sample(path, not attack, attack, self.domain, subject, video, split, **fields)

    def filter_samples(self, samples: list[Sample]) -> list[Sample]:
        """Returns the samples that a benchmark lists. Completeness is checked after this."""
        return samples

    def find_planes(self, sample: Sample) -> tuple[PlaneSource, ...]:
        """Returns the depth and infrared that this copy of the release has for `sample`."""
        return ()

    def select_samples(self, samples: list[Sample]) -> list[Sample]:
        """Returns the samples that the options ask for. Completeness is checked before this."""
        return samples

    @cached_property
    def _listing(self) -> tuple[list[Path], list[Path]]:
        return list_files(self.root) if self.root.is_dir() else ([], [])

    @cached_property
    def files(self) -> list[Path]:
        return self._listing[0]

    def find_files(self, pattern: str) -> list[Path]:
        """Returns the dataset's files whose names match the regex `pattern`, ignoring case."""
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        return [path for path in self.files if matches(path.name)]

    def find_box_annotations(self, kind: str, *candidates: Path | None) -> DatasetAnnotations:
        """Returns annotations with the first of `candidates` that exists, in format `kind`."""
        file = next((path for path in candidates if path and path.is_file()), None)
        return DatasetAnnotations(boxes=(file, kind) if file else None)

    def _iterate_matches(self) -> Iterator[tuple[Path, NameFields]]:
        layouts = [self.preprocessed_layout] if self.preprocessed else self.layouts
        suffixes = IMAGE_SUFFIXES if self.preprocessed else self.suffixes
        patterns = [re.compile(f"/{layout}$") for layout in layouts if layout]
        for path in self.files:
            stem, dot, suffix = path.as_posix().lower().rpartition(".")
            if dot + suffix in suffixes:
                for pattern in patterns:
                    if match := pattern.search(stem):
                        yield path, match.groupdict("")
                        break

    def read(self) -> list[Sample]:
        self.notes = describe_hidden_files(self._listing[1])
        self.preprocessed = False  # so that the next line matches the official layouts
        self.preprocessed = not any(self._iterate_matches())
        samples_by_key: dict[Hashable, Sample] = {}
        match_count = 0
        for path, name in self._iterate_matches():
            match_count += 1
            if sample := self.parse_sample(path, name):
                key = sample.subject, sample.video, sample.split, name.get("frame"), name.get("set")
                if (first := samples_by_key.setdefault(key, sample)) is not sample:
                    raise UserError(
                        f"{self.root} holds a file of {self.title} twice. Keep one copy."
                        + format_list([first.path, path])
                    )
        if not match_count:
            state = f"no file like {self.example} in" if self.root.is_dir() else "unpack it into"
            raise MissingDatasetError(
                f"{self.title}: {state} {self.root}; request it at {self.request_url}"
            )
        if unlabelled_count := match_count - len(samples_by_key):
            self.notes.append(
                f"{unlabelled_count} files of {self.title} are left out, since nothing under "
                f"{self.root} gives their label. docs/reference/datasets.md names its lists."
            )
        samples = list(samples_by_key.values())
        if self.preprocessed and samples:
            samples, notes = preprocessed.add_annotations(samples, self.title)
            self.notes += notes
        samples = self.filter_samples(samples)
        self._check_counts(samples)
        return [self._complete_sample(sample) for sample in self.select_samples(samples)]

    def _complete_sample(self, sample: Sample) -> Sample:
        planes = () if self.preprocessed else self.find_planes(sample)
        if sample.shipped and not planes:
            return sample
        return replace(sample, shipped=sample.shipped or DatasetAnnotations(), planes=planes)

    def get_expected_counts(self, samples: Sequence[Sample]) -> tuple[Counts, Sequence[Sample]]:
        """Returns the official counts for this release, and the samples that they apply to."""
        absent_split = "dev" if self.preprocessed else ""
        counts = {
            split: count for split, count in self.official_counts.items() if split != absent_split
        }
        return counts, samples

    def _check_counts(self, samples: Sequence[Sample]) -> None:
        """Adds a note if the number of `samples` differs from the official counts."""
        counts, covered = self.get_expected_counts(samples)
        if self.unit == "videos":
            covered = list({(sample.split, sample.video): sample for sample in covered}.values())
        totals = Counter(
            (split, sample.live) for sample in covered for split in (sample.split, "all")
        )
        mismatches = []
        is_incomplete = False
        for split, official in counts.items():
            live, spoof = totals[split, True], totals[split, False]
            actual_counts = (live + spoof,) if isinstance(official, int) else (live, spoof)
            expected_counts = (official,) if isinstance(official, int) else official
            if actual_counts != expected_counts:
                actual_text = "/".join(map(str, actual_counts))
                expected_text = "/".join(map(str, expected_counts))
                mismatches.append(f"{split} {actual_text} of {expected_text}")
                is_incomplete |= any(
                    actual < expected_count
                    for actual, expected_count in zip(actual_counts, expected_counts, strict=True)
                )
        if mismatches:
            state = "incomplete" if is_incomplete else "larger than the official release"
            text = f"{self.title} is {state} (live/spoof {self.unit}): {', '.join(mismatches)}."
            kind = "incomplete" if is_incomplete else "unofficial"
            self.notes.insert(0, Note.from_text(kind, text))
