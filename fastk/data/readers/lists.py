"""Parses the text lists that public datasets include."""

import re
from pathlib import Path

from fastk.errors import UserError


def read_list_rows(file: Path) -> list[list[str]]:
    """Returns the fields of each line of `file`, in lower case and with forward slashes."""
    text = file.read_text(encoding="utf-8-sig", errors="replace").lower().replace("\\", "/")
    return [fields for line in text.splitlines() if (fields := re.findall(r'[^\s,"]+', line))]


def read_list_labels(file: Path, live: str) -> dict[str, bool]:
    """Returns whether each name in `file` is live. `live` is the digit for it, "0" or "1"."""
    labels: dict[str, bool] = {}
    for *names, label in read_list_rows(file):
        if not names or label not in ("0", "1"):
            raise UserError(
                f"{file} has a line that does not end in the label 0 or 1: "
                f"'{' '.join([*names, label])}'. Restore the original list."
            )
        labels |= dict.fromkeys(names, label == live)
    return labels
