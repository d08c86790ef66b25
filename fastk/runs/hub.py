"""Pushes a run file to the Hugging Face Hub, and downloads `hf://OWNER/NAME[@REVISION]`."""

import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from fastk.errors import UserError
from fastk.runs.directory import RunDirectory
from fastk.runs.run_file import SUFFIX, extract_run_file, write_run_file
from fastk.runtime import VERSION
from fastk.runtime.common.downloads import find_download_cause, translate_download_errors

if TYPE_CHECKING:
    from fastk.runs.saved_run import SavedRun

PREFIX = re.compile(r"hf:/+")  # a Path keeps only one of the slashes
REPOSITORY_FILE, CARD_FILE = f"run{SUFFIX}", "README.md"
CARD = """\
---
library_name: fastk
pipeline_tag: image-classification
tags: [face-anti-spoofing]
---

A face anti-spoofing model, saved by fastk {version}. Loading it executes nothing from it.

```python
import fastk

predictor = fastk.Predictor("hf://{repository}")
print(predictor("photo.jpg").label)
```

Measure it on your own captures before you rely on it, with `fastk test`.
"""


def is_hub_reference(path: str | Path) -> bool:
    return bool(PREFIX.match(Path(path).as_posix()))


def _require_repository_name(repository: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    with suppress(ValueError):
        validate_repo_id(repository)
        if "/" in repository:
            return
    raise UserError(f"The Hub repository is {repository!r}; expected OWNER/NAME.")


def download_run(reference: str | Path) -> RunDirectory:
    """Returns the run of a Hub reference. Its `location` names the commit."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = PREFIX.sub("", Path(reference).as_posix(), count=1).partition("@")
    _require_repository_name(repository)
    advice = (
        f"The repository needs the {REPOSITORY_FILE} that `fastk push` writes. If it is private, "
        "run `hf auth login` or set HF_TOKEN."
    )
    with translate_download_errors(f"The run hf://{repository}", advice):
        file = Path(hf_hub_download(repository, REPOSITORY_FILE, revision=revision or None))
    try:
        return extract_run_file(file, Path(f"hf://{repository}@{file.parent.name}"), repository)
    except UserError as error:
        raise UserError(f"{error} Its cached copy is {file.resolve()}.") from None


def push_run(
    run: SavedRun, repository: str, public: bool = False, self_contained: bool = False
) -> tuple[str, list[str]]:
    """Commits the run's file, and a model card if there is none.

    Returns the reference that opens this commit, and the notes of `write_run_file`.
    """
    from huggingface_hub import CommitOperationAdd, HfApi

    repository = PREFIX.sub("", repository, count=1)
    _require_repository_name(repository)
    api = HfApi()
    with TemporaryDirectory(prefix="fastk-push-") as directory:
        file = Path(directory, REPOSITORY_FILE)
        notes = write_run_file(run, file, self_contained)
        try:
            api.create_repo(repository, private=not public, exist_ok=True)
            info = api.model_info(repository)
            if not (public or info.private):
                raise UserError(
                    f"{repository} is public, so nothing was pushed. To publish, give --public."
                )
            if public and info.private:
                notes.append(f"{repository} stays private: change that in its settings on the Hub.")
            operations = [CommitOperationAdd(REPOSITORY_FILE, file)]
            if CARD_FILE not in {sibling.rfilename for sibling in info.siblings or ()}:
                card = CARD.format(version=VERSION, repository=repository)
                operations.append(CommitOperationAdd(CARD_FILE, card.encode()))
            commit = api.create_commit(repository, operations, commit_message="Save a fastk run")
        except Exception as error:  # hf_xet reports a failed transfer as a RuntimeError
            if not (cause := find_download_cause(error)):
                raise
            raise UserError(
                f"The run could not be pushed to {repository}: {cause}\nIt needs a token that may "
                "write there: run `hf auth login`, or set HF_TOKEN."
            ) from None
    return f"hf://{repository}@{commit.oid}", notes
