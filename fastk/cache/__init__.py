"""The disk cache: its keys, storage and eviction."""
