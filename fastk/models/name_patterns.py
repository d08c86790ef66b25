"""Matches module and parameter names against patterns with wildcards, indices and slices."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

INDEX_OR_SLICE = re.compile(r"\.(?:(?P<index>-\d+)|(?P<start>-?\d+)?:(?P<stop>-?\d+)?)(?=\.|$)")


def match_names(pattern: str, names: Collection[str]) -> list[str]:
    """Returns the dotted `names` that match `pattern`.

    Besides fnmatch's wildcards, a component may be a negative index or a slice of numbered
    children, as in "backbone.blocks.-1.mlp" or "backbone.blocks.-4:".
    """
    if not (match := INDEX_OR_SLICE.search(pattern)):
        return [name for name in names if fnmatchcase(name, pattern)]
    matched = []
    for parent in match_names(pattern[: match.start()], names):
        child_pattern = re.compile(rf"{re.escape(parent)}\.\d+")
        children = [*filter(child_pattern.fullmatch, names)]
        if match["index"]:
            index = int(match["index"])
            selected = [children[index]] if -len(children) <= index < 0 else []
        else:
            start, stop = (int(bound) if bound else None for bound in match.group("start", "stop"))
            selected = children[start:stop]
        for child in selected:
            matched += match_names(child + pattern[match.end() :], names)
    return matched
