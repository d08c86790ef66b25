"""Show the cache's size, or clear it."""

from argparse import ArgumentParser, Namespace
from collections import Counter

from fastk.cli import options
from fastk.errors import UserError, suggest_name

KINDS = ("features", "crops", "captions")


def add_arguments(parser: ArgumentParser) -> None:
    help = "delete these kinds, or all; entries in use by a running job are kept"
    parser.add_argument("--clear", nargs="*", metavar="KIND", help=help)
    options.add_shared(parser, "--json")


def run_command(arguments: Namespace) -> str | dict:
    from tabulate import tabulate

    from fastk.cache.eviction import SIZE_LIMIT_VARIABLE, get_size_limit, list_usage
    from fastk.cache.storage import get_cache_root

    root = get_cache_root()
    entries = list_usage(root)
    size_limit = get_size_limit()
    notes = []
    if (kinds := arguments.clear) is not None:
        known_kinds = {*KINDS, *(entry.kind for entry in entries)}
        for kind in kinds:
            if kind not in known_kinds:
                raise UserError(
                    f"The cache has no kind '{kind}'. {suggest_name(kind, known_kinds)}"
                )
        selected = [entry for entry in entries if entry.kind in kinds or not kinds]
        evicted = [entry for entry in selected if entry.evict()]
        entries = [entry for entry in entries if entry not in evicted]
        notes.append(f"Deleted {sum(entry.bytes for entry in evicted) / 1e9:.2f} GB.")
        if kept_count := len(selected) - len(evicted):
            notes.append(f"Kept {kept_count} of its directories: in use, or impossible to lock.")
    sizes = Counter[str]()
    for entry in entries:
        sizes[entry.kind] += entry.bytes
    if arguments.json:
        finite_limit = min(size_limit, 2**63)  # JSON has no infinity
        return {"folder": str(root), "limit": finite_limit, "bytes": sizes, "notes": notes}
    rows = [(kind, size / 1e9) for kind, size in (*sizes.most_common(), ("all", sizes.total()))]
    notes.append(
        f"The cache is {root}. Its limit is {size_limit / 1e9:g} GB, "
        f"which {SIZE_LIMIT_VARIABLE} changes."
    )
    return "\n".join([tabulate(rows, ("Kind", "GB"), floatfmt=".2f"), "", *notes])
