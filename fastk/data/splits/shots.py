"""Few-shot protocols: selects the target samples to train on, and the remaining test set."""

from collections.abc import Sequence
from dataclasses import dataclass

from more_itertools import interleave_longest, map_reduce

from fastk.data.media_files import has_frames
from fastk.data.splits.holdout import group_near_duplicates
from fastk.errors import UserError
from fastk.runtime.common.hashing import hash_values
from fastk.structures import Sample

Clip = list[Sample]


def shuffle_clips(samples: Sequence[Sample], seed: int = 0) -> list[Clip]:
    """Groups samples into clips, and shuffles them by a hash of their names.

    The order depends on neither the other files nor their location. Near-duplicate images
    with no video name count as one clip, except in a public dataset.
    """
    ungrouped_paths = [
        sample.path
        for sample in samples
        if not (sample.video or sample.shipped or has_frames(sample.path))
    ]
    duplicate_groups = group_near_duplicates(ungrouped_paths) if ungrouped_paths else {}
    clips = map_reduce(
        sorted(samples, key=lambda sample: hash_values(seed, sample.path.name)),
        lambda sample: (
            (sample.domain, sample.video)
            if sample.video
            else duplicate_groups.get(sample.path, sample.path)
        ),
    )
    return sorted(
        clips.values(), key=lambda clip: hash_values(seed, clip[0].video or clip[0].path.name)
    )


def _get_shot_index(sample: Sample) -> float:
    """Returns the index of `sample` in a published list of shots; inf if it is in none."""
    index = sample.shipped and sample.shipped.shot
    return index if isinstance(index, int) else float("inf")


def _has_both_classes(samples: Sequence[Sample]) -> bool:
    return len({sample.live for sample in samples}) == 2


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


@dataclass(frozen=True)
class ShotSelection:
    """The selected shots, the remaining test set, and notes on them."""

    shots: list[Sample]
    test: list[Sample]
    notes: list[str]


@dataclass(frozen=True)
class Shots:
    """Chooses target samples to train on, each from a different clip while there are enough.

    Attributes:
        count: The number of samples of each class, or "all".
        seed: With None, a published list of shots is used first, if the data has one.
        reserved: How many clips of each class leave the test set even if they are not used, so
            that runs with fewer shots have the same test set.
        source: "test" takes shots out of the test set. "train" uses the target's train split.
    """

    count: int | str = 0
    seed: int | None = None
    reserved: int = 0
    source: str = "test"

    def __post_init__(self) -> None:
        is_valid_count = self.count == "all" or _is_count(self.count)
        is_valid_seed = self.seed is None or _is_count(self.seed)
        for option, value, is_valid, expected in (
            ("shots", self.count, is_valid_count, "a whole number or 'all'"),
            ("shot_seed", self.seed, is_valid_seed, "a whole number or None"),
            ("reserved", self.reserved, _is_count(self.reserved), "a whole number"),
            ("shots_from", self.source, self.source in ("test", "train"), "'test' or 'train'"),
        ):
            if not is_valid:
                raise UserError(f"protocol.{option} is {expected}. It cannot be {value!r}.")
        if self.count == "all" and self.source == "test":
            raise UserError(
                "protocol.shots='all' would leave nothing to test on. Take them from the "
                "target's train split: protocol.shots_from=train"
            )

    @property
    def _uses_published_lists(self) -> bool:
        return self.seed is None and self.source == "test"

    def _sort_clips(self, samples: Sequence[Sample]) -> list[Clip]:
        clips = shuffle_clips(samples, self.seed or 0)
        if self._uses_published_lists:
            clips = [sorted(clip, key=_get_shot_index) for clip in clips]
            clips.sort(key=lambda clip: _get_shot_index(clip[0]))
        return clips

    def select_shots(self, target: Sequence[Sample]) -> ShotSelection:
        """Divides the samples of `target` into shots and the test set."""
        if self.source == "train":
            pool = [sample for sample in target if sample.split == "train"]
            test = [sample for sample in target if sample.split == "test"]
            if target and not (_has_both_classes(pool) and _has_both_classes(test)):
                raise UserError(
                    "protocol.shots_from='train' needs both classes in the target's train split "
                    "and in its test split. docs/reference/datasets.md says where splits come from."
                )
        else:
            pool = test = [*target]
        if self.count and not target:
            raise UserError(
                "Shots come from the target, and this data has none. Give it a test split, or "
                "name a domain with protocol.target."
            )
        limit = self.count if isinstance(self.count, int) else None
        reserved_count = max(self.reserved, limit or 0) if self.source == "test" else 0
        if not target or not (self.count or reserved_count):
            return ShotSelection([], test, [])

        clips_by_class = [
            self._sort_clips([sample for sample in pool if sample.live == live])
            for live in (True, False)
        ]
        notes = []
        if reserved_count:
            clips_by_class = [
                clips[: min(reserved_count, len(clips) // 2)] for clips in clips_by_class
            ]
            reserved_paths = {
                sample.path for clips in clips_by_class for clip in clips for sample in clip
            }
            test = [sample for sample in test if sample.path not in reserved_paths]
            notes.append(
                f"{len(clips_by_class[0])} live and {len(clips_by_class[1])} spoof clips of the "
                "target are reserved for shots and left out of the test set."
            )
            if min(map(len, clips_by_class)) < reserved_count:
                notes[0] += (
                    f" {reserved_count} a class were wanted, but half of each class stays to test."
                )
        live, spoof = ([*interleave_longest(*clips)][:limit] for clips in clips_by_class)
        if self.count:
            notes.insert(0, self._describe_shots(live, spoof, test))
        shots = live + spoof
        if reserved_count and any(shot.shipped and not shot.video for shot in shots):
            notes.append(
                "The target's images name no clip, so other frames of the shots' clips may "
                "remain in the test set."
            )
        return ShotSelection(shots, test, notes)

    def _describe_shots(self, live: Clip, spoof: Clip, test: Sequence[Sample]) -> str:
        origin = "the target's train split" if self.source == "train" else "the target"
        is_from_list = self._uses_published_lists and any(
            _get_shot_index(sample) == 0 for sample in live
        )
        method = "from its _shot lists" if is_from_list else f"shot_seed {self.seed or 0}"
        note = (
            f"Few-shot: {len(live)} live and {len(spoof)} spoof samples of {origin} are trained "
            f"on ({method})."
        )
        if isinstance(self.count, int) and min(len(live), len(spoof)) < self.count:
            note += f" It is too small for the {self.count} a class that were asked for."
        shot_subjects = {sample.subject for sample in (*live, *spoof) if sample.subject}
        if any(sample.subject in shot_subjects for sample in test):
            note += " Their subjects also appear in the test set."
        return note
