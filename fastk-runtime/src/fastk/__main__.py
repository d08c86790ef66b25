import sys

from fastk.runtime.cli import main

sys.exit(main())
