"""Makes gloo fail as NCCL does on some machines, unless the variable that would cure NCCL is set."""

import os
import time

import torch.distributed as dist

CURES = {"hang": "NCCL_P2P_DISABLE", "corrupt": "NCCL_P2P_DISABLE", "shm": "NCCL_SHM_DISABLE", "dead": "NONE"}


def install(fault):
    if fault == "slow start":
        new_group = dist.new_group
        dist.new_group = lambda *args, **kwargs: time.sleep(2) or new_group(*args, **kwargs)
        return
    sound = dist.all_to_all_single

    def all_to_all_single(output, source, *args, **kwargs):
        if fault == "shm":
            raise dist.DistBackendError("NCCL error\nError while creating shared memory /dev/shm/nccl-a1")
        while fault != "corrupt":
            time.process_time()  # NCCL spins.
        return sound(output, source.flip(0), *args, **kwargs)

    if os.environ.get(CURES[fault]) != "1":
        dist.all_to_all_single = all_to_all_single
