"""Face anti-spoofing on cameras never seen in training."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastk.runtime import VERSION, hooks

if TYPE_CHECKING:
    from fastk.apis import Run, datasets, load, train
    from fastk.runtime.api import LivenessChallenge, Predictor, watch

_RUNTIME_NAMES = ("LivenessChallenge", "Predictor", "watch")
__all__ = [
    "LivenessChallenge",
    "Predictor",
    "Run",
    "__version__",
    "datasets",
    "load",
    "train",
    "watch",
]
__version__ = VERSION


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import fastk` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'fastk' has no attribute '{name}'")
    module_name = "fastk.runtime.api" if name in _RUNTIME_NAMES else "fastk.apis"
    return getattr(import_module(module_name), name)


def _open_torch_model(path: Path, overrides: hooks.Overrides) -> Any:
    return import_module("fastk.runs.loading").open_model(path, overrides)


hooks.open_torch_model = _open_torch_model
