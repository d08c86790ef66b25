"""The crops and lists that FLIP and ViTAF read: {MCIO,WCS}/{frame/DATASET,txt}/."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastk.data.readers.lists import read_list_rows
from fastk.structures import DatasetAnnotations, Note, Sample

SPLIT_AND_LABEL = r"(?P<set>train|test)/(?P<label>real|fake)/"  # the usual prefix of a path
SEARCH_PATTERNS = ("frame", "*/frame", "*/data/*/frame", "data/*/frame")  # under the data root


def _get_directory_name(domain: str) -> str:
    return "celeb" if domain == "celeba" else domain


def find_directories(data_root: Path, domain: str) -> list[Path]:
    """Returns the distinct directories of preprocessed crops of `domain` under `data_root`."""
    directories = {
        directory.resolve(): directory
        for pattern in SEARCH_PATTERNS
        for directory in data_root.glob(f"{pattern}/{_get_directory_name(domain)}")
    }
    return sorted(directories.values())


def add_annotations(samples: Sequence[Sample], title: str) -> tuple[list[Sample], list[str]]:
    """Annotates `samples` as crops, and returns them with notes on the dataset `title`.

    The lists in txt/, if present, filter the samples and give the order of the shots.
    """
    name = _get_directory_name(samples[0].domain)
    depth = 2 if name == "celeb" else 3
    directory = samples[0].path.parents[depth - 1]
    lists = {
        file.stem: [row[0].partition("/")[2] for row in read_list_rows(file)]
        for file in (directory.parent.parent / "txt").glob(f"{name}_*.txt")
    }
    shot_indices = {
        entry: index
        for label in ("real", "fake")
        for index, entry in enumerate(lists.get(f"{name}_{label}_shot", []))
    }
    # Only the train lists imply that unlisted files are excluded.
    has_train_lists = all(f"{name}_{label}_train" in lists for label in ("real", "fake"))
    listed = {entry for entries in lists.values() for entry in entries} if has_train_lists else None

    annotated = []
    single_frame_count = 0
    for sample in samples:
        entry = "/".join(sample.path.parts[-depth:]).lower()
        if listed is None or entry in listed:
            second_frame = sample.path.with_name(sample.path.name.replace("_frame0.", "_frame1."))
            later_frames: tuple[Path, ...] = ()
            if second_frame != sample.path:
                if second_frame.is_file():
                    later_frames = (second_frame,)
                else:
                    single_frame_count += 1
            annotations = replace(
                sample.shipped or DatasetAnnotations(),
                framing="crop",
                boxes=None,
                later_frames=later_frames,
                shot=shot_indices.get(entry),
            )
            annotated.append(replace(sample, shipped=annotations))
    notes = [f"{title} is read from the preprocessed crops in {directory}, as they are."]
    missing_counts = {
        "files that its lists name are absent": len(listed or annotated) - len(annotated),
        "videos have a frame0 and no frame1": single_frame_count,
    }
    notes += [
        Note.from_text("incomplete", f"{title} is incomplete: {count} {description}.")
        for description, count in missing_counts.items()
        if count
    ]
    return annotated, notes
