"""Give each block its matrices for the length of its forward, while the next block's are on their way."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from wan_sp.sp_backend.group import Group
from wan_sp.weights.absent_weight import AbsentWeight
from wan_sp.weights.parts import Parts, Slot, WriteProbe, parts_of
from wan_sp.weights.prefetch import BlockWeights, OffloadPrefetcher, ShardedPrefetcher
from wan_sp.weights.resident import ResidentLoader

Merge = Callable[[Slot, Tensor], Tensor]
Join = tuple[int, Callable[[Sequence[Tensor]], Tensor]]
"""How many plain tensors make up a matrix, and what builds it from them."""


class BlockStream:
    """The matrices of each block that are not kept on the device as their layers use them.

    Args:
        early: The keys of those that are merged once, before they are sharded.
        late: The keys of those that travel as the file has them, and are merged each time that they arrive.
        after_reading: Called whenever a block's sources are done with.
        loader: What brings the matrices under "replicate", where all are late.
    """

    def __init__(
        self,
        blocks: Sequence[Sequence[Slot]],
        early: Collection[str],
        late: Collection[str],
        placement: str,
        group: Group,
        merge: Merge,
        after_reading: Callable[[], None],
        loader: ResidentLoader | None = None,
    ) -> None:
        self._blocks, self._late = blocks, late
        self._joins = {slot.key: _join_of(parts_of(slot.source)) for block in blocks for slot in block}
        weights = [[x for slot in block for x in parts_of(slot.source).tensors] for block in blocks]
        self.prefetcher: OffloadPrefetcher | ResidentLoader
        if loader:
            self.prefetcher = loader
        elif placement == "offload":
            self.prefetcher = OffloadPrefetcher(weights, group.device)
        else:
            merged = partial(_merged, blocks, early, merge, group.device, self._joins)
            self.prefetcher = ShardedPrefetcher(weights, group, after_reading, merged)
        self._absent = {slot.key: absent(slot) for block in blocks for slot in block}
        self._taken: tuple[int, list[Tensor]] | None = None
        self._entered: tuple[int, WriteProbe] | None = None
        self._writes: list[Tensor | bool] = []
        for index in range(len(blocks)):
            self._unbind(index)

    def enter(self, index: int, merge: Merge) -> None:
        self.leave()
        if not self._blocks[index]:
            return
        if self._taken is None or self._taken[0] != index:  # VACE runs a block once for each control.
            self._taken = index, self.prefetcher.take(index)
        tensors, weights = iter(self._taken[1]), []
        for slot in self._blocks[index]:
            count, join = self._joins[slot.key]
            weight = join(list(islice(tensors, count)))
            weights.append(merge(slot, weight) if slot.key in self._late else weight)
        for slot, weight in zip(self._blocks[index], weights, strict=True):
            slot.bind(weight)
        self._entered = index, WriteProbe(self._blocks[index])

    def prefetch(self, index: int) -> None:
        if index < len(self._blocks):
            self.prefetcher.prefetch(index)

    def leave(self) -> None:
        entered, self._entered = self._entered, None
        if entered:
            self._writes.append(entered[1].check())
            self._unbind(entered[0])

    def finish(self) -> list[Tensor | bool]:
        """End a forward. Return for each block that ran whether its weights were written to."""
        self.leave()
        self.prefetcher.close()
        self.prefetcher.wait()
        writes, self._writes, self._taken = self._writes, [], None
        return writes

    def _unbind(self, index: int) -> None:
        for slot in self._blocks[index]:
            slot.bind(self._absent[slot.key])


def _merged(
    blocks: Sequence[Sequence[Slot]],
    early: Collection[str],
    merge: Merge,
    device: torch.device,
    joins: dict[str, Join],
    index: int,
    weights: BlockWeights,
) -> BlockWeights:
    """Return a block's plain tensors with its early matrices merged, and note in `joins` how to use them."""
    given, merged = iter(weights), []
    for slot in blocks[index]:
        parts = parts_of(slot.source)
        parts = parts._replace(tensors=list(islice(given, len(parts.tensors))))
        if slot.key in early:
            parts = parts_of(merge(slot, parts.copy_to(device)))
        joins[slot.key] = _join_of(parts)
        merged += parts.tensors
    return merged


def _join_of(parts: Parts) -> Join:
    return len(parts.tensors), parts.join


def absent(slot: Slot, why: str = "") -> Tensor:
    """Return what stands for a weight while it is not on the device. It refuses any use with `why`."""
    why = why or (
        f"A patch uses the weight {slot.key!r} outside its block's forward, where it is not on the GPU; "
        "bypass its node, or use weight_placement 'replicate' and a file that is not GGUF."
    )
    return nn.Parameter(AbsentWeight(slot.source.shape, slot.source.dtype, why), requires_grad=False)
