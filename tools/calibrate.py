"""The same as `fastk calibrate`."""

import sys

from fastk.cli import main

if __name__ == "__main__":
    sys.exit(main(["calibrate", *sys.argv[1:]]))
