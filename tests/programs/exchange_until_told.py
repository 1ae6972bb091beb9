"""Two ranks, of a "pool" or of a "run", exchange until the file `enough` is there."""

import subprocess
import sys
from pathlib import Path

import wan_sp
from support.ranks import Ranks
from wan_sp.sp_backend.devices import CPU


def exchange(mesh):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):  # A child, as a data loader has.
        Path(f"began-{mesh.sp.rank}").touch()
        while not mesh.sp.any(Path("enough").exists()):
            pass
    Path(f"ended-{mesh.sp.rank}").touch()


if __name__ == "__main__":
    if sys.argv[1] == "pool":
        Ranks([CPU, CPU]).run(exchange)
    else:
        exchange(wan_sp.init_mesh())
