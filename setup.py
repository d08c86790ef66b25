"""Lists the packages of both wheels, with configs/ as fastk.configs. See also pyproject.toml."""

from os.path import relpath
from pathlib import Path

from setuptools import find_namespace_packages, find_packages, setup

ROOT = Path(relpath(Path(__file__).parent))  # setuptools takes no absolute path
config_folders = find_namespace_packages(ROOT / "configs", exclude=["*__pycache__"])
setup(
    packages=[
        *find_packages(ROOT, include=["fastk", "fastk.*"]),
        "fastk.configs",
        *(f"fastk.configs.{folder}" for folder in config_folders),
    ],
    package_dir={"fastk": str(ROOT / "fastk"), "fastk.configs": str(ROOT / "configs")},
    package_data={"fastk": ["py.typed"], "": ["*.yaml", "*.csv", "templates/*", "page/*"]},
)
