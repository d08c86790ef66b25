"""The documented import path of `load_config`."""

from fastk.config.loading import load_config

__all__ = ["load_config"]
