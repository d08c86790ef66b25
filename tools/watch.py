"""The same as `fastk watch`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["watch", *sys.argv[1:]]))
