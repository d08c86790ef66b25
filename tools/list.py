"""The same as `fastk list`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["list", *sys.argv[1:]]))
