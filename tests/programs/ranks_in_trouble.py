"""For `wan-sp run`: each rank prints its id, and then gets into the trouble that is named."""

import os
import signal
import sys
import time

import torch

import wan_sp
from wan_sp.sp_backend.collectives import gather

trouble, group = sys.argv[1], wan_sp.init_mesh().sp
os.write(1, f"{os.getpid()}\n".encode())
if group.rank == 1:
    if trouble == "stray":
        group.barrier()
    elif trouble == "rest":
        time.sleep(float(sys.argv[2]))
    else:
        os.kill(os.getpid(), getattr(signal, trouble))
gather(torch.zeros(1), [1, 1], 0, group)
