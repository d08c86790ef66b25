"""From samples to the crops and captions that a model reads."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fastk.data.file_cropper import CroppedFile, FileCropper, Frames
from fastk.data.splits.protocol import require_both_classes
from fastk.errors import UserError, format_list
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.datasets.unreadable import (
    MAX_LISTED_FILE_COUNT,
    create_unreadable_error,
    exceeds_failure_limit,
)
from fastk.runtime.faces.inputs import Crop
from fastk.structures import Note, Sample

FALLBACK_DESCRIPTIONS = {"box": "the dataset's own box", "centre": "the frame's centre"}


@dataclass
class PreparedSet:
    """The samples of one split, with their crops and captions.

    A sample that is unreadable or shows no face stays in `samples`, and has no crop.
    """

    samples: list[Sample]
    crops: list[Crop]
    sample_indices: np.ndarray  # for each crop, the index of its sample
    contents: list[str]  # for each sample, its file's digest; empty if unreadable
    captions: list[str] | None = None
    unreadable: list[str] = field(default_factory=list)  # each such file, with the reason
    copies: dict[Path, str] = field(default_factory=dict)  # excluded duplicates, with digests

    def select_crops(self, rows: np.ndarray) -> PreparedSet:
        """Returns the crops at `rows`, with the samples that they belong to."""
        sample_indices, owners = np.unique(self.sample_indices[rows], return_inverse=True)
        return PreparedSet(
            [self.samples[i] for i in sample_indices],
            [self.crops[row] for row in rows],
            owners,
            [self.contents[i] for i in sample_indices],
            self.captions and [self.captions[row] for row in rows],
        )

    def pool_scores(self, scores: np.ndarray) -> np.ndarray:
        """Averages the crops' probabilities for each sample.

        Args:
            scores: The logit of each crop, [crop count].

        Returns:
            The logit of each sample, float32 [sample count]; NaN for a sample with no crop.
        """
        logits = scores.astype(np.float64)
        log_live, log_spoof = np.full((2, len(self.samples)), -np.inf)
        with np.errstate(invalid="ignore"):
            np.logaddexp.at(log_live, self.sample_indices, -np.logaddexp(0, -logits))
            np.logaddexp.at(log_spoof, self.sample_indices, -np.logaddexp(0, logits))
            return (log_live - log_spoof).astype(np.float32)

    def select_domain(self, domain: str) -> PreparedSet:
        """Returns the samples of `domain`, including those with no crop."""
        return self.select_samples(np.array([sample.domain == domain for sample in self.samples]))

    def select_samples(self, sample_mask: np.ndarray) -> PreparedSet:
        """Returns the samples in `sample_mask`, [sample count], including those with no crop."""
        crop_mask = sample_mask[self.sample_indices]
        return PreparedSet(
            [*compress(self.samples, sample_mask)],
            [*compress(self.crops, crop_mask)],
            sample_mask.cumsum()[self.sample_indices[crop_mask]] - 1,
            [*compress(self.contents, sample_mask)],
            self.captions and [*compress(self.captions, crop_mask)],
        )

    def select_modalities(self, modalities: Collection[str]) -> PreparedSet:
        """Returns a copy in which every other modality is absent."""
        return replace(self, crops=[crop.select_planes(modalities) for crop in self.crops])

    def shuffle_rows(self, seed: int) -> np.ndarray:
        """Returns the crops' indices in an order that depends only on `seed` and their pixels.

        A reader's order and a file's path can both reveal its label.
        """
        return np.argsort([hash_values(seed, crop.content) for crop in self.crops], kind="stable")

    def list_samples_with_face(self) -> list[Sample]:
        return [self.samples[index] for index in np.unique(self.sample_indices).tolist()]

    def find_empty_captions(self) -> list[Path]:
        """Returns the file of each crop whose caption is empty."""
        pairs = zip(self.crops, self.captions or (), strict=False)
        return [crop.path for crop, caption in pairs if not caption.strip()]

    def build_record(self) -> dict[str, Any]:
        """Returns counts, and fingerprints that do not depend on the files' location."""
        labels = [(sample.live, sample.attack, sample.domain) for sample in self.samples]
        record: dict[str, Any] = {
            "files": len(self.samples),
            "crops": len(self.crops),
            "unreadable": len(self.unreadable),
            "fingerprint": hash_values(self.contents, labels),
            "captions": self.captions and hash_values(self.captions),
        }
        if any(crop.planes for crop in self.crops):
            record["planes"] = hash_values([crop.plane_content for crop in self.crops])
        if self.copies:
            record["copies"] = sorted(set(self.copies.values()))
        return record

    def collect_caveats(self, split: str, trained_on: Set[str]) -> list[str]:
        """Returns notes on files that show no face, are unreadable, or are in `trained_on`."""
        total = len(self.samples)
        consequence = "were left out" if split in ("train", "unlabeled") else "count as rejected"
        outcomes = {consequence: total - len(set(self.sample_indices)) - self.contents.count("")}
        pairs = list(zip(self.sample_indices.tolist(), self.crops, strict=False))
        for fallback, region in FALLBACK_DESCRIPTIONS.items():
            sample_indices = {index for index, crop in pairs if crop.fallback == fallback}
            outcomes[f"were cropped at {region}"] = len(sample_indices)
        notes = [
            f"{count} of {total} {split} files show no face and {outcome}."
            for outcome, count in outcomes.items()
            if count
        ]
        if self.unreadable:
            text = f"{len(self.unreadable)} {split} files cannot be read and {consequence}:"
            text += format_list(self.unreadable, MAX_LISTED_FILE_COUNT)
            notes.append(Note.from_text("unreadable", text))
        if empty_paths := self.find_empty_captions():
            notes.append(
                f"{len(empty_paths)} of {len(self.crops)} {split} crops, such as one of "
                f"{empty_paths[0]}, have an empty caption."
            )
        if self.copies:
            notes.append(
                f"{len(self.copies)} {split} files, such as {min(self.copies)}, are copies of "
                "training or validation files, and were left out of the test."
            )
        files = zip(self.samples, self.contents, strict=True)
        leaked_paths = [sample.path for sample, digest in files if digest and digest in trained_on]
        if leaked_paths:
            text = (
                f"{len(leaked_paths)} of {total} {split} files, such as {leaked_paths[0]}, were "
                "trained on or validated on, or are copies of such files. This makes the metrics "
                "optimistic."
            )
            notes.append(Note.from_text(f"{split}_leak", text))
        return notes


