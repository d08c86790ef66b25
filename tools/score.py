"""The same as `fastk score`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["score", *sys.argv[1:]]))
