"""The face detectors that a config can name. `fastk.registry.FACE_DETECTORS` shares this dict."""

from collections.abc import Callable
from typing import Any

from fastk.errors import UserError, suggest_name

DETECTOR_TYPES: dict[str, Callable[..., Any]] = {}


def register_detector[T: type](detector_class: T) -> T:
    """A class decorator, for plugins that must also load in fastk-runtime."""
    DETECTOR_TYPES[detector_class.__name__] = detector_class
    return detector_class


def get_detector_type(name: object) -> Callable[..., Any]:
    if not isinstance(name, str) or name not in DETECTOR_TYPES:
        raise UserError(
            f"No face detector is named '{name}'. {suggest_name(str(name), DETECTOR_TYPES)} "
            "A plugin is loaded by `custom_imports`, by --import, or in Python by `import`."
        )
    return DETECTOR_TYPES[name]
