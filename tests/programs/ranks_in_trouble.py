"""For `wan-sp run`: each rank prints its id, and then gets into the trouble that is named."""

import atexit
import os
import signal
import sys
import time
from unittest import mock

import torch

import wan_sp
from wan_sp.sp_backend.collectives import all_gather
from wan_sp.sp_backend.consistency import abort_on_error


class Ballast:
    """Makes Python slow to go, after all that `atexit` runs, as large models and a busy machine do."""

    def __del__(self, sleep=time.sleep, seconds=8):
        sleep(seconds)


trouble, group = sys.argv[1], wan_sp.init_mesh().sp
os.write(1, f"\npid {os.getpid()}\n".encode())  # Older releases of gloo print there too.
if trouble == "linger":
    sys.ballast = Ballast()
if group.rank == 1:
    if trouble == "stray":
        group.barrier()
    elif trouble == "spin":  # As NCCL does.
        with mock.patch("torch.distributed.barrier", lambda _: sum(1 for _ in iter(int, 1))):
            group.barrier()
    elif trouble in ("rest", "linger"):
        time.sleep(float(sys.argv[2]))
    elif trouble == "raise":
        atexit.register(time.sleep, 600)  # So the other is the first to exit.
        with abort_on_error(group):
            raise ValueError("the first cause")
    else:
        os.kill(os.getpid(), getattr(signal, trouble))
all_gather(torch.zeros(1), [1, 1], 0, group)
