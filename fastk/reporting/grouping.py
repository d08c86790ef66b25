"""Groups runs, rows and caveats by a key."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from more_itertools import map_reduce


def group_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Splits `items` into lists with equal `key`, in order of first appearance."""
    return [*map_reduce(items, key).values()]


def cluster_by[T](items: Iterable[T], is_match: Callable[[T, T], bool]) -> list[list[T]]:
    """Adds each of `items` to the first list in which it matches every member, or to a new one."""
    clusters: list[list[T]] = []
    for item in items:
        for cluster in clusters:
            if all(is_match(member, item) for member in cluster):
                cluster.append(item)
                break
        else:
            clusters.append([item])
    return clusters


def make_config_key(config: Mapping[str, Any]) -> str:
    """Returns a hashable key that is equal for equal flat configs."""
    return repr(sorted(config.items()))
