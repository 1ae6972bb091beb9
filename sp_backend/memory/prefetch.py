"""Prefetch weights to the device one block ahead of their use, into two alternating slots.

A block is a flat run of bytes, so every dtype and quantized format travels alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import overlap, spans, split, within

SLOTS = 2
_ALIGNMENT = 256  # Of each tensor, as a GPU's allocator would give it.


class Weight(NamedTuple):
    source: Tensor
    """The values in host memory, most often in a mapped file."""
    dtype: torch.dtype
    """The dtype in which it is used."""

    @property
    def size(self) -> int:
        return self.source.numel() * self.dtype.itemsize


BlockWeights = Sequence[Weight]


def size_of(block: BlockWeights) -> int:
    return _places(block)[-1].stop


def _places(block: BlockWeights) -> tuple[range, ...]:
    return spans(-(-weight.size // _ALIGNMENT) * _ALIGNMENT for weight in block)


def _views(block: BlockWeights, slot: Tensor) -> list[Tensor]:
    return [
        slot[place.start : place.start + weight.size].view(weight.dtype).view(weight.source.shape)
        for weight, place in zip(block, _places(block), strict=True)
    ]


def _read_range(block: BlockWeights, wanted: range, scratch: Tensor) -> Tensor:
    """Return a range of a block's bytes, reading only the weights that reach into it."""
    whole = scratch.resize_(size_of(block))
    for view, weight, place in zip(_views(block, whole), block, _places(block), strict=True):
        if overlap(place, wanted):
            view.copy_(weight.source)
    return whole[within(wanted)].clone()


class WeightPrefetcher(ABC):
    def __init__(self, blocks: Sequence[BlockWeights], device: torch.device) -> None:
        self._blocks = blocks
        size = max(map(size_of, blocks))
        self._slots = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(SLOTS)]
        self._spare = 0  # The slot that is not in use.
        self._coming: tuple[int, Callable[[], None]] | None = None

    def prefetch(self, index: int) -> None:
        """Start to bring a block, while the one before it is still in use."""
        if self._coming is None or self._coming[0] != index:
            self.wait()
            self._coming = index, self._start(index, self._slots[self._spare])

    def take(self, index: int) -> list[Tensor]:
        """Return a block's weights, which are valid until the next block is taken."""
        self.prefetch(index)
        self.wait()
        slot, self._spare = self._slots[self._spare], 1 - self._spare
        return _views(self._blocks[index], slot)

    def wait(self) -> None:
        """Wait for what is on its way."""
        coming, self._coming = self._coming, None
        if coming:
            coming[1]()

    @abstractmethod
    def _start(self, index: int, slot: Tensor) -> Callable[[], None]:
        """Start to fill `slot`, and return what waits for that."""


class OffloadPrefetcher(WeightPrefetcher):
    """Copies every block from host memory. Ranks that map one file share its pages."""

    def __init__(self, blocks: Sequence[BlockWeights], device: torch.device) -> None:
        super().__init__(blocks, device)
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
        self._spare_is_free = self._mark()

    def take(self, index: int) -> list[Tensor]:
        weights = super().take(index)
        self._spare_is_free = self._mark()
        return weights

    def _mark(self) -> Any:
        """Record an event after the work that the GPU has been given so far."""
        return self._current_stream().record_event()

    def _current_stream(self) -> Any:
        return torch.get_device_module(self._device).current_stream(self._device)

    def _start(self, index: int, slot: Tensor) -> Callable[[], None]:
        self._stream.wait_event(self._spare_is_free)
        with torch.get_device_module(self._device).stream(self._stream):
            for view, weight in zip(_views(self._blocks[index], slot), self._blocks[index], strict=True):
                view.copy_(weight.source, non_blocking=True)
        return lambda: self._current_stream().wait_stream(self._stream)


class ShardedPrefetcher(WeightPrefetcher):
    """Keeps a shard of every block on each rank, and gathers the rest from the others.

    Making it needs no other rank. It keeps no source, so `blocks` may make each as it is asked for.
    `after_reading` is called whenever one is done with.
    """

    def __init__(
        self, blocks: Iterable[BlockWeights], group: Group, after_reading: Callable[[], None]
    ) -> None:
        self._group = group
        self._shares, self._own, layouts = [], [], []
        scratch = torch.empty(0, dtype=torch.uint8, device=group.device)
        for block in blocks:
            self._shares.append(split(range(size_of(block)), group.size))
            self._own.append(_read_range(block, self._shares[-1][group.rank], scratch))
            layouts.append([Weight(torch.empty_like(x.source, device="meta"), x.dtype) for x in block])
            after_reading()
        del scratch
        super().__init__(layouts, group.device)

    def _start(self, index: int, slot: Tensor) -> Callable[[], None]:
        parts = {peer: slot[within(share)] for peer, share in enumerate(self._shares[index])}
        own = self._own[index]
        parts.pop(self._group.rank).copy_(own)
        return self._group.start_send_recv(dict.fromkeys(parts, own), parts).wait


class ResidentPrefetcher:
    """Keeps every block on the device, so it has nothing to fetch."""

    def __init__(
        self, blocks: Iterable[BlockWeights], device: torch.device, after_reading: Callable[[], None]
    ) -> None:
        self._blocks = []
        for block in blocks:
            self._blocks.append([x.source.to(device, x.dtype, copy=True) for x in block])
            after_reading()

    def take(self, index: int) -> list[Tensor]:
        return self._blocks[index]

    def prefetch(self, index: int) -> None:
        """Do nothing."""

    def wait(self) -> None:
        """Do nothing."""
