"""The same as `fastk caption`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["caption", *sys.argv[1:]]))
