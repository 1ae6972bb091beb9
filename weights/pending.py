"""Merge and bind the weights that stay on the device as they arrive, within the first forward."""

from collections.abc import Sequence

from wan_sp.weights.parts import Block, Merge, bind_block
from wan_sp.weights.resident import ResidentLoader


class PendingBlocks:
    """The blocks whose weights `loader` is still uploading."""

    def __init__(self, blocks: Sequence[Block], loader: ResidentLoader, merge: Merge) -> None:
        self._blocks, self._loader, self._merge = blocks, loader, merge

    @property
    def left(self) -> list[int]:
        """The indices of the blocks that have not been bound."""
        return self._loader.left

    def bind(self, index: int) -> Block:
        """Wait for the weights of a block that is left, and give them to its layers for good."""
        block, tensors = self._blocks[index], iter(self._loader.take(index))
        weights = [self._merge(ref, ref.parts.assembler(tensors)) for ref in block]
        self._loader.forget(index)  # Only now, so that a merge that raises can be made again.
        bind_block(block, weights)
        return block

    def close(self) -> None:
        """Stop uploading, until a block is next asked for."""
        self._loader.close()
