"""A run as one file: an uncompressed ZIP archive of a run directory, which holds only data."""

import atexit
import os
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TYPE_CHECKING
from zipfile import ZIP_STORED, BadZipFile, ZipFile, is_zipfile

from fastk.errors import UserError
from fastk.runs.directory import RunDirectory
from fastk.runtime.common.files import write_atomically

if TYPE_CHECKING:
    from fastk.runs.saved_run import SavedRun

SUFFIX = ".fastk"
MEMBER_NAME = re.compile(r"\w+\.json|model\.safetensors|scores/\w[^/\\:]*\.csv")
ZIP_ERRORS = BadZipFile, EOFError, NotImplementedError, OverflowError, RuntimeError, ValueError
# The extracted copy of each run file, by the file's path, inode, size and change time.
EXTRACTED_DIRECTORIES: dict[tuple[Path, int, int, int], Path] = {}


def is_run_file(path: Path) -> bool:
    return path.is_file() and (path.suffix == SUFFIX or is_zipfile(path))


def write_run_file(run: SavedRun, path: str | Path, self_contained: bool = False) -> list[str]:
    """Writes `run` to the new file `path`, and returns notes on its weights.

    Unless `self_contained`, unchanged public weights are referred to and not copied.
    """
    path = Path(path).expanduser()
    if path.exists():
        raise UserError(f"{path} exists. Choose another --out, such as detector{SUFFIX}.")
    with (
        write_atomically(path) as partial_path,
        TemporaryDirectory(".partial", ".", path.parent) as temporary_name,
        ZipFile(partial_path, "w", ZIP_STORED) as archive,
    ):
        directory = RunDirectory(temporary_name)
        notes = run.write_portable_copy(directory, self_contained)
        for file in sorted(filter(Path.is_file, directory.path.rglob("*"))):
            archive.write(file, file.relative_to(directory.path))
    return notes


def _extract_members(file: Path, destination: Path) -> None:
    with ZipFile(file) as archive:
        members = archive.infolist()
        for member in members:
            if not MEMBER_NAME.fullmatch(member.filename):
                raise ValueError(f"it holds {member.filename!r:.80}, which no run has")
            if member.compress_type != ZIP_STORED or member.header_offset < 0:
                raise ValueError(f"its {member.filename} is not stored as fastk writes it")
        # Members may overlap, so a small archive could otherwise fill the disk.
        if sum(member.file_size for member in members) > file.stat().st_size:
            raise ValueError("its members are larger than the file")
        if missing_names := {"config.json", "results.json"} - {*archive.namelist()}:
            raise ValueError(f"it has no {min(missing_names)}")
        archive.extractall(destination)


def _remove_directory(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits its parent's exit handlers
        shutil.rmtree(directory, ignore_errors=True)


def _extract_once(file: Path) -> Path:
    """Returns a directory with the members of `file`, which lasts until this process exits."""
    status = file.stat()
    key = file, status.st_ino, status.st_size, status.st_ctime_ns
    directory = EXTRACTED_DIRECTORIES.get(key)
    if directory and RunDirectory(directory).results.is_file():
        return directory
    directory = Path(mkdtemp(prefix="fastk-run-"))
    try:
        _extract_members(file, directory)
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    atexit.register(_remove_directory, directory, os.getpid())
    EXTRACTED_DIRECTORIES[key] = directory
    return directory


def extract_run_file(file: Path, location: Path, name: str) -> RunDirectory:
    """Returns the verified run in `file`, with that `location` and `name`."""
    advice = "Copy or download it again, or write it again with `fastk save`."
    try:
        path = _extract_once(file.resolve())
    except ZIP_ERRORS as error:
        cause = str(error).rstrip(".") or "it ends early"
        raise UserError(f"{location} is damaged, or is no run file: {cause}. {advice}") from None
    directory = RunDirectory(path)
    directory.location, directory.name = location, name
    try:
        directory.verify_files()
    except UserError as error:
        raise UserError(str(error).replace(str(path), str(location))) from None
    return directory
