"""Runs fastk's exported face anti-spoofing detectors, without torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastk.runtime import VERSION

if TYPE_CHECKING:
    from fastk.runtime.api import LivenessChallenge, Predictor, watch

__all__ = ["LivenessChallenge", "Predictor", "__version__", "watch"]
__version__ = VERSION


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import fastk` is instant."""
    if name not in __all__:
        raise AttributeError(
            f"fastk-runtime has no '{name}'. It has Predictor, LivenessChallenge and watch."
        )
    return getattr(import_module("fastk.runtime.api"), name)
