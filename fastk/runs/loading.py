"""Opens a run, an export or a pretrained config."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastk.config.loading import SHIPPED_CONFIG_DIRECTORY, load_config
from fastk.config.packages import is_package_reference
from fastk.errors import UserError
from fastk.runs.directory import RunDirectory
from fastk.runs.exported import SavedExport
from fastk.runs.hub import download_run, is_hub_reference
from fastk.runs.run_file import extract_run_file, is_run_file
from fastk.runs.saved_model import SavedModel
from fastk.runtime.export import is_export
from fastk.runtime.thresholds import OperatingPoint

if TYPE_CHECKING:
    from fastk.runs.saved_run import SavedRun


def is_pretrained(path: str | Path) -> bool:
    """Whether `path` names a config, such as pretrained/default, and not an existing run."""
    if is_package_reference(path):
        return True
    files = Path(f"{SHIPPED_CONFIG_DIRECTORY}/{Path(path).as_posix()}.py"), Path(path).expanduser()
    is_config = any(file.suffix == ".py" and file.is_file() for file in files)
    return is_config and not RunDirectory(path).config.exists()


def open_directory(path: str | Path) -> RunDirectory:
    """Returns the files of a run directory, of a run file, or of `hf://OWNER/NAME`."""
    if is_hub_reference(path):
        return download_run(path)
    if is_run_file(file := Path(path).expanduser()):
        return extract_run_file(file, file.absolute(), file.stem)
    return RunDirectory(path)


def open_model(
    path: str | Path,
    overrides: Mapping[str, Any] | None = None,
    point: OperatingPoint | None = None,
) -> SavedModel:
    """Opens a run, an export or a pretrained config.

    Args:
        path: A run as for `open_directory`, an export directory, or the name of a config.
        overrides: Config values by dotted key.
        point: The threshold or target error rate. None keeps the model's stored threshold.
    """
    model = SavedExport(path, overrides) if is_export(path) else open_run(path, overrides)
    (point or OperatingPoint()).apply_to(model)
    return model


def open_run(path: str | Path, overrides: Mapping[str, Any] | None = None) -> SavedRun:
    """Opens a torch model, as `open_model` does. Raises if `path` is an export."""
    if is_export(path):
        raise UserError(f"{path} is an export. Name the run folder that it was made from.")
    if is_pretrained(path):
        from fastk.runs.pretrained import PretrainedRun, require_no_training

        config = load_config(Path(path).as_posix(), overrides)
        require_no_training(config)
        run = PretrainedRun(config)
        if (file := Path(path).expanduser()).is_file():
            run.location = file.absolute()
        elif is_package_reference(path):
            run.location = Path(path)
        return run
    # Validate the path before the slow import of torch.
    directory = open_directory(path)
    directory.load_model_results()
    from fastk.runs.saved_run import SavedRun

    return SavedRun(directory, overrides)
