"""Merge and bind the matrices of replicated blocks as they arrive, within the first forward."""

from collections.abc import Sequence
from itertools import islice

from wan_sp.weights.parts import Slot, parts_of
from wan_sp.weights.resident import ResidentLoader
from wan_sp.weights.streaming import Merge, absent


class Landing:
    """The blocks whose matrices `loader` is still bringing. Until then they refuse to be read."""

    def __init__(self, blocks: Sequence[Sequence[Slot]], loader: ResidentLoader, merge: Merge) -> None:
        self._blocks, self._loader, self._merge = blocks, loader, merge
        for block in blocks:
            for slot in block:
                slot.bind(absent(slot))

    @property
    def is_over(self) -> bool:
        return not self._loader.left

    def land(self, index: int) -> bool:
        """Give a block its matrices, and return whether it still lacked them."""
        if index not in self._loader.left:
            return False
        tensors, weights = iter(self._loader.take(index)), []
        for slot in self._blocks[index]:
            parts = parts_of(slot.source)
            weights.append(self._merge(slot, parts.join(list(islice(tensors, len(parts.tensors))))))
        self._loader.pop(index)  # Only now, so that a merge that raises can be made again.
        for slot, weight in zip(self._blocks[index], weights, strict=True):
            slot.bind(weight)
        if self.is_over:
            self.close()
        return True

    def close(self) -> None:
        """Stop loading, until a block is next asked for."""
        self._loader.close()
