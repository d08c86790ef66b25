"""The requirements that the two wheels declare."""

import tomllib
from importlib.metadata import requires

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.paths import REPOSITORY


def read_requirements(directory, *extras):
    project = tomllib.loads((REPOSITORY / directory / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    return [*map(Requirement, project["dependencies"] + optional)]


def resolve_dependencies(requirements):
    """Returns the canonical names of `requirements` and of their transitive dependencies."""
    pending = list(requirements)
    names = set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if applies and name not in names:
            names.add(name)
            pending += map(Requirement, requires(name) or ())
    return names
