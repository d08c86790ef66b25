"""The same as `fastk push`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["push", *sys.argv[1:]]))
