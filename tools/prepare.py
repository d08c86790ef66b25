"""The same as `fastk prepare`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]]))
