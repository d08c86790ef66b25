"""The same as `fastk train`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
