"""Divides samples into the train, validation and target splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from more_itertools import map_reduce

from fastk.data.file_cropper import Frames
from fastk.data.media_files import has_frames
from fastk.data.splits.holdout import TooFewGroupsError, split_holdout
from fastk.data.splits.leak_checks import check_shared_subjects, reject_shared_videos
from fastk.data.splits.shots import Shots, ShotSelection
from fastk.data.splits.sources import read_datasets
from fastk.data.splits.unlabeled import UnlabeledData, remove_labels
from fastk.data.splits.unseen import (
    assign_test_split,
    remove_attack_aliases,
    remove_unnamed_attacks,
    remove_unseen_attacks,
)
from fastk.errors import UserError, suggest_name
from fastk.runtime.common.construction import construct_from_options
from fastk.runtime.modalities import parse_test_modalities
from fastk.structures import MEAN_TARGET, Note, Sample

DEFAULT_ONE_CLASS_BPCER = 0.05


@dataclass(frozen=True)
class Partition:
    """The splits that a protocol gives, with notes for the results."""

    # "train", and where there is one, "validation", "target" and "unlabeled"
    splits: dict[str, list[Sample]]
    target_name: str
    validation: Note  # of the kind "dev", "held_out", "cross_validation" or "none"
    caveats: list[str]
    target_domains: tuple[str, ...] = ()  # if "target" has several, each tested separately


def require_both_classes(samples: Sequence[Sample], description: str) -> None:
    """Raises unless `samples` has both classes. `description` names them in the error."""
    for live, name in ((True, "live"), (False, "spoof")):
        if not any(sample.live == live for sample in samples):
            raise UserError(
                f"There is no {name} sample in {description}. Add some: both classes are needed."
            )


def _require_known(name: str | None, valid_names: set[str], kind: str) -> None:
    if name is not None and name not in valid_names - {""}:
        raise UserError(f"No {kind} is named '{name}'. {suggest_name(name, valid_names - {''})}")


def _parse_names(value: object, option: str) -> tuple[str, ...]:
    """Returns the names in the protocol's `option`, whose `value` is a name, a list or None."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise UserError(f"protocol.{option} is a name, a list of names or None; not {value!r}.")
    names = tuple(map(str, items))
    if len(set(names)) < len(names):
        raise UserError(f"protocol.{option}={list(names)} repeats a name. List each once.")
    return names


def _is_option_unset(key: str, **options: Any) -> bool:
    """Returns whether the dotted `key` is None in `options`, so that each fold sets it."""
    node: Any = options
    for name in key.split("."):
        if not isinstance(node, Mapping) or name not in node:
            raise UserError(
                "protocol.fold_over is target, unseen_attack, shot_seed, or an option that a "
                f"dataset's config names; not '{key}'."
            )
        node = node[name]
    return node is None


def _split_holdout_by_dataset(
    train: list[Sample], fraction: float, reason: str = ""
) -> tuple[list[Sample], list[Sample], Note]:
    """Holds out from each public dataset separately. A user's domains may share subjects."""
    candidates = [sample for sample in train if not sample.shipped or sample.shipped.validates]
    # Supplementary data is held out only if it is the only source, and only by subject.
    candidates = candidates or [sample for sample in train if sample.subject]
    pools = map_reduce(candidates, lambda sample: sample.domain if sample.shipped else None)
    validation: list[Sample] = []
    group_kinds = set()
    for pool in list(pools.values()) or [candidates]:
        _, held_out, group_kind = split_holdout(pool, fraction)
        validation += held_out
        group_kinds.add(group_kind)
    validation_ids = set(map(id, validation))
    remaining = [sample for sample in train if id(sample) not in validation_ids]
    description = " and ".join(sorted(group_kinds)) + reason
    return remaining, validation, Note.from_text("held_out", description)


