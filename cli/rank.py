"""The script that `wan-sp run` starts on each rank: `python rank.py [-m] SCRIPT ...`.

It makes "cuda" mean this rank's GPU from the script's first line. Otherwise what a script for one GPU does
before it builds a pipeline would land on the first GPU, on every rank. It also sends heartbeats to the
launcher, ends the rank if the launcher is killed, and keeps a failure to print from ending it.
"""

import json
import os
import runpy
import sys
from pathlib import Path


def main() -> None:
    is_module = sys.argv[1] == "-m"
    sys.argv = sys.argv[1 + is_module :]
    if Path(sys.path[0]).resolve() == Path(__file__).resolve().parent:  # An embedded Python does not add it.
        del sys.path[0]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent))

    runpy.run_path(str(Path(__file__).parents[1] / "sp_backend/pool/boot.py"))["import_this_copy"]()

    from wan_sp.sp_backend.health.parent import LAUNCHER_VARIABLE, RANK_VARIABLES, watch_parent
    from wan_sp.sp_backend.launch.job_control import resume_descendants
    from wan_sp.sp_backend.safe_stdio import protect_streams
    from wan_sp.sp_backend.tempdir import remove_scratch

    protect_streams()
    launcher, _, scratch = os.environ[LAUNCHER_VARIABLE].partition(" ")

    def end_with_launcher() -> None:
        resume_descendants()  # After Ctrl-Z nobody else would wake a data loader's workers.
        remove_scratch(Path(scratch))
        os._exit(1)

    watch_parent(int(launcher), end_with_launcher)
    os.environ.update(json.loads(os.environ.pop(RANK_VARIABLES))[int(os.environ["LOCAL_RANK"])])

    import torch

    from wan_sp.sp_backend.launch.supervisor import note_error, send_heartbeats
    from wan_sp.sp_backend.mesh import own_device
    from wan_sp.sp_backend.torch_build import avoid_libuv_store

    avoid_libuv_store()  # Also for a script that makes its own process group.
    if (device := own_device()).type == "cuda":
        torch.cuda.set_device(device)
    send_heartbeats(str(device))
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        note_error(Path(scratch), error)
        raise


if __name__ == "__main__":
    main()
