"""The same as `fastk analyze`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["analyze", *sys.argv[1:]]))
