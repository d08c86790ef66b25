"""Pairs the files of `fastk predict` with those of --depth and --ir."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from more_itertools import map_reduce

from fastk.errors import UserError
from fastk.runtime.prediction.sources import ColourSource, SourceWithPlanes, list_media_files


def _match_stems(files: Sequence[ColourSource], name: str, directory: Path) -> dict[int, Path]:
    """Returns, by index into `files`, the file with the same stem at or under `directory`."""
    plane_files = (file for file in list_media_files(directory)[0] if isinstance(file, Path))
    candidates = map_reduce(plane_files, lambda file: file.stem)
    stems = {index: file.stem for index, file in enumerate(files) if isinstance(file, Path)}
    for stem, count in Counter(stems.values()).items():
        if max(count, len(candidates.get(stem, ()))) > 1:
            raise UserError(
                f"--{name} pairs files by their stem, and several have the stem {stem!r}. Predict "
                "one directory at a time."
            )
    return {index: candidates[stem][0] for index, stem in stems.items() if stem in candidates}


def pair_plane_files(
    files: Sequence[ColourSource], paths: Mapping[str, Path]
) -> list[SourceWithPlanes]:
    """Returns each of `files` with its planes. `paths` has a file or a directory for each name."""
    planes: list[dict[str, Path]] = [{} for _ in files]
    for name, path in paths.items():
        if (path := path.expanduser()).is_dir():
            matches = _match_stems(files, name, path)
        elif len(files) == 1:
            matches = {0: path}
        else:
            raise UserError(f"--{name} {path} is no directory, and there are {len(files)} files.")
        for index, plane_file in matches.items():
            planes[index][name] = plane_file
    return [*map(SourceWithPlanes, files, planes, strict=True)]
