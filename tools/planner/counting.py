"""Count what operators do, on real or fake tensors: their arithmetic, traffic and memory."""

import math
import weakref
from collections import Counter
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count, sdpa_flop_count

from wan_sp.sp_backend.torch_internals import CPU_FLASH_ATTENTION, TorchDispatchMode, is_mutating, tree_leaves

Kind = Literal["matmul", "attention", "convolution", "elementwise"]
Work = Counter[Kind]
"""FLOPs, except for element-wise work, which is the bytes read and written."""

CPU_FORMULAS = {
    CPU_FLASH_ATTENTION: lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value),
    torch.ops.aten.mkldnn_convolution: lambda x, weight, *_, out_shape, **__: conv_flop_count(
        x, weight, out_shape
    ),
}
"""The kernels that torch's counter leaves out."""


class PeakMemory(TorchDispatchMode):
    """Follows each storage that an operator makes, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or not (made := storages(result)):
            return result
        new = made - storages((args, kwargs))
        for storage in new:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        if new or is_mutating(func):
            self._ran(func, args, kwargs or {}, result)
        return result

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)

    def _ran(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Called for each operator that is more than a view."""


class WorkCounter(PeakMemory):
    """Follows memory, and also adds up the work of each kind."""

    def __init__(self) -> None:
        super().__init__()
        self.work = Work()
        self._formulas = FlopCounterMode(display=False, custom_mapping=CPU_FORMULAS).flop_registry

    def _ran(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = func.overloadpacket.__name__
        if formula := self._formulas.get(func.overloadpacket):
            kind: Kind = "attention" if "attention" in name else "convolution" if "conv" in name else "matmul"
            self.work[kind] += formula(*args, **kwargs, out_val=result)
        elif "empty" not in name:
            read = args[1:] if name == "copy_" or name.startswith("new_") else args
            self.work["elementwise"] += sum(map(_distinct_bytes, _tensors((read, result))))


def storages(values: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in _tensors(values)}


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _distinct_bytes(x: Tensor) -> int:
    """Return a tensor's bytes, counting a broadcast value once."""
    return x.itemsize * math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step)
