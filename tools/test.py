"""The same as `fastk test`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
