"""Excludes unseen attacks from training and validation."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from fastk.data.splits.shots import shuffle_clips
from fastk.errors import UserError
from fastk.runtime.common.hashing import hash_values
from fastk.structures import Sample

TEST_FRACTION = 1 / 3
ATTACK_FAMILIES = (  # each matches the public datasets' names for one kind of attack
    r"print|.*photo|poster|a4|cloth|0\d_\w+",
    r"replay|mobile|highdef|\w+_video|screen|pc|pad|phone",
    r".*mask.*|silicone|mannequin|fakehead",
)


def _choose_test_subjects(samples: Sequence[Sample]) -> set[str]:
    subjects = sorted({sample.subject for sample in samples} - {""}, key=hash_values)
    return set(subjects[: math.ceil(TEST_FRACTION * len(subjects))])


def assign_test_split(samples: Sequence[Sample], attacks: Collection[str]) -> list[Sample]:
    """Marks as test a third of each attack's subjects and a third of the live ones.

    Of samples with no subject, it marks a third of the live clips and all of `attacks`.
    """
    unseen = [sample for sample in samples if sample.attack in attacks]
    live = [sample for sample in samples if sample.live]
    subjects = _choose_test_subjects(live)
    for attack in attacks:
        subjects |= _choose_test_subjects([sample for sample in unseen if sample.attack == attack])
    clips = shuffle_clips([sample for sample in live if not sample.subject])
    test_clips = clips[: math.ceil(TEST_FRACTION * len(clips))]
    paths = {sample.path for clip in test_clips for sample in clip}
    paths |= {sample.path for sample in unseen if not sample.subject}
    return [
        replace(sample, split="test")
        if sample.subject in subjects or sample.path in paths
        else sample
        for sample in samples
    ]


def _find_attack_aliases(samples: Sequence[Sample], attack: str) -> set[tuple[str, str]]:
    """Returns (domain, species) where a public dataset has another name for `attack`."""
    family = next((pattern for pattern in ATTACK_FAMILIES if re.fullmatch(pattern, attack)), None)
    domains_with_attack = {sample.domain for sample in samples if sample.attack == attack}
    other_attacks = {
        (sample.domain, sample.attack)
        for sample in samples
        if sample.shipped and sample.domain not in domains_with_attack
    }
    return {
        (domain, name) for domain, name in other_attacks if family and re.fullmatch(family, name)
    }


def remove_attack_aliases(
    samples: Sequence[Sample], attacks: Collection[str], caveats: list[str]
) -> list[Sample]:
    """Drops attacks that a public dataset lists under another name for one of `attacks`."""
    removed: set[tuple[str, str]] = set()
    for attack in attacks:
        aliases = {pair for pair in _find_attack_aliases(samples, attack) if pair[1] not in attacks}
        if aliases:
            names = ", ".join(f"{domain}'s {name}" for domain, name in sorted(aliases))
            caveats.append(f"Attacks of the same kind as {attack} are left out too: {names}.")
        removed |= aliases
    return [sample for sample in samples if (sample.domain, sample.attack) not in removed]


def remove_unseen_attacks(
    dev: Sequence[Sample], train: Sequence[Sample], target: Sequence[Sample]
) -> list[Sample]:
    """Drops the species that are tested and never trained on, and attacks that could be those."""
    trained = {sample.attack for sample in train if not sample.live}
    unseen = {sample.attack for sample in target} - trained - {""}
    if not unseen or "" in trained:  # unnamed attacks in training could be of any species
        return [*dev]
    return [
        sample for sample in dev if sample.live or (sample.attack and sample.attack not in unseen)
    ]


def remove_unnamed_attacks(sources: Sequence[Sample], caveats: list[str]) -> list[Sample]:
    """Drops attacks with no species, which could be the unseen one, and adds a note."""
    remaining = [sample for sample in sources if sample.live or sample.attack]
    if unnamed_count := len(sources) - len(remaining):
        note = (
            f"{unnamed_count} attacks outside the target name no species, "
            "so could be the unseen one"
        )
        if all(sample.live for sample in remaining):
            raise UserError(f"{note}, and there is no other to train on. Name their species.")
        caveats.append(f"{note}, and are left out.")
    return remaining
