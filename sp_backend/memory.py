"""Track one device's free memory, and evict models from it when another needs the space."""

import ctypes
import itertools
import platform
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import psutil
import torch

HEADROOM_BYTES = 2**30
"""Bytes to leave for what no trace shows: the allocator's waste, and the workspace of kernels and NCCL."""


class Evictable(Protocol):
    @property
    def resident_bytes(self) -> int:
        """The bytes that `evict` would free."""

    def evict(self) -> None:
        """Leave the device. The model comes back by itself when it is next used."""


class DeviceMemory:
    """One device's memory, and the models that can be evicted from it."""

    def __init__(self, device: torch.device, num_ranks: int = 1) -> None:
        """`num_ranks` is how many ranks there are, which on CPUs share one memory."""
        self.device = device
        self.evictables: weakref.WeakSet[Evictable] = weakref.WeakSet()
        self.reserved = 0  # Bytes that the user keeps for other programs.
        self._num_ranks = num_ranks

    def free_bytes(self) -> int:
        return max(0, self._unused() - self.reserved)

    def _unused(self) -> int:
        if self.device.type != "cuda":
            return psutil.virtual_memory().available // self._num_ranks
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def spare_bytes(self, activations: int) -> int:
        """Return the bytes that forwards like the last will not need, given an estimate of what they do.

        The estimate may be low. So what torch has cached, which the last one really took, is left out too.
        """
        spare = self.free_bytes() - activations
        if self.device.type == "cuda":
            spare = min(spare, torch.cuda.mem_get_info(self.device)[0] - self.reserved)
        return max(0, spare - HEADROOM_BYTES)

    def reclaimable_bytes(self) -> int:
        """Return the bytes that would be free if every model were evicted."""
        return self.free_bytes() + sum(evictable.resident_bytes for evictable in self.evictables)

    def evict_until(self, size: int, keep: Evictable | None = None) -> None:
        """Evict models, the smallest first, until `size` bytes are free or none is left."""
        if self.free_bytes() >= size:  # As before most forwards. `resident_bytes` walks the layers.
            return
        for evictable in sorted(self.evictables, key=lambda evictable: evictable.resident_bytes):
            if evictable is not keep and evictable.resident_bytes and self.free_bytes() < size:
                evictable.evict()
                torch.cuda.empty_cache()  # Another process may be the one that needs it.

    def __deepcopy__(self, memo: dict[int, Any]) -> "DeviceMemory":
        """Return this object itself: a copy of a model lives on the same device."""
        return self


def can_cache(size: int) -> bool:
    """Whether the system has the memory to keep this many bytes of files in its cache."""
    return size + HEADROOM_BYTES <= psutil.virtual_memory().available


def release_host_memory() -> None:
    """Hand freed host memory back to the system. glibc keeps pieces of up to 32 MB for itself."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def evict_where_short(
    models: Mapping[torch.device, Iterable[Evictable]],
    devices: Sequence[torch.device],
    are_short: Callable[[], Sequence[bool]],
) -> None:
    """Evict this process's models from each rank's device that is short of memory."""
    if any(x.resident_bytes for on_device in models.values() for x in on_device):
        for device in itertools.compress(devices, are_short()):
            for evictable in [x for x in models.get(device, ()) if x.resident_bytes]:
                evictable.evict()
                torch.cuda.empty_cache()
