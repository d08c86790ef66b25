"""Reads images and videos whose directory names give their labels."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from more_itertools import partition

from fastk.errors import UserError, format_list
from fastk.runtime.datasets.labels import CLASSES, SPECIES, SPLITS, normalize_word
from fastk.runtime.datasets.normalization import NameCanonicalizer, fold_name
from fastk.runtime.datasets.reader import Reader
from fastk.runtime.datasets.samples import Sample
from fastk.runtime.media.discovery import describe_hidden_files, is_media, is_video, list_files


class _PathFields(NamedTuple):
    """The fields that a file's parent directories encode."""

    live: bool
    attack: str
    domain: str
    subdirectories: tuple[str, ...]  # directories below the class that are not a class or species
    split: str


def _parse_directories(directories: tuple[str, ...]) -> _PathFields:
    splits = {
        SPLITS[normalize_word(name)] for name in directories if normalize_word(name) in SPLITS
    }
    if len(splits) > 1:
        raise ValueError("is in two splits")
    names = [name for name in directories if normalize_word(name) not in SPLITS]
    words = [normalize_word(name) for name in names]
    # A class name takes precedence over a species name, so that a domain can be called "replay".
    label_indices = [i for i, word in enumerate(words) if word in CLASSES]
    label_indices += [i for i, word in enumerate(words) if word in SPECIES]
    if not label_indices:
        raise ValueError("is in no live or spoof directory")
    class_index = label_indices[0]
    live = CLASSES.get(words[class_index], False)
    if any(CLASSES.get(words[i], False) != live for i in label_indices if i > class_index):
        raise ValueError("is in both a live and a spoof directory")
    attack = next((SPECIES[word] for word in words[class_index:] if word in SPECIES), "")
    subdirectories = tuple(
        names[i] for i in range(class_index, len(names)) if i not in label_indices
    )
    domain = "/".join(names[:class_index])
    split = next(iter(splits), "")
    return _PathFields(live, attack, domain, subdirectories, split)


def _find_species_directories(all_fields: set[_PathFields]) -> set[str]:
    """Finds directories that name a species, such as phone in spoof/phone/ann, given live/ann.

    If phone were read as the subject, ann could be in two splits.
    """
    people = {
        fold_name(fields.subdirectories[0])
        for fields in all_fields
        if fields.live and fields.subdirectories
    }
    nested_spoofs = (
        fields for fields in all_fields if not fields.live and len(fields.subdirectories) > 1
    )
    pairs = (map(fold_name, fields.subdirectories[:2]) for fields in nested_spoofs)
    return {outer for outer, inner in pairs if inner in people} - people


class Folder(Reader):
    """Images or videos in `[domain/][split/]{live,spoof}/[subject/]...`, one sample per file.

    A directory below the class may be a clip or a person. It is treated as a person, the same one
    wherever its name appears, so that its files stay in one split.

    Args:
        root: The root directory.
    """

    def __init__(self, root: str) -> None:
        self.root = Path(root).expanduser().absolute()

    def read(self) -> list[Sample]:
        parsed_files = {}
        errors = []
        parse_cached = cache(_parse_directories)
        visible, hidden = list_files(self.root)
        skipped, files = map(list, partition(is_media, visible))
        self.notes = describe_hidden_files(hidden)
        if skipped:
            self.notes += [
                f"{len(skipped)} files, such as {skipped[0]}, are not named as images or videos "
                "and were skipped."
            ]
        for path in files:
            relative = path.relative_to(self.root)
            try:
                parsed_files[path] = relative, parse_cached(relative.parent.parts)
            except ValueError as error:
                errors.append(f"{relative} {error}")
        if errors or not parsed_files:
            errors += describe_hidden_files(hidden)
            raise UserError(
                f"{self.root} must hold images or videos, all under [domain/]live/ or "
                f"[domain/]spoof/. Otherwise list them in a manifest.{format_list(errors)}"
            )
        species = _find_species_directories({fields for _, fields in parsed_files.values()})
        samples = []
        domains = NameCanonicalizer()
        subjects = NameCanonicalizer()
        for path, (relative, (live, attack, domain, subdirectories, split)) in parsed_files.items():
            if subdirectories and fold_name(subdirectories[0]) in species:
                attack = attack or fold_name(subdirectories[0])
                subdirectories = subdirectories[1:]
            subject = subjects(subdirectories[0]) if subdirectories else ""
            clip = relative if is_video(path) else relative.parent
            video = clip.as_posix() if subject or is_video(path) else ""
            samples.append(Sample(path, live, attack, domains(domain), subject, video, split))
        return samples
