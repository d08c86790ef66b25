"""Finds `mypackage::name`: the file configs/name.py of an installed package."""

from importlib.util import find_spec
from pathlib import Path

from fastk.errors import UserError, suggest_name

SEPARATOR = "::"


def is_package_reference(name: str | Path) -> bool:
    return SEPARATOR in str(name) and not Path(name).exists()


def list_config_names(directory: Path) -> list[str]:
    """Returns the configs under `directory`, except for those whose path starts with `_`."""
    files = (path.relative_to(directory) for path in directory.rglob("*.py"))
    names = (file.with_suffix("").as_posix() for file in files)
    return sorted(name for name in names if not name.startswith("_"))


def _find_config_directory(package: str, reference: str) -> Path:
    if not all(part.isidentifier() for part in package.split(".")):
        raise UserError(
            f"'{reference}' must start with the name by which Python imports the package, as in "
            "my_package::name."
        )
    try:
        spec = find_spec(f"{package}.configs")  # imports `package`
    except Exception as error:  # the package is the user's code, so anything can be raised
        if isinstance(error, ModuleNotFoundError) and f"{package}.".startswith(f"{error.name}."):
            raise UserError(
                f"'{reference}' needs the package {package}, which is not installed. Install it "
                "with pip, in the same environment as fastk."
            ) from None
        if not (isinstance(error, ModuleNotFoundError) and error.name == f"{package}.configs"):
            raise UserError(
                f"'{reference}': importing {package} failed: {type(error).__name__}: {error}"
            ) from error
        spec = None
    if not (spec and spec.submodule_search_locations):
        raise UserError(
            f"'{reference}': the package {package} has no directory configs/. If its source has "
            f"one, add {package}.configs to the packages that it installs."
        )
    return Path(next(iter(spec.submodule_search_locations)))


def locate_package_config(reference: str | Path) -> Path:
    """Returns the file of `PACKAGE::NAME`. NAME may have directories, and the suffix .py."""
    reference = Path(reference).as_posix()
    package, _, name = reference.removesuffix(".py").partition(SEPARATOR)
    directory = _find_config_directory(package, reference)
    if not (file := Path(f"{directory}/{name}.py")).is_file():
        suggestion = suggest_name(name, list_config_names(directory))
        raise UserError(
            f"The package {package} has no config '{name}' in {directory}. {suggestion}"
        )
    return file


def format_run_name(reference: str | Path) -> str:
    """Returns the default `name` of a package's config: `PACKAGE/NAME`, or a shipped one's own."""
    name = Path(reference).as_posix().removesuffix(".py").removeprefix(f"fastk{SEPARATOR}")
    return name.replace(SEPARATOR, "/")
