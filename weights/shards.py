"""Keep a shard of each streamed block on each rank, and gather the rest from the others."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import overlap, split, within
from wan_sp.weights.edits import bytes_of
from wan_sp.weights.layout import BlockWeights, Weight, places_of, size_of
from wan_sp.weights.sources import StoredWeight, tensors_in


class Shards:
    """This rank's shards. Only `agree` and `start_gather` need the other ranks."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.gathered: Collection[int] = ()
        """The blocks of which every rank had its shard when the forward began."""
        self.layouts: dict[int, list[StoredWeight]] = {}
        """Of each block whose shard is here, with meta tensors."""
        self._own: dict[int, Tensor] = {}

    @property
    def indices(self) -> Collection[int]:
        """The blocks whose shards have memory, whether or not they have been filled."""
        return self._own.keys()

    def reserve(self, index: int, block: BlockWeights) -> None:
        size = len(self._shares(block)[self.group.rank])
        if index not in self._own or len(self._own[index]) != size:
            self._own[index] = torch.empty(size, dtype=torch.uint8, device=self.group.device)

    def keep(self, index: int, stored: Sequence[StoredWeight]) -> None:
        """Copy this rank's shard of a block, reading only the weights that reach into it."""
        block = tensors_in(stored)
        self.reserve(index, block)  # Merging may give a quantized weight more scales.
        share = self._shares(block)[self.group.rank]
        for weight, place in zip(block, places_of(block), strict=True):
            if both := overlap(place[: weight.size], share):
                values = bytes_of(weight.source.to(weight.dtype))[within(both, place.start)]
                self._own[index][within(both, share.start)].copy_(values)
        self.layouts[index] = list(map(_without_values, stored))

    def drop(self, index: int) -> None:
        self._own.pop(index, None)
        self.layouts.pop(index, None)

    def agree(self) -> None:
        """Find the blocks that the next forward can gather. It is a collective."""
        self.gathered = set(self.layouts).intersection(*self.group.all_gather_object(list(self.layouts)))

    def start_gather(self, index: int, slot: Tensor) -> Callable[[], None]:
        """Start to fill `slot` with a block, and return what waits for that. It is a collective."""
        shares, own = self._shares(tensors_in(self.layouts[index])), self._own[index]
        parts = {peer: slot[within(share)] for peer, share in enumerate(shares)}
        parts.pop(self.group.rank).copy_(own)
        return self.group.start_send_recv(dict.fromkeys(parts, own), parts).wait

    def _shares(self, block: BlockWeights) -> Sequence[range]:
        return split(range(size_of(block)), self.group.size)


def _without_values(stored: StoredWeight) -> StoredWeight:
    tensors = [Weight(x.empty_on("meta"), x.dtype) for x in stored.parts.tensors]
    return stored._replace(parts=stored.parts._replace(tensors=tensors))
