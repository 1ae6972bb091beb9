"""A job for the workers of host_memory.py, which cannot import a script that is being run."""

import gc

import torch

from wan_sp.tools.planner.counting import storages


def own_bytes(worker: object) -> int:
    """Of every tensor in a worker, but for those that only map a file, which cannot be resized."""
    held = storages([x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)])
    return sum(each.nbytes() for each in held if each.resizable() and each.device.type != "meta")
