"""Turns face crops into a model's batches, and caches the outputs of frozen components."""
