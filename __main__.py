"""`python -m wan_sp` is the `wan-sp` command. So is `python FOLDER`, for a clone that is not installed."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:
        runpy.run_path(str(Path(__file__).parent / "sp_backend/pool/boot.py"))["import_this_copy"]()

    from wan_sp.cli.main import main

    sys.exit(main())
