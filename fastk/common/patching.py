"""Temporary monkey-patching, for library behaviour that has no public option."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patch_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets `owner.name` to `value` inside the block, and restores it afterwards."""
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def do_nothing(*_: object, **__: object) -> None:
    """A no-op, to patch over a function."""
