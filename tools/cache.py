"""The same as `fastk cache`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["cache", *sys.argv[1:]]))
