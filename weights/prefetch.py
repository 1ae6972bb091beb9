"""Prefetch weights to the device one block ahead of their use, into two alternating slots.

A block is a flat run of bytes, so every dtype and quantized format travels alike.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import overlap, spans, split, within
from wan_sp.weights.upload import Uploader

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


class OffloadPrefetcher:
    """Copies every block from host memory. Ranks that map one file share its pages.

    The device begins a copy only after the work that it was given before `prefetch`. So the slot is free by
    then, and an exchange that was awaited is over.
    """

    def __init__(self, blocks: Sequence[BlockWeights], device: torch.device) -> None:
        self._blocks = blocks
        size = max(map(size_of, blocks))
        self._slots = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(SLOTS)]
        self._uploader = Uploader(device)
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

    def close(self) -> None:
        """Give up what is on its way from host memory, with the thread and the ring. It may be used again."""
        self._coming = None
        self._uploader.close()

    def _start(self, index: int, slot: Tensor) -> Callable[[], None]:
        """Start to fill `slot`, and return what waits for that."""
        block = self._blocks[index]
        copies = [(view, x.source) for view, x in zip(_views(block, slot), block, strict=True)]
        return partial(self._uploader.wait, self._uploader.start(copies))


class ShardedPrefetcher(OffloadPrefetcher):
    """Keeps a shard of every block on each rank, and gathers the rest from the others.

    Making it needs no other rank. The shards are read by `load`, or else kept from a first forward that runs
    as under offload. Call `begin` before each forward.

    Args:
        after_reading: Called whenever a block's sources are done with.
        merge: Returns a block's weights as they are to be kept, given its index and its own.
    """

    def __init__(
        self,
        blocks: Sequence[BlockWeights],
        group: Group,
        after_reading: Callable[[], None],
        merge: Callable[[int, BlockWeights], BlockWeights] | None = None,
    ) -> None:
        super().__init__(blocks, group.device)
        self._group, self._after_reading, self._merge = group, after_reading, merge
        # Now, since within a forward they would fragment the activations' memory.
        self._own = [self._slots[0].new_empty(len(self._shares(x)[group.rank])) for x in blocks]
        self._kept: dict[int, BlockWeights] = {}  # The layout of each block whose shard is here.
        self._is_gathering = False

    @property
    def is_loaded(self) -> bool:
        return len(self._kept) == len(self._blocks)

    def begin(self, may_overlap: bool) -> None:
        """Load the missing shards, unless no rank has any and the forward may do it. It is a collective."""
        if self._group.any(bool(self._kept) or not may_overlap):
            self.load()

    def load(self) -> None:
        """Read the shards that are missing. From then on, blocks are gathered."""
        if not self._is_gathering:
            self.close()
            for index, block in enumerate(self._blocks):
                if index not in self._kept:
                    self._keep(index, block)
            self._blocks, self._is_gathering = [self._kept[n] for n in range(len(self._blocks))], True

    def take(self, index: int) -> list[Tensor]:
        weights = super().take(index)
        if self._is_gathering:
            return weights
        return [x.source for x in self._keep(index, [Weight(x, x.dtype) for x in weights])]

    def close(self) -> None:
        if not self._is_gathering:
            super().close()

    def _shares(self, block: BlockWeights) -> Sequence[range]:
        return split(range(size_of(block)), self._group.size)

    def _keep(self, index: int, block: BlockWeights) -> BlockWeights:
        """Merge a block and keep this rank's shard, reading only the weights that reach into it."""
        block = self._merge(index, block) if self._merge else block
        share = self._shares(block)[self._group.rank]
        if size_of(block) > len(self._slots[0]):  # Merging may give a quantized weight more scales.
            self._slots = [x.new_empty(size_of(block)) for x in self._slots]
        if len(share) != len(self._own[index]):
            self._own[index] = self._slots[0].new_empty(len(share))
        scratch = self._slots[self._spare]
        for view, weight, place in zip(_views(block, scratch), block, _places(block), strict=True):
            if overlap(place, share):
                view.copy_(weight.source)
        self._own[index].copy_(scratch[within(share)])
        self._kept[index] = [Weight(torch.empty_like(x.source, device="meta"), x.dtype) for x in block]
        self._after_reading()
        return block

    def _start(self, index: int, slot: Tensor) -> Callable[[], None]:
        if not self._is_gathering:
            return super()._start(index, slot)
        parts = {peer: slot[within(share)] for peer, share in enumerate(self._shares(self._blocks[index]))}
        own = self._own[index]
        parts.pop(self._group.rank).copy_(own)
        return self._group.start_send_recv(dict.fromkeys(parts, own), parts).wait
