import sys

from fastk.cli import main

sys.exit(main())
