"""Track one device's free memory, and evict models from it when another needs the space."""

import ctypes
import itertools
import platform
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import psutil
import torch

HEADROOM_BYTES = 2**30
"""Bytes to leave for what no trace shows: the allocator's waste, and the workspace of kernels and NCCL."""
_SMALL = 1 / 8
"""A model with up to this share of a device's memory, such as a VAE, stays there beside the transformers."""
_MOST_FOR_OTHER_WORK = 1 / 4
"""The largest share of the room for weights that is left for work between samplers, such as a decode."""
_REMEMBERED_REQUESTS = 4
_FRAGMENTATION = 1.2
"""How much more than their peak the allocator is taken to reserve for activations."""
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)
"""For each version: the folder, the file with a container's limit, and the statistic of what is in use."""


class Evictable(Protocol):
    @property
    def resident_bytes(self) -> int:
        """The bytes that `evict` would free."""

    def evict(self) -> None:
        """Leave the device. The model comes back by itself when it is next used."""


@runtime_checkable
class Divisible(Protocol):
    """An `Evictable` that can also leave in part."""

    last_forward: int
    """What `DeviceMemory.forwards` was after its last forward."""

    def give_up(self, size: int) -> None:
        """Free at least this many bytes, or all."""


class DeviceMemory:
    """One device's memory, and the models that can be evicted from it."""

    def __init__(self, device: torch.device, num_ranks: int = 1) -> None:
        """`num_ranks` is how many ranks there are, which on CPUs share one memory."""
        self.device = device
        self.evictables: weakref.WeakSet[Evictable] = weakref.WeakSet()
        self.reserved = 0  # Bytes that the user keeps for other programs.
        self.num_ranks = num_ranks
        self.forwards = 0  # Of all its divisible models.
        self._requests: deque[int] = deque(maxlen=_REMEMBERED_REQUESTS)

    def free_bytes(self) -> int:
        return max(0, self._unused() - self.reserved)

    def _unused(self) -> int:
        if self.device.type != "cuda":
            return psutil.virtual_memory().available // self.num_ranks
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def reclaimable_bytes(self) -> int:
        """Return the bytes that would be free if every model were evicted."""
        return self.free_bytes() + sum(evictable.resident_bytes for evictable in self.evictables)

    def spared_bytes(self, room: int, activations: int) -> int:
        """Return how much of the room beside a transformer's activations its weights should leave here."""
        sizes = (x.resident_bytes for x in self.evictables if not isinstance(x, Divisible))
        return spared_for(sizes, self._requests, room, activations)

    def evict_until(self, size: int, keep: Evictable | None = None) -> None:
        """Free `size` bytes for work between samplers, such as a decode. Later plans leave room for it."""
        self._requests.append(size)
        self.make_room(size, keep)

    def make_room(self, size: int, keep: Evictable | None = None) -> None:
        """Free memory until `size` bytes are free or no model is left.

        Divisible models give up blocks, the least recently used first. Then the others leave, the smallest
        first. But a divisible model has planned with the room of the large ones, so for it they go first.
        """
        if self.free_bytes() >= size:  # As before most forwards. `resident_bytes` walks the layers.
            return
        large = _SMALL * self.reclaimable_bytes() if isinstance(keep, Divisible) else float("inf")

        def turn(model: Evictable) -> tuple[int, int]:
            if isinstance(model, Divisible):
                return 1, model.last_forward
            return 0 if model.resident_bytes > large else 2, model.resident_bytes

        for model in sorted((x for x in self.evictables if x is not keep and x.resident_bytes), key=turn):
            if (lacking := size - self.free_bytes()) <= 0:
                return
            if isinstance(model, Divisible):
                model.give_up(lacking)
            else:
                model.evict()
            torch.cuda.empty_cache()  # Another process may be the one that needs it.

    def __deepcopy__(self, memo: dict[int, Any]) -> "DeviceMemory":
        """Return this object itself: a copy of a model lives on the same device."""
        return self


class ActivationPeaks:
    """Corrects the estimates of one model's activations by what its forwards have really taken on a GPU.

    It never resets torch's peak, which a script may be reading.
    """

    def __init__(self) -> None:
        self._needs: dict[Hashable, int] = {}
        self._forward: tuple[Hashable, int] = None, 0
        self._before = 0, 0

    def bytes_for(self, estimate: int, inputs: Hashable = None) -> int:
        """Return the memory to leave for the forward that comes next.

        `inputs` stands for all else that decides its peak. If that is not known, the estimate is only raised.
        """
        self._forward = inputs, estimate
        need = self._needs.get(self._forward, estimate)
        return max(need, estimate) if inputs is None else need

    def begin(self, device: torch.device) -> None:
        """Start to measure that forward, once its weights have their memory."""
        self._before = _allocated_and_peak(device)

    def end(self, device: torch.device) -> None:
        """Note the peak of a forward that has run all its blocks."""
        (allocated, old_peak), (_, peak) = self._before, _allocated_and_peak(device)
        need = int(_FRAGMENTATION * (peak - allocated)) + HEADROOM_BYTES
        if peak > old_peak:
            self._needs[self._forward] = max(need, self._needs.get(self._forward, 0))
        elif peak == old_peak > allocated:  # The peak is an earlier one, and so only a bound.
            self._needs.setdefault(self._forward, min(need, self._forward[1]))

    def clear(self) -> None:
        self._needs.clear()


def _allocated_and_peak(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        return 0, 0
    return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)


def can_cache(size: int) -> bool:
    """Whether the system has the memory to keep this many bytes of files in its cache."""
    available = psutil.virtual_memory().available
    for folder, limit, in_use in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # There is no such limit.
            statistics = dict(map(str.split, Path(folder, "memory.stat").read_text().splitlines()))
            available = min(available, int(Path(folder, limit).read_text()) - int(statistics[in_use]))
    return size + HEADROOM_BYTES <= available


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


def spared_for(models: Iterable[int], requests: Iterable[int], room: int, activations: int) -> int:
    """Return the bytes of `room` to leave to the small ones among other models, and to their work.

    `requests` are the bytes which that work has needed. It can use a transformer's `activations` too.
    """
    beyond = (size - activations for size in requests)
    work = max((x for x in beyond if 0 < x <= _MOST_FOR_OTHER_WORK * room), default=0)
    return work + sum(size for size in models if size <= _SMALL * (room + activations))
