"""The same as `fastk scan`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["scan", *sys.argv[1:]]))