def _expand_to_frames(samples: Sequence[Sample], frame_count: int) -> list[Sample]:
    """Replaces each video with one sample for each of `frame_count` frame positions."""
    expanded = []
    for sample in samples:
        if has_frames(sample.path):
            expanded += [replace(sample, position=i) for i in range(frame_count)]
        else:
            expanded.append(sample)
    return expanded


class Protocol:
    """Divides datasets into the train, validation and target splits.

    As in the papers, a domain consists of its train and test samples. The sources' dev samples
    are used for validation. docs/reference/protocols.md has the details.

    Args:
        datasets: By name, configs of `DATASETS`.
        crop: The options of `CropSettings`, such as `detector`, `margin`, `scale` and `no_face`.
        train_frames: The `start` and `count` of the frames to use from each training video.
        test_frames: The same, for validation and target videos.
        target: The domain to test on, or a list of domains that are tested separately. With
            None, the test split is the target.
        target_splits: Which of the target domain's splits are tested.
        target_attacks: Which attack species are tested. Empty means all.
        unseen_attack: A species or a list of them, to test on and to keep out of training and
            validation.
        validation: The fraction of training data to hold out if there is no dev split. None turns
            validation off.
        train_on_dev: Whether to train on the sources' dev splits too.
        shared_subjects: Whether a subject may be in two splits.
        per_frame: Whether each frame of a video gets its own score.
        shots: How many target samples of each class to train on, or "all".
        shot_seed: Seeds the choice of shots. With None, a published list is used if there is one.
        shots_from: Which of the target's splits the shots come from: "test" or "train".
        reserved: How many clips of each class leave the test set, whether or not they are shots.
        fold_over: An option that takes each of `fold_values` in turn, unless it is set.
        fold_values: The values of that option, one for each protocol fold.
        column_synonyms: Whether a manifest's `person_id` is read as `subject`, and so on.
        sources: The domains to train on. With None, every domain that is not a target trains.
        unlabeled: Target data that training may read without labels: "test", "train" or a
            directory.
        test_time_adaptation: A config of `TEST_TIME_ADAPTERS`, which scores each target.
        one_class: Whether to remove every attack from training and validation.
        one_class_bpcer: The fraction of new live clips that the threshold then rejects. None
            means DEFAULT_ONE_CLASS_BPCER.
        test_modalities: Lists of modalities. The target is also tested with only those of each.
        source_splits: Which of the sources' splits are used. With None, all are.
        pool_targets: Whether several targets are tested as one set.
    """

    def __init__(
        self,
        datasets: Mapping[str, Mapping[str, Any]],
        crop: Mapping[str, Any],
        train_frames: Mapping[str, int],
        test_frames: Mapping[str, int],
        target: str | Sequence[str] | None = None,
        target_splits: Sequence[str] = ("train", "test"),
        target_attacks: Sequence[str] = (),
        unseen_attack: str | Sequence[str] | None = None,
        validation: float | None = 0.2,
        train_on_dev: bool = False,
        shared_subjects: bool = True,
        per_frame: bool = False,
        shots: int | str | None = None,
        shot_seed: int | None = None,
        shots_from: str = "test",
        reserved: int = 0,
        fold_over: str | None = None,
        fold_values: Sequence[Any] = (),
        column_synonyms: bool = False,
        sources: str | Sequence[str] | None = None,
        unlabeled: str | bool | None = None,
        test_time_adaptation: Mapping[str, Any] | None = None,
        one_class: bool | None = None,
        one_class_bpcer: float | None = None,
        test_modalities: Sequence[Sequence[str]] | None = None,
        source_splits: Sequence[str] | None = None,
        pool_targets: bool | None = None,
    ) -> None:
        if not datasets:
            raise UserError("This protocol has no data of its own. Give it some with --data.")
        for option, value in (("validation", validation), ("one_class_bpcer", one_class_bpcer)):
            if value is not None and not (isinstance(value, float) and 0 < value < 1):
                raise UserError(f"protocol.{option} is between 0 and 1, or None; not {value!r}.")
        if one_class is not True and (one_class or one_class_bpcer):
            raise UserError(
                "protocol.one_class is True or None, and one_class_bpcer needs it to be True; "
                f"got {one_class=} and {one_class_bpcer=}."
            )
        self.source_splits = _parse_names(source_splits, "source_splits")
        for split in (*target_splits, *self.source_splits):
            _require_known(split, {"train", "dev", "test"}, "split")
        self.datasets = datasets
        self.crop = crop
        self.validation = validation
        self.targets = _parse_names(target, "target")
        self.pool_targets = bool(pool_targets)
        self.sources = _parse_names(sources, "sources")
        self.unseen_attacks = _parse_names(unseen_attack, "unseen_attack")
        self.unlabeled = UnlabeledData.from_option(unlabeled)
        self.test_time_adaptation = test_time_adaptation
        self.test_modalities = parse_test_modalities(test_modalities)
        self.one_class = bool(one_class)
        self.one_class_bpcer = (one_class_bpcer or DEFAULT_ONE_CLASS_BPCER) if one_class else None
        if "train" in (shots_from, unlabeled):
            target_splits = ("train", "test")
        self.target_splits = {"", *target_splits}
        self.target_attacks = {*(self.unseen_attacks or target_attacks)}
        self.train_on_dev = train_on_dev
        self.shared_subjects = shared_subjects
        self.per_frame = per_frame
        self.column_synonyms = column_synonyms
        self.shots = Shots(shots or 0, shot_seed, reserved, shots_from)
        self.train_frames: Frames = construct_from_options(Frames, train_frames)
        self.test_frames: Frames = construct_from_options(Frames, test_frames)
        fold_options = dict(target=target, unseen_attack=unseen_attack, shot_seed=shot_seed)
        is_unset = fold_over and _is_option_unset(fold_over, datasets=datasets, **fold_options)
        self.fold_over = fold_over if is_unset else None
        self.fold_values = fold_values
        self._reject_conflicts()

    def _reject_conflicts(self) -> None:
        if shared := sorted({*self.sources} & {*self.targets}):
            raise UserError(
                f"protocol.sources and protocol.target both list '{shared[0]}'. Remove it from one."
            )
        if len(self.targets) > 1 and MEAN_TARGET in self.targets:
            raise UserError(
                f"protocol.target lists the domain '{MEAN_TARGET}', which is the results' name for "
                "the mean of the targets. Rename that domain."
            )
        if self.one_class and self.shots.count:
            raise UserError(
                f"protocol.shots={self.shots.count!r} would train on attacks, which "
                "protocol.one_class forbids. Set one of them to None."
            )
        if self.one_class and self.validation is None:
            raise UserError(
                "protocol.one_class takes its threshold from held-out live samples, so "
                "protocol.validation cannot be None."
            )

    @property
    def target_name(self) -> str:
        return "+".join(self.targets or self.unseen_attacks) or "test"

    def _select_datasets(self, domains: Sequence[str]) -> Mapping[str, Mapping[str, Any]]:
        """Returns the datasets named as `domains`, or all datasets unless each domain is one."""
        if not (domains and {*domains} <= self.datasets.keys()):
            return self.datasets
        return {name: config for name, config in self.datasets.items() if name in domains}

    def _is_source(self, sample: Sample) -> bool:
        if self.sources and sample.domain not in self.sources:
            return False
        if self.source_splits and sample.split not in ("", *self.source_splits):
            return False
        return sample.live or not (self.one_class or sample.attack in self.unseen_attacks)

    def _split_sources_and_target(
        self, samples: Sequence[Sample]
    ) -> tuple[list[Sample], list[Sample]]:
        """Returns the source samples, and the target samples of every class and species."""
        sources, target = [], []
        for sample in samples:
            role = sample.shipped and sample.shipped.role
            is_target = sample.domain in self.targets if self.targets else sample.split == "test"
            if not is_target:
                if role != "target" and self._is_source(sample):
                    sources.append(sample)
            elif role != "source" and sample.split in self.target_splits:
                target.append(sample)
        return sources, target

    def _select_tested(self, target: Sequence[Sample]) -> list[Sample]:
        """Drops the species that are not tested, and the split that is declared unlabelled."""
        attacks = self.target_attacks
        if self.unlabeled == UnlabeledData("train") and self.shots.source == "test":
            target = [sample for sample in target if sample.split == "test"]
        return [
            sample for sample in target if sample.live or not attacks or sample.attack in attacks
        ]

    def _select_shots(self, target: Sequence[Sample]) -> ShotSelection:
        """Divides each target into shots and a test set, as if it were the only one."""
        if len(self.targets) < 2:
            return self.shots.select_shots(target)
        merged = ShotSelection([], [], [])
        for name in self.targets:
            selection = self.shots.select_shots([item for item in target if item.domain == name])
            require_both_classes(selection.test, f"the target data of '{name}'")
            merged.shots.extend(selection.shots)
            merged.test.extend(selection.test)
            merged.notes.extend(f"{name}: {note}" for note in selection.notes)
        return merged

    def _require_classes(self, samples: Sequence[Sample], split: str) -> None:
        """Raises unless `samples` has both classes, or with `one_class`, a source has live ones."""
        if split == "target" or not self.one_class:
            require_both_classes(samples, f"the {split} data")
        elif not samples:
            raise UserError(f"There is no live sample in the {split} data. Add some.")

    def _split_validation(
        self, sources: list[Sample], target: list[Sample]
    ) -> tuple[list[Sample], list[Sample], Note]:
        """Returns the training samples, the validation samples, and the kind of validation."""
        dev = [] if self.train_on_dev else [sample for sample in sources if sample.split == "dev"]
        train = [sample for sample in sources if sample.split != "dev"] if dev else sources
        self._require_classes(train, "training")
        if self.validation is None:
            return train, [], Note.from_text("none", "none")
        if not dev:
            return _split_holdout_by_dataset(train, self.validation)
        seen_dev = remove_unseen_attacks(dev, train, target)
        if target and not self.one_class and all(sample.live for sample in seen_dev):
            return _split_holdout_by_dataset(
                train, self.validation, ", since the dev split has no seen attack"
            )
        domain_names = ", ".join(sorted({sample.domain for sample in seen_dev} - {""}))
        suffix = ", without its unseen attacks" if len(seen_dev) < len(dev) else ""
        description = f"the dev split of {domain_names or 'the data'}{suffix}"
        return train, seen_dev, Note.from_text("dev", description)

    def _read_samples(
        self,
        datasets: Mapping[str, Mapping[str, Any]],
        data_root: str,
        required_sources: Sequence[str] = (),
    ) -> tuple[list[Sample], list[Sample], list[str]]:
        """Returns the source samples, the target samples, and their caveats."""
        if self.fold_over:
            raise UserError(
                "This protocol has several folds, which `fastk train` runs in turn. "
                f"Choose one with --cfg-options protocol.{self.fold_over}=VALUE"
            )
        samples, caveats = read_datasets(
            datasets, data_root, self.unseen_attacks, self.column_synonyms
        )
        domains = {sample.domain for sample in samples}
        for domain in (*self.targets, *required_sources):
            _require_known(domain, domains, "domain")
        attacks = {sample.attack for sample in samples}
        for attack in sorted(self.target_attacks):
            _require_known(attack, attacks, "attack")
        has_target = self.targets or any(sample.split == "test" for sample in samples)
        if self.unseen_attacks and not has_target:
            samples = assign_test_split(samples, self.unseen_attacks)
            caveats.append(
                "The data has no test split, so subjects or clips were set aside as one."
            )
        samples = remove_attack_aliases(samples, self.unseen_attacks, caveats)
        return *self._split_sources_and_target(samples), caveats

    def build_test_set(self, data_root: str) -> tuple[list[Sample], list[str]]:
        """Returns the target split and its caveats. If it is whole datasets, no other is read."""
        _, target, caveats = self._read_samples(self._select_datasets(self.targets), data_root)
        test = self._select_shots(self._select_tested(target)).test
        if self.per_frame:
            test = _expand_to_frames(test, self.test_frames.count)
        return test, caveats

    def _check_unlabeled(
        self, unlabeled: list[Sample], splits: Mapping[str, list[Sample]]
    ) -> list[str]:
        """Runs the leak checks between `unlabeled` and each of `splits` that it may not overlap."""
        notes = []
        for split, samples in splits.items():
            if split != "target" or self.unlabeled != UnlabeledData("test"):
                pair = {split: samples, "unlabeled": unlabeled}
                reject_shared_videos(pair)
                notes += check_shared_subjects(pair, self.shared_subjects)
        return notes

    def partition(self, data_root: str) -> Partition:
        """Reads the datasets under `data_root`, divides them, and checks for leaks."""
        used_domains = (*self.sources, *self.targets) if self.sources and self.targets else ()
        sources, whole_target, caveats = self._read_samples(
            self._select_datasets(used_domains), data_root, self.sources
        )
        unlabeled = self.unlabeled.select_samples(whole_target) if self.unlabeled else []
        target = self._select_tested(whole_target)
        if self.unseen_attacks:
            sources = remove_unnamed_attacks(sources, caveats)
        train, validation, kind = self._split_validation(sources, target)
        selection = self._select_shots(target)

        splits = {"train": train}
        if validation:
            splits["validation"] = validation
        if selection.test or self.targets:
            splits["target"] = selection.test
        elif self.test_time_adaptation:
            raise UserError(
                "protocol.test_time_adaptation adapts to the target, and this data has none. Give "
                "it a test split, or name a domain with protocol.target."
            )
        for split, members in splits.items():
            self._require_classes(members, split)
        reject_shared_videos(splits | {"train": train + selection.shots})
        if self.unlabeled:
            caveats += [
                self.unlabeled.create_note(len(unlabeled)),
                *self._check_unlabeled(unlabeled, splits),
            ]
        # Held-out data and shots have their own notes, so their subjects are not checked here.
        held_out = kind.kind == "held_out"
        checked_splits = (
            {"train": train + validation, "target": selection.test} if held_out else splits
        )
        caveats += [
            *selection.notes,
            *check_shared_subjects(checked_splits, self.shared_subjects),
        ]

        shots = selection.shots
        if self.per_frame:
            if self.shots.count != "all":
                shots = _expand_to_frames(shots, 1)
            for split in splits.keys() - {"train"}:
                splits[split] = _expand_to_frames(splits[split], self.test_frames.count)
        if {sample.domain for sample in shots} & {sample.domain for sample in train}:
            # Batches are balanced over domains. In a large domain, shots would rarely be drawn.
            shots = [replace(sample, domain=f"{sample.domain} shots".strip()) for sample in shots]
        splits["train"] = train + shots
        if unlabeled:
            splits["unlabeled"] = remove_labels(unlabeled)
        target_domains = self.targets if len(self.targets) > 1 and not self.pool_targets else ()
        return Partition(splits, self.target_name, kind, caveats, target_domains)


def build_partition(config: Mapping[str, Any]) -> Partition:
    """Returns a config's splits. Cross-validation replaces held-out data, but not a dev split."""
    protocol: Protocol = construct_from_options(Protocol, config["protocol"])
    try:
        partition = protocol.partition(config["data_root"])
    except TooFewGroupsError:
        if protocol.one_class or config.get("min_threshold") is None:  # no threshold without it
            raise
        protocol.validation = None
        partition = protocol.partition(config["data_root"])
        partition.caveats.append("A class has only one person or clip, so none was held out.")
    can_cross_validate = partition.validation.kind == "held_out" and not protocol.one_class
    if not (config.get("cross_validation") and can_cross_validate):
        return partition
    splits = {**partition.splits}
    splits["train"] = [*splits["train"], *splits.pop("validation")]
    kind = Note.from_text("cross_validation", "cross-validation")
    return replace(partition, splits=splits, validation=kind)
