"""Opens a model for prediction."""

from os import PathLike
from pathlib import Path

from fastk.runtime import hooks
from fastk.runtime.export import SETTINGS_FILE, Export, is_export
from fastk.runtime.export_settings import read_settings
from fastk.runtime.model import Model


def open_model(path: str | PathLike[str], overrides: hooks.Overrides = None) -> Model:
    """Opens an export. Any model that needs torch is passed to `hooks.open_torch_model`."""
    path = Path(path).expanduser()
    if is_export(path):
        settings = read_settings(path / SETTINGS_FILE)
        if not settings["config"]["captioner"]:
            return Export(path, overrides, settings=settings)
    return hooks.open_torch_model(path, overrides)
