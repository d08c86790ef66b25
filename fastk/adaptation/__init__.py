"""Adapting a run to a new camera."""
