"""The lists of MMDG's benchmark, {W,C,P,S}-{train,val,test}.txt, which Flex-Modal also uses."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath, PurePosixPath

from fastk.data.readers.lists import read_list_rows
from fastk.data.readers.public import PublicDataset
from fastk.errors import UserError
from fastk.structures import Sample

LISTS_URL = "https://github.com/OMGGGGG/mmdg"
LIST_SPLITS = {"train": "train", "val": "dev", "test": "test"}


def iterate_listed_frames(dataset: PublicDataset, letter: str) -> Iterator[tuple[PurePath, str]]:
    """Yields the colour path, in lower case, and the split of each line of the lists `letter`."""
    for list_split, split in LIST_SPLITS.items():
        if not (files := dataset.find_files(rf"{letter}-{list_split}\.txt")):
            raise UserError(
                f"{dataset.root} has no {letter}-{list_split}.txt. Copy the directory "
                f"MMDG-Benchmark into it, from {LISTS_URL}"
            )
        for row in read_list_rows(files[0]):
            path = PurePosixPath(row[0])
            if len(row) != 4 or len(path.parts) < 4 or not path.stem.isdecimal():
                raise UserError(
                    f"{files[0]} has the line '{' '.join(row)[:200]}'; expected a frame's colour, "
                    "depth and infrared paths, and a label. Restore the original list."
                )
            yield path, split


def get_frame_key(path: PurePath) -> tuple[str, str, str]:
    """Returns the person, clip and frame of PERSON/CLIP/MODALITY/FRAME.jpg, in any release."""
    person, clip, _, name = path.parts[-4:]
    return person.lower(), clip.lower(), name.partition(".")[0].lstrip("0")


def select_listed_frames(
    samples: Sequence[Sample], dataset: PublicDataset, letter: str
) -> list[Sample]:
    """Returns the listed samples. Their paths give the splits: C-val.txt also has a test frame."""
    keys = {get_frame_key(path) for path, _ in iterate_listed_frames(dataset, letter)}
    listed = [sample for sample in samples if get_frame_key(sample.path) in keys]
    if not listed:
        raise UserError(
            f"{letter}-train.txt and the other lists name none of the files in {dataset.root}. "
            "docs/reference/datasets.md names the release that they need."
        )
    return listed
