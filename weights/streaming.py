"""Bring the blocks that are not resident to the device ahead of their use, into two alternating slots."""

from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.group import Group
from wan_sp.weights.layout import Weight, size_of, views_of
from wan_sp.weights.parts import Parts, parts_of, tensors_of
from wan_sp.weights.shards import Shards
from wan_sp.weights.sources import Arrived, Sources, StoredWeight, tensors_in
from wan_sp.weights.upload import Upload, Uploader

SLOTS = 2


class _Transfer(NamedTuple):
    block: int
    stored: Sequence[StoredWeight]
    tensors: list[Tensor]
    wait: Callable[[], None]


class BlockStream:
    """The blocks that come to the device in each forward.

    A block is gathered if every rank has its shard, and else comes from host memory. As it passes, merged,
    this rank keeps its shard of it, or a copy in host memory, so that it need not be merged again.

    The device begins a transfer only after the work that it was given before. So the slot is free by then,
    and an exchange that was awaited is over.
    """

    def __init__(self, sources: Sources, device: torch.device) -> None:
        self.indices: Sequence[int] = ()
        self.shards: Shards | None = None
        self.keeps_copies = False
        self._sources, self._device, self._uploader = sources, device, Uploader(device)
        self._slots: list[Tensor] = []  # The first is not in use.
        self._coming: _Transfer | None = None
        self._taken: tuple[int, Arrived] | None = None
        self._copying: dict[Upload, dict[str, Parts]] = {}

    @property
    def has_slots(self) -> bool:
        return bool(self._slots)

    def is_gathered(self, index: int) -> bool:
        return self.shards is not None and index in self.shards.gathered

    def allocate(self, indices: Sequence[int], sharded_over: Group | None) -> None:
        """Stream these blocks from now on, and give them the memory that they lack."""
        self.indices, blocks = indices, self._sources.blocks
        if indices and not self._slots:
            size = max(map(size_of, tensors_of(blocks)))
            self._slots = [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in range(SLOTS)]
        if sharded_over:
            self.shards = self.shards or Shards(sharded_over)
            self.shards.group = sharded_over
            for index in sorted(set(indices).difference(self.shards.indices)):
                self.shards.reserve(index, tensors_of([blocks[index]])[0])

    def free_slots(self) -> None:
        self.finish()
        self._slots = []

    def prefetch(self, index: int) -> None:
        """Start to bring a block, while those before it are still in use."""
        if self._coming is None or self._coming.block != index:
            self._wait()
            self._coming = self._start(index)

    def take(self, index: int) -> Arrived:
        """Return a block's weights after their early merges. They are valid until the next block is taken."""
        if self._taken is None or self._taken[0] != index:  # VACE runs a block once for each control.
            self.prefetch(index)
            self._taken, arrived = None, self._wait()
            assert arrived is not None
            self._slots.reverse()
            self._taken = index, self._sources.assemble(arrived.stored, arrived.tensors)
            self._keep(*self._taken)
        return self._taken[1]

    def stop(self) -> None:
        """Give up what is on its way from host memory, and end the thread. The stream may be used again."""
        copying, self._copying, self._taken = self._copying, {}, None
        futures.wait(copying)
        self._uploader.close()
        if self._coming and not self.is_gathered(self._coming.block):
            self._coming = None
        for download, copies in copying.items():
            download.result()
            self._sources.copies |= copies

    def finish(self) -> None:
        """End a forward, leaving nothing on its way."""
        self.stop()
        self._wait()

    def _start(self, index: int) -> _Transfer:
        shards = self.shards if self.is_gathered(index) else None
        stored = shards.layouts[index] if shards else self._sources.stored(self._sources.blocks[index])
        block = tensors_in(stored)
        if size_of(block) > len(self._slots[0]):  # Merging may give a quantized weight more scales.
            self._slots[0] = self._slots[0].new_empty(size_of(block))
        tensors = views_of(block, self._slots[0])
        if shards:
            return _Transfer(index, stored, tensors, shards.start_gather(index, self._slots[0]))
        upload = self._uploader.start([(x, each.source) for x, each in zip(tensors, block, strict=True)])
        return _Transfer(index, stored, tensors, partial(self._uploader.wait, upload))

    @torch.inference_mode()  # The transfer may have begun in it.
    def _wait(self) -> _Transfer | None:
        coming, self._coming = self._coming, None
        if coming:
            coming.wait()
        return coming

    def _keep(self, index: int, weights: Arrived) -> None:
        if self.shards and index not in self.shards.layouts:
            self.shards.keep(index, [StoredWeight(ref, parts_of(x), is_merged=True) for ref, x in weights])
        elif self.keeps_copies:
            lacking = set(self._sources.schedule.costly).difference(self._sources.copies)
            if new := {ref.key: parts_of(x) for ref, x in weights if ref.key in lacking}:
                self._start_copies(new)

    def _start_copies(self, weights: dict[str, Parts]) -> None:
        """Copy weights to host memory. The next upload into their slot follows on the same stream."""
        copies, pairs = {}, list[tuple[Tensor, Tensor]]()
        for key, parts in weights.items():
            on_host = [Weight(x.empty_on("cpu"), x.dtype) for x in parts.tensors]
            copies[key] = parts._replace(tensors=on_host)
            on_device = (x.source.detach().contiguous() for x in parts.tensors)
            pairs += zip(on_device, (x.source for x in on_host), strict=True)
        self._copying[self._uploader.start(pairs, to_host=True)] = copies
