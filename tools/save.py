"""The same as `fastk save`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["save", *sys.argv[1:]]))