def get_source_digests(prepared: Mapping[str, PreparedSet]) -> set[str]:
    """Returns the digests of the train and validation files of `prepared`, keyed by split."""
    sources = (data for split, data in prepared.items() if split in ("train", "validation"))
    return {content for data in sources for content in data.contents} - {""}


def get_unlabeled_digests(prepared: Mapping[str, PreparedSet]) -> set[str]:
    """Returns the digests of the unlabelled files of `prepared`, keyed by split."""
    return set(prepared["unlabeled"].contents) - {""} if "unlabeled" in prepared else set()


def _get_forbidden_target_digests(prepared: Mapping[str, PreparedSet]) -> set[str]:
    """Returns the digests that no test file may have, unless it is itself declared unlabelled."""
    digests = get_unlabeled_digests(prepared)
    if digests and (target := prepared.get("target")):
        declared_paths = {sample.path for sample in prepared["unlabeled"].samples}
        files = zip(target.samples, target.contents, strict=True)
        digests -= {digest for sample, digest in files if sample.path in declared_paths}
    return digests | get_source_digests(prepared)


def collect_caveats(
    prepared: Mapping[str, PreparedSet], inherited: Set[str] = frozenset()
) -> list[str]:
    """Returns every split's notes. `inherited` holds the digests of an earlier run's data."""
    leak_digests: dict[str, Set[str]] = {
        "train": set(),
        "validation": set(prepared["train"].contents),
        "target": _get_forbidden_target_digests(prepared) | inherited,
        "unlabeled": get_source_digests(prepared),
    }
    return [
        note
        for split, data in prepared.items()
        for note in data.collect_caveats(split, leak_digests[split])
    ]


def remove_source_duplicates(target: PreparedSet, source_digests: Set[str]) -> PreparedSet:
    """Removes copies of source files from the target, so that it has no effect on training.

    A public benchmark is kept whole, so that its metrics can be compared with published ones.
    """
    files = zip(target.samples, target.contents, strict=True)
    copies = {
        sample.path: content
        for sample, content in files
        if content in source_digests and not sample.shipped
    }
    kept = target.select_samples(np.array([sample.path not in copies for sample in target.samples]))
    require_both_classes(kept.samples, "the test data, other than copies of source files")
    return replace(kept, unreadable=target.unreadable, copies=copies)


