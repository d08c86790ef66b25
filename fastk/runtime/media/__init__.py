"""Decodes image and video files into upright RGB frames."""
