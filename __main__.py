"""Run the `wan-sp` command as `python -m wan_sp`, or as `python FOLDER` from an uninstalled clone."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:
        runpy.run_path(str(Path(__file__).parent / "sp_backend/pool/boot.py"))["import_this_copy"]()

    from wan_sp.cli.main import main

    sys.exit(main())