def _check_unreadable_counts(
    splits: Mapping[str, Sequence[Sample]], cropped: Mapping[Path, CroppedFile]
) -> None:
    """Raises if any combination of split, domain and class has too many unreadable files."""
    paths_by_stratum = defaultdict(set)
    for split, samples in splits.items():
        for sample in samples:
            paths_by_stratum[split, sample.domain, sample.live].add(sample.path)
    for paths in paths_by_stratum.values():
        unreadable_count = sum(bool(cropped[path].error) for path in paths)
        if exceeds_failure_limit(unreadable_count, len(paths)):
            errors = [file.error for file in cropped.values() if file.error]
            raise create_unreadable_error(errors, len(cropped))


def _build_prepared_set(
    samples: Sequence[Sample], cropped: Mapping[Path, CroppedFile]
) -> PreparedSet:
    files = [cropped[sample.path] for sample in samples]
    crops_by_sample = [
        file.crops
        if sample.position is None
        else file.requested_crops[sample.position : sample.position + 1]
        for sample, file in zip(samples, files, strict=True)
    ]
    return PreparedSet(
        [*samples],
        [crop for crops in crops_by_sample for crop in crops],
        np.repeat(np.arange(len(crops_by_sample)), [len(crops) for crops in crops_by_sample]),
        [file.content for file in files],
        unreadable=list(dict.fromkeys(file.error for file in files if file.error)),
    )


def prepare_splits(
    splits: Mapping[str, Sequence[Sample]],
    cropper: FileCropper,
    frames: Mapping[str, Frames],
    inherited: Set[str] = frozenset(),
) -> dict[str, PreparedSet]:
    """Crops the faces of each split. Raises if one class of a split has no face.

    Args:
        splits: The samples of "train", "validation", "target" or "unlabeled".
        cropper: Crops each file, and caches the result.
        frames: For each split, the frames to select from a video.
        inherited: The digests of files that an earlier run was trained on. Like copies of
            training and validation files, they are removed from the target.
    """
    frames_by_path = {
        sample.path: frames[split] for split, samples in splits.items() for sample in samples
    }
    annotations = {
        sample.path: sample.shipped
        for samples in splits.values()
        for sample in samples
        if sample.shipped
    }
    planes = {
        sample.path: sample.planes
        for samples in splits.values()
        for sample in samples
        if sample.planes
    }
    cropped = cropper.crop_files(frames_by_path, annotations, planes)
    _check_unreadable_counts(splits, cropped)
    prepared = {split: _build_prepared_set(samples, cropped) for split, samples in splits.items()}
    if target := prepared.get("target"):
        prepared["target"] = remove_source_duplicates(
            target, _get_forbidden_target_digests(prepared) | inherited
        )
    for split, data in prepared.items():
        if len({sample.live for sample in data.samples}) == 2:
            description = f"the {split} data in which a face was found"
            require_both_classes(data.list_samples_with_face(), description)
    return prepared


def reject_many_empty_captions(empty_paths: Sequence[Path], crop_count: int) -> None:
    """Raises if `empty_paths`, the files of crops with empty captions, exceed the failure limit."""
    if exceeds_failure_limit(len(empty_paths), crop_count):
        raise UserError(
            f"The captioner gave empty captions for {len(empty_paths)} of {crop_count} crops. "
            "Change captioner.instruction, captioner.model or the caption file."
            + format_list(empty_paths, 5)
        )


def require_informative_captions(prepared: PreparedSet, split: str) -> None:
    """Raises if captions are missing, often empty, or identical throughout the train split."""
    captions = prepared.captions or []
    images = {crop.content for crop in prepared.crops}
    if len(captions) != len(prepared.crops):
        raise UserError(
            f"The captioner gave {len(captions)} captions for {len(prepared.crops)} crops."
        )
    reject_many_empty_captions(prepared.find_empty_captions(), len(captions))
    if split == "train" and len({*captions}) == 1 and len(images) >= 4:
        raise UserError(
            f"All {len(images)} training images have the same caption, '{captions[0]}'. "
            "Change captioner.instruction or captioner.model."
        )


def shuffle_captions(prepared: PreparedSet, seed: int) -> None:
    """Gives each crop a random crop's caption: a control experiment for whether captions help."""
    if captions := prepared.captions:
        order = np.random.default_rng(seed).permutation(len(captions))
        prepared.captions = [captions[i] for i in order]
