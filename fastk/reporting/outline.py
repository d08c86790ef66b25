"""sweep.json, with which a later report of a sweep's directory keeps its title and order."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from fastk.runs.directory import RunDirectory
from fastk.runtime.common.json_files import FORMAT, read_json, require_format, require_keys

FILE_NAME = "sweep.json"


@dataclass(frozen=True)
class SweepMetadata:
    """The content of sweep.json.

    Attributes:
        title: The report's title.
        metrics: The metrics that its tables show.
        runs: The run directories in row order, relative to the sweep's directory.
    """

    title: str = ""
    metrics: Sequence[str] = ()
    runs: Sequence[str] = ()

    def write_file(self, sweep_directory: Path) -> None:
        """Writes sweep.json in `sweep_directory`."""
        RunDirectory.write_json(sweep_directory / FILE_NAME, {"format": FORMAT, **asdict(self)})

    @classmethod
    def from_directory(cls, directory: Path) -> SweepMetadata:
        """Reads the sweep.json in `directory`. Returns an empty outline if there is none."""
        path = directory.expanduser() / FILE_NAME
        if not path.is_file():
            return cls()
        content = require_format(read_json(path), path)
        require_keys(content, path, {"title": str, "metrics": list, "runs": list})
        return cls(content["title"], content["metrics"], [*map(str, content["runs"])])


def expand_sweeps(paths: Sequence[Path]) -> tuple[list[Path], SweepMetadata]:
    """Inserts each sweep's runs, in its order, before the sweep's directory in `paths`.

    Returns:
        The expanded paths, and the outline of the only directory in `paths`, or an empty one.
    """
    expanded_paths: list[Path] = []
    outlines = []
    for path in dict.fromkeys(paths):
        if (directory := path.expanduser()).is_dir():
            outline = SweepMetadata.from_directory(directory)
            outlines.append(outline)
            expanded_paths += filter(Path.is_dir, (directory / run for run in outline.runs))
        expanded_paths.append(path)
    return expanded_paths, outlines[0] if len(outlines) == 1 else SweepMetadata()
