"""Parses the names of classes, attack species and splits, including their synonyms."""

import re
from contextlib import suppress

from fastk.runtime.datasets.normalization import fold_name
from fastk.runtime.datasets.tables import CsvTable

_LIVE_WORDS = ("live", "real", "bonafide", "genuine")
_SPOOF_WORDS = ("spoof", "spoofed", "fake", "attack", "impostor", "imposter")
SPECIES = {word + suffix: word for word in ("print", "replay", "mask") for suffix in ("", "s")}
CLASSES = {
    word + suffix: word in _LIVE_WORDS
    for word in (*_LIVE_WORDS, *_SPOOF_WORDS)
    for suffix in ("", "s")
}
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
SPLITS = {
    word + suffix: split
    for word, split in _SPLIT_WORDS.items()
    for suffix in ("", "set", "data", "files")
}


def normalize_word(text: str) -> str:
    """Removes case and separators, so that "Bona Fide" and "bona_fide" are equal."""
    return re.sub(r"[\s_-]", "", text).casefold()


def _parse_numeric_label(text: str) -> float | None:
    with suppress(ValueError):
        value = float({"true": "1", "false": "0"}.get(text.casefold(), text))
        return value if value.is_integer() else None
    return None


def parse_label(text: str, live_label: str | None = None) -> tuple[bool, str]:
    """Returns whether a label means live, and the attack species if it names one.

    A numeric label needs `live_label`, the number that means live. Raises ValueError otherwise.
    """
    name = normalize_word(text)
    if name in CLASSES or name in SPECIES:
        return CLASSES.get(name, False), SPECIES.get(name, "")
    number = _parse_numeric_label(text)
    if number is None:
        raise ValueError("is not a label; write live or spoof")
    if live_label is None or _parse_numeric_label(live_label) is None:
        raise ValueError(
            "could mean live or spoof, since public lists disagree; "
            "name the live value with --live-label, as in --live-label 1"
        )
    return number == _parse_numeric_label(live_label), ""


def parse_split(text: str) -> str:
    """Returns "train", "dev" or "test" for any of their synonyms, and "" for empty text."""
    if text and normalize_word(text) not in SPLITS:
        raise ValueError("is not a split; write train, dev or test")
    return SPLITS.get(normalize_word(text), "")


def _reject_inverted_labels(
    table: CsvTable, is_live: list[bool], attack_names: list[str], live_label: str
) -> None:
    """Raises UserError if only live rows name an attack, which means that `live_label` is wrong."""
    attack_rows = [row for row, name in enumerate(attack_names) if name in SPECIES]
    if not attack_rows or not all(is_live[row] for row in attack_rows):
        return
    row = attack_rows[0]
    if _parse_numeric_label(table.get_column("label")[row]) is not None:
        raise table.create_error(
            row,
            f"--live-label {live_label} makes this {attack_names[row]} attack live. "
            "Name the other number, or correct the attack",
        )


def read_labels(table: CsvTable, live_label: str | None) -> tuple[list[bool], list[str]]:
    """Returns whether each row is live, and its attack species, which is "" for a live row.

    It reads the columns `label` and `attack`. `live_label` is as in `parse_label`.
    """
    labels = table.parse_column("label", lambda cell: parse_label(cell, live_label))
    attack_names = table.parse_column("attack", fold_name)
    is_live = [live for live, _ in labels]
    if live_label is not None:
        _reject_inverted_labels(table, is_live, attack_names, live_label)
    species = [
        "" if live else (attack_name or label_species)
        for (live, label_species), attack_name in zip(labels, attack_names, strict=True)
    ]
    return is_live, species
