"""Groups a test set's samples by species, domain, clip and independent sampling unit."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fastk.runtime.validation_scores import UNNAMED_SPECIES

COLUMNS = ("attack", "domain", "subject", "video", "path")
IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g?|jfif|png|bmp|webp|tiff?|hei[cf]|avif|p[bgnp]m|jp2)$", re.IGNORECASE
)


def factorize(keys: Iterable[Hashable]) -> tuple[list[Hashable], np.ndarray]:
    """Returns the distinct keys in order of appearance, and each key's index among them, [N]."""
    indices: dict[Hashable, int] = {}
    codes = np.array([indices.setdefault(key, len(indices)) for key in keys], int)
    return [*indices], codes


def _group_rows(names: Iterable[str], rows: np.ndarray) -> dict[str, np.ndarray]:
    distinct, codes = factorize(names)
    sorted_rows = rows[np.argsort(codes, kind="stable")]
    groups = np.split(sorted_rows, np.bincount(codes).cumsum()[:-1])
    return dict(sorted(zip(map(str, distinct), groups, strict=False)))


def count_distinct(codes: np.ndarray) -> int:
    """Counts the different values among non-negative integers."""
    return int(np.count_nonzero(np.bincount(codes)))


class Origins:
    """Each sample's class, attack species, domain, clip and unit.

    A clip is a `video`, or else a file. A unit is what the bootstrap treats as independent: a
    subject, or else a clip. Images that name neither may be frames of one clip, so all such images
    of a domain form one unit.

    Args:
        live: [N], True for a live sample.
        columns: Any of the manifest's COLUMNS, each with N cells.
    """

    def __init__(self, live: ArrayLike, columns: Mapping[str, Sequence[str]]) -> None:
        self.live = np.asarray(live, bool)
        rows = np.arange(len(self.live))
        empty_column = [""] * len(rows)
        attacks, domains, subjects, videos, paths = (
            columns.get(name, empty_column) for name in COLUMNS
        )
        spoof_rows = rows[~self.live]
        species_names = (attacks[row] or UNNAMED_SPECIES for row in spoof_rows.tolist())
        self.species = _group_rows(species_names, spoof_rows)
        self.domains = _group_rows(domains, rows) if any(domains) else {"": rows}
        self.has_subjects = any(subjects)
        self.has_ungrouped_images = False
        clips: list[Hashable] = []
        units: list[Hashable] = []
        for row, cells in enumerate(zip(domains, subjects, videos, paths, strict=True)):
            domain, subject, video, path = cells
            clip = (domain, subject, video) if video else path or row
            clips.append(clip)
            if path and not (subject or video) and IMAGE_SUFFIX.search(path):
                self.has_ungrouped_images = True
                units.append((domain,))
            else:
                units.append(subject.casefold() or clip)
        self.clips = factorize(clips)[1]
        self.unit_names, self.units = factorize(units)

    @cached_property
    def clips_per_class(self) -> list[int]:
        """The number of live clips, and of spoof clips."""
        return [count_distinct(self.clips[mask]) for mask in (self.live, ~self.live)]

    @cached_property
    def units_per_class(self) -> list[int]:
        """The number of units with a live sample, and of those with a spoof."""
        return [count_distinct(self.units[mask]) for mask in (self.live, ~self.live)]

    def select_samples(self, rows: np.ndarray) -> Origins:
        """Returns the origins of the samples at `rows`, in which a sample may recur."""

        def select_groups(groups: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            selected = {}
            for name, members in groups.items():
                is_member = np.zeros(len(self.live), bool)
                is_member[members] = True
                if len(indices := np.flatnonzero(is_member[rows])):
                    selected[name] = indices
            return selected

        origins = copy(self)
        for name in ("clips_per_class", "units_per_class"):
            vars(origins).pop(name, None)
        origins.live = self.live[rows]
        origins.clips = self.clips[rows]
        origins.units = self.units[rows]
        origins.species = select_groups(self.species)
        origins.domains = select_groups(self.domains)
        return origins
