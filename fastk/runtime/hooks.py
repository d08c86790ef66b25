"""The one function that the full package replaces, so that the runtime can open its models too."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from fastk.errors import UserError

if TYPE_CHECKING:
    from fastk.runtime.model import Model

Overrides = Mapping[str, Any] | None


def _refuse_torch_model(path: Path, overrides: Overrides) -> NoReturn:
    raise UserError(
        f"{path} is not an export directory, or is one that reads captions. fastk-runtime opens "
        "no other model. For a run or a pretrained/ config, install fastk in its place."
    )


# Opens a run, a config that needs no training, or an export that reads captions.
open_torch_model: Callable[[Path, Overrides], Model] = _refuse_torch_model
