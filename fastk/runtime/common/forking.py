"""Keeps loaded models usable in a forked child, as under `gunicorn --preload`.

A child inherits its parent's thread pools, but not their threads.
"""

import ctypes
import os
import sys
from weakref import WeakSet

_thread_pool_owners: WeakSet[object] = WeakSet()


def register_thread_pool_owner(owner: object) -> None:
    """Makes a forked child leak `owner`, whose destructor would wait for the missing threads."""
    _thread_pool_owners.add(owner)


def _prepare_child() -> None:
    for owner in _thread_pool_owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    if _thread_pool_owners and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)  # OpenMP would wait for them in its next parallel region


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_prepare_child)
