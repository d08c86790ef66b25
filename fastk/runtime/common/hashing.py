"""Digests of arrays and settings."""

import hashlib
import json

import numpy as np


def hash_values(*values: object) -> str:
    """Returns the SHA-256 of arrays and JSON values, in hexadecimal."""
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            hasher.update(f"{value.dtype}{value.shape}".encode())
            hasher.update(np.ascontiguousarray(value).data)
        else:
            hasher.update(json.dumps([value], sort_keys=True, default=str).encode())
    return hasher.hexdigest()
