"""`python -m wan_sp` is the `wan-sp` command."""

import sys

from wan_sp.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
