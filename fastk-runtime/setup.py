"""Lists the wheel's packages: src/fastk, and the two that it shares with fastk."""

from setuptools import find_packages, setup

subpackages = find_packages("../fastk/runtime")
setup(
    packages=[
        *("fastk", "fastk.errors", "fastk.runtime"),
        *(f"fastk.runtime.{name}" for name in subpackages),
    ],
    package_dir={
        "fastk": "src/fastk",
        "fastk.errors": "../fastk/errors",
        "fastk.runtime": "../fastk/runtime",
    },
    package_data={"fastk": ["py.typed"], "fastk.runtime.service": ["page/*"]},
)
