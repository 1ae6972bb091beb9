"""One device's memory, and the models that can leave it when another needs the room."""

import weakref
from typing import Any, Protocol

import psutil
import torch

SPARE = 2**30
"""Bytes to leave for what no trace shows: the allocator's waste, and the workspace of kernels and NCCL."""


class Tenant(Protocol):
    @property
    def held(self) -> int:
        """The bytes that `release` would free."""

    def release(self) -> None:
        """Leave the device. A tenant comes back by itself when it is next used."""


class Room:
    def __init__(self, device: torch.device, sharers: int = 1) -> None:
        """`sharers` is how many ranks there are, which on CPUs share one memory."""
        self.device = device
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self.reserved = 0  # Bytes that the user keeps for other programs.
        self._sharers = sharers

    def free(self) -> int:
        return max(0, self._unused() - self.reserved)

    def _unused(self) -> int:
        if self.device.type != "cuda":
            return psutil.virtual_memory().available // self._sharers
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def most(self) -> int:
        """What would be free if every tenant left."""
        return self.free() + sum(tenant.held for tenant in self.tenants)

    def make(self, size: int, keep: Tenant | None = None) -> None:
        """Have tenants leave, the smallest first, until `size` bytes are free or none is left."""
        if self.free() >= size:  # As before most forwards. Asking what tenants hold walks their layers.
            return
        for tenant in sorted(self.tenants, key=lambda tenant: tenant.held):
            if tenant is not keep and tenant.held and self.free() < size:
                tenant.release()
                torch.cuda.empty_cache()  # Another process may be the one that needs it.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Room":
        """A copy of a model lives on the same device."""
        return self
