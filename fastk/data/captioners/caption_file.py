"""A captioner that reads precomputed captions from a CSV file."""

from collections.abc import Sequence
from pathlib import Path

from fastk.data.dataset import reject_many_empty_captions
from fastk.errors import UserError, format_list
from fastk.registry import CAPTIONERS
from fastk.runtime.datasets.tables import read_table
from fastk.runtime.faces.inputs import Crop


def _parse_frame(cell: str) -> int | None:
    if cell and not cell.isdecimal():
        raise ValueError("is not a frame number")
    return int(cell) if cell else None


@CAPTIONERS.register_module()
class CaptionFile:
    """Looks up one caption for each crop in a file.

    Args:
        path: A CSV file with the columns `path`, `caption` and optionally `frame`. A row with no
            frame applies to every frame of its file.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        table = read_table(self.path, ("path", "caption"))
        self.captions: dict[tuple[Path, int | None], str] = {}
        rows = zip(
            table.resolve_paths(),
            table.parse_column("frame", _parse_frame),
            table.get_column("caption"),
            strict=True,
        )
        for row, (file, frame, caption) in enumerate(rows):
            if self.captions.setdefault((file.resolve(), frame), caption) != caption:
                raise table.create_error(row, f"{file} already has another caption")

    def check(self) -> None:
        """The file was checked when it was read."""

    def _find_caption(self, crop: Crop) -> str | None:
        """Returns None if no row covers `crop`. A row's caption may be empty."""
        file = crop.path.resolve()
        frame_caption = self.captions.get((file, crop.frame))
        return frame_caption or self.captions.get((file, None), frame_caption)

    def caption(self, crops: Sequence[Crop]) -> list[str]:
        captions = [self._find_caption(crop) for crop in crops]
        pairs = zip(crops, captions, strict=True)
        if missing := [f"{crop.path}, frame {crop.frame}" for crop, text in pairs if text is None]:
            raise UserError(
                f"{self.path} has no caption for {len(missing)} crops. "
                f"Its paths are relative to its directory.{format_list(missing)}"
            )
        empty_paths = [crop.path for crop, text in zip(crops, captions, strict=True) if not text]
        reject_many_empty_captions(empty_paths, len(crops))
        return [text or "" for text in captions]
