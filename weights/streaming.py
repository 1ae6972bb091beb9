"""Give each block its weights for the length of its forward, while the next block's are on their way."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.group import Group
from wan_sp.weights.parts import Assembler, Block, Merge, bind_block, parts_of, tensors_of
from wan_sp.weights.prefetch import BlockWeights, OffloadPrefetcher, ShardedPrefetcher
from wan_sp.weights.resident import ResidentLoader


class MergeSchedule(NamedTuple):
    """The keys of the streamed weights that need a merge. The others are bound as they arrive."""

    early: Collection[str] = ()
    """Merged once, before they are sharded."""
    late: Collection[str] = ()
    """They travel as the file has them, and are merged each time that they arrive."""


class BlockStream:
    """The weights of each block that are not kept on the device as their layers use them.

    Args:
        origin: Where they come from: "shard", "offload", or a loader that keeps them on the device unmerged.
        after_reading: Called whenever the sources of a block that is sharded are done with.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        origin: str | ResidentLoader,
        group: Group,
        merge: Merge,
        schedule: MergeSchedule,
        after_reading: Callable[[], None],
    ) -> None:
        self._blocks, self._merge, self._late = blocks, merge, schedule.late
        self._assemblers = {ref.key: ref.parts.assembler for block in blocks for ref in block}
        self.prefetcher: OffloadPrefetcher | ResidentLoader
        if isinstance(origin, ResidentLoader):
            self.prefetcher = origin
        elif origin == "offload":
            self.prefetcher = OffloadPrefetcher(tensors_of(blocks), group.device)
        else:  # Not a method: a reference cycle would keep the shards on the device after an eviction.
            merged = partial(_merge_early, blocks, schedule.early, merge, group.device, self._assemblers)
            self.prefetcher = ShardedPrefetcher(tensors_of(blocks), group, after_reading, merged)
        self._taken: tuple[int, list[Tensor]] | None = None
        self._on_unbind: list[Callable[[], None]] = []  # The last runs first.

    def begin(self, may_overlap: bool) -> None:
        """Start a forward. It is a collective if the weights are sharded."""
        self._taken = None
        if isinstance(self.prefetcher, ShardedPrefetcher):
            self.prefetcher.begin(may_overlap)

    def bind(self, index: int, watch: Callable[[Block], Callable[[], None] | None]) -> None:
        """Give a block its weights until `unbind`, which first calls what `watch(block)` has returned."""
        self.unbind()
        if not (block := self._blocks[index]):
            return
        if self._taken is None or self._taken[0] != index:  # VACE runs a block once for each control.
            self._taken = index, self.prefetcher.take(index)
        tensors, weights = iter(self._taken[1]), []
        for ref in block:
            weight = self._assemblers[ref.key](tensors)
            weights.append(self._merge(ref, weight) if ref.key in self._late else weight)
        self._on_unbind.append(partial(bind_block, block, [ref.bound for ref in block]))
        bind_block(block, weights)
        if check := watch(block):
            self._on_unbind.append(check)

    def prefetch(self, index: int) -> None:
        if index < len(self._blocks):
            self.prefetcher.prefetch(index)

    def unbind(self) -> None:
        """Give the block that was last bound its placeholders back."""
        while self._on_unbind:
            self._on_unbind.pop()()

    def finish(self) -> None:
        """End a forward, leaving nothing bound and nothing on its way."""
        self.unbind()
        self.prefetcher.close()
        self.prefetcher.wait()
        self._taken = None


def _merge_early(
    blocks: Sequence[Block],
    early: Collection[str],
    merge: Merge,
    device: torch.device,
    assemblers: dict[str, Assembler],
    index: int,
    weights: BlockWeights,
) -> BlockWeights:
    """Return a block's plain tensors with its early weights merged, and update those weights' assemblers."""
    given, merged = iter(weights), []
    for ref in blocks[index]:
        parts = ref.parts
        parts = parts._replace(tensors=list(islice(given, len(parts.tensors))))
        if ref.key in early:
            parts = parts_of(merge(ref, parts.copy_to(device)))
        assemblers[ref.key] = parts.assembler
        merged += parts.tensors
    return merged
