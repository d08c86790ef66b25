"""Checks that the data has the modalities that a model reads."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fastk.data.dataset import PreparedSet
from fastk.errors import UserError
from fastk.structures import MODALITIES, Sample

MAX_MISSING_RATE_GAP = 0.1  # between the classes; above it, a modality's absence is a shortcut


def require_modalities(training_samples: Sequence[Sample], modalities: Sequence[str]) -> None:
    """Raises if no training sample has one of `modalities`."""
    for name in modalities[1:]:
        if not any(sample.get_plane(name) for sample in training_samples):
            raise UserError(
                f"model.modalities has '{name}', and no training file has it. Name those files in "
                f"a manifest's column '{name}', or remove it from model.modalities."
            )


def describe_missing_modalities(
    samples: Sequence[Sample], modalities: Sequence[str], split: str
) -> list[str]:
    """Returns a note on each of `modalities` that some of `samples` lack."""
    notes = []
    for name in modalities[1:]:
        missing = Counter(sample.live for sample in samples if not sample.get_plane(name))
        if not missing:
            continue
        note = f"{missing.total()} of {len(samples)} {split} files have no {name}, which is masked."
        totals = Counter(sample.live for sample in samples)
        rates = [missing[is_live] / total for is_live, total in totals.items()]
        if max(rates) - min(rates) > MAX_MISSING_RATE_GAP:
            note += (
                f" They are {missing[True]} of {totals[True]} live files and {missing[False]} of "
                f"{totals[False]} spoofs, so its absence reveals the label."
            )
        notes.append(note)
    return notes


def describe_modalities(data: Mapping[str, PreparedSet], modalities: Sequence[str]) -> list[str]:
    """Returns notes on modalities that a split lacks, or that only its manifest names."""
    notes = [
        note
        for split, prepared in data.items()
        for note in describe_missing_modalities(prepared.samples, modalities, split)
    ]
    listed_names = {
        plane.name for sample in data["train"].samples for plane in sample.planes if plane.origin
    }
    return notes + [
        f"The manifest's column '{name}' is not given to the model. Add it to model.modalities."
        for name in MODALITIES
        if name in listed_names and name not in modalities
    ]
