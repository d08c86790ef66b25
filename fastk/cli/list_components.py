"""List the registered components, and the shipped configs, protocols and sweeps."""

from argparse import ArgumentParser, Namespace

from fastk.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_shared(parser, "--import", "--json")


def run_command(arguments: Namespace) -> str | dict:
    from fastk.config.loading import list_shipped_configs, list_shipped_protocols
    from fastk.registry import REGISTRIES
    from fastk.sweeps.definition import list_shipped_sweeps

    groups = {name.lower(): registry.list_names() for name, registry in REGISTRIES.items()}
    groups |= {"configs": list_shipped_configs(), "protocols": list_shipped_protocols()}
    groups["sweeps"] = list_shipped_sweeps()
    if arguments.json:
        return groups
    lines = []
    for group, names in groups.items():
        lines.append(f"{group}:")
        lines += [f"  {name}" for name in names or ["(none)"]]
    return "\n".join(lines)
