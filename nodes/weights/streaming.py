"""Give each block its matrices for the length of its forward, while the next block's are on their way."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from wan_sp.models.transformer.absent_weight import AbsentWeight
from wan_sp.nodes.weights.parts import Slot, WriteProbe, parts_of
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory.prefetch import (
    BlockWeights,
    OffloadPrefetcher,
    ResidentPrefetcher,
    ShardedPrefetcher,
    WeightPrefetcher,
)

Merge = Callable[[Slot, Tensor], Tensor]


class BlockStream:
    """The matrices of each block that are not kept on the device as their layers use them.

    Args:
        early: The keys of those that are merged now.
        late: The keys of those that travel as the file has them, and are merged each time that they arrive.
        after_reading: Called whenever a block's sources are done with.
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
    ) -> None:
        self._blocks, self._late = blocks, late
        self._joins: dict[str, tuple[int, Callable[[Sequence[Tensor]], Tensor]]] = {}
        weights = self._read(early, merge, group.device)
        self._prefetcher: WeightPrefetcher | ResidentPrefetcher
        if placement == "offload":
            self._prefetcher = OffloadPrefetcher(list(weights), group.device)
        elif placement == "shard":
            self._prefetcher = ShardedPrefetcher(weights, group, after_reading)
        else:
            self._prefetcher = ResidentPrefetcher(weights, group.device, after_reading)
        self._absent = {slot.key: _absent(slot) for block in blocks for slot in block}
        self._taken: tuple[int, list[Tensor]] | None = None
        self._entered: tuple[int, WriteProbe] | None = None
        self._writes: list[Tensor | bool] = []
        for index in range(len(blocks)):
            self._unbind(index)

    def _read(self, early: Collection[str], merge: Merge, device: torch.device) -> Iterator[BlockWeights]:
        for block in self._blocks:
            weights = []
            for slot in block:
                parts = parts_of(slot.source)
                if slot.key in early:
                    parts = parts_of(merge(slot, parts.copy_to(device)))
                self._joins[slot.key] = len(parts.tensors), parts.join
                weights += parts.tensors
            yield weights

    def enter(self, index: int, merge: Merge) -> None:
        self.leave()
        if not self._blocks[index]:
            return
        if self._taken is None or self._taken[0] != index:  # VACE runs a block once for each control.
            self._taken = index, self._prefetcher.take(index)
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
            self._prefetcher.prefetch(index)

    def leave(self) -> None:
        entered, self._entered = self._entered, None
        if entered:
            self._writes.append(entered[1].check())
            self._unbind(entered[0])

    def finish(self) -> list[Tensor | bool]:
        """End a forward. Return for each block that ran whether its weights were written to."""
        self.leave()
        self._prefetcher.wait()
        writes, self._writes, self._taken = self._writes, [], None
        return writes

    def _unbind(self, index: int) -> None:
        for slot in self._blocks[index]:
            slot.bind(self._absent[slot.key])


def _absent(slot: Slot) -> Tensor:
    why = (
        f"A patch uses the weight {slot.key!r} outside its block's forward, where it is not on the GPU; "
        "bypass its node, or use weight_placement 'replicate' and a file that is not GGUF."
    )
    return nn.Parameter(AbsentWeight(slot.source.shape, slot.source.dtype, why), requires_grad=False)
