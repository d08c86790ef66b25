"""The exception for errors that a user can fix, and helpers for its messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class UserError(Exception):
    """Invalid input. The message names the cause and the fix.

    The command line prints it without a traceback, and exits with status 2.
    """


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest known name, or else lists the choices."""
    names = {option.lower(): option for option in sorted(known_names)}
    if matches := get_close_matches(name.lower(), names, n=1, cutoff=0.7):
        return f"Did you mean '{names[matches[0]]}'?"
    if len(names) > 30:
        nearest = get_close_matches(name.lower(), names, n=5, cutoff=0)
        return f"The nearest of {len(names)} are: {', '.join(names[key] for key in nearest)}."
    return f"Choose from: {', '.join(names.values())}." if names else "There is none to choose."


def format_list(items: Sequence[object], limit: int = 20) -> str:
    """Formats the first `limit` items for a message, one per indented line."""
    lines = [str(item) for item in items[:limit]]
    if len(items) > limit:
        lines.append(f"... and {len(items) - limit} more")
    return "".join(f"\n  {line}" for line in lines)
