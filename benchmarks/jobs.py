"""Jobs for a pool's workers, which cannot import a script that is being run."""

import gc
import sys

import psutil
import torch

from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.tools.planner.counting import storages
from wan_sp.tools.planner.hardware import Link, Rates
from wan_sp.tools.planner.measuring import measure_link, measure_rates
from wan_sp.tools.planner.workload import ForwardWorkload


def rates(worker: Worker, forward: ForwardWorkload) -> Rates:
    return measure_rates(forward, worker.mesh.device)


def link(worker: Worker) -> Link:
    return measure_link(worker.mesh.sp)


def tensor_bytes(worker: Worker) -> int:
    """Return the bytes of a worker's tensors, but for those that only map a file, which cannot be resized."""
    held = _storages()
    return sum(each.nbytes() for each in held if each.resizable() and each.device.type != "meta")


def holdings(worker: Worker) -> tuple[float, ...]:
    """Return the resident MiB, the MiB of live tensors, and the thousands of blocks that Python holds."""
    gc.collect()
    held = _storages()
    resident, in_tensors = psutil.Process().memory_info().rss, sum(each.nbytes() for each in held)
    return resident / 2**20, in_tensors / 2**20, sys.getallocatedblocks() / 1000


def _storages() -> set[torch.UntypedStorage]:
    return storages([x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)])
