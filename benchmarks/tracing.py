"""Count the memory of tensors, real or fake."""

import gc
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """Follows each storage that an operator makes, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if made := _storages(result):
            for storage in made - _storages((args, kwargs)):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)}


def own_bytes(worker: object) -> int:
    """Of every tensor in a worker, but for those that only map a file, which cannot be resized."""
    storages = _storages([x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)])
    return sum(each.nbytes() for each in storages if each.resizable() and each.device.type != "meta")
