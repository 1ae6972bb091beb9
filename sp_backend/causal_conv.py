"""Causal convolutions over shards of a video's frames.

A convolution over a shard differs from one over the whole only in what stands in its padding. So
the caller pads its shard as usual, and a cache overwrites the padding with what really lies there.
It works in place and is for inference. Videos are (B, C, frames, rows, columns).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from wan_sp.sp_backend.collectives import neighbour_exchange, resized
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import overlap, within

TIME = 2


@dataclass
class CausalCache:
    """The left context of one causal convolution, over a video that comes in rounds.

    Output j is computed from the frames up to j x stride, by the rank that owns that frame. In
    each round the ranks own consecutive runs of frames, and the next round goes on from there.
    The leader keeps the context between rounds. Any other rank may sit out a round in which it
    owns no frame.
    """

    context: int
    """How many earlier frames an output sees: (kernel - 1) x dilation."""
    stride: int = 1
    _history: Tensor | None = field(default=None, repr=False)

    def outputs(self, frames: range) -> range:
        """Return the indices of the outputs that the owner of `frames` computes."""
        return range(-(-frames.start // self.stride), -(-frames.stop // self.stride))

    @torch.no_grad()
    def fill(self, padded: Tensor, owned: Sequence[range], group: Group) -> Tensor:
        """Fill the `context` zero frames in front of this rank's shard.

        Returns the view of `padded` over which an unpadded convolution gives this rank's outputs.
        """
        start, stop = owned[0].start, owned[-1].stop
        mine = owned[group.rank]
        if self.context and stop > start:
            # One rank knows what came before this round, and lends it out with its own frames.
            keeper = 0 if start else next(rank for rank, frames in enumerate(owned) if frames)
            if group.rank == keeper and start:
                assert self._history is not None, "a round must go on from the one before it"
                padded[:, :, : self.context] = self._history
            held = list(owned)
            held[keeper] = range(start - self.context, owned[keeper].stop)

            wanted = [self._context_of(frames) for frames in owned]
            wanted[keeper] = range(0)
            wanted[0] = range(stop - self.context, stop)
            lent = padded if group.rank == keeper else padded[:, :, self.context :]
            fetched = fetch(lent, TIME, held, wanted, group)
            if group.is_leader:
                self._history = fetched
            else:
                padded[:, :, within(wanted[group.rank], mine.start - self.context)] = fetched
        return padded[:, :, self.outputs(mine).start * self.stride - mine.start :]

    def _context_of(self, frames: range) -> range:
        outputs = self.outputs(frames)
        return range(outputs.start * self.stride - self.context, frames.start) if outputs else range(0)


def fetch(shard: Tensor, dim: int, held: Sequence[range], wanted: Sequence[range], group: Group) -> Tensor:
    """Return a copy of the range `wanted[rank]` along `dim`, fetched from whichever ranks hold it."""
    mine = held[group.rank]
    parts = {
        peer: shard.narrow(dim, common.start - mine.start, len(common))
        for peer, theirs in enumerate(wanted)
        if (common := overlap(mine, theirs))
    }
    shapes = {
        peer: resized(shard.shape, dim, len(common))
        for peer, theirs in enumerate(held)
        if peer != group.rank and (common := overlap(theirs, wanted[group.rank]))
    }
    own = parts.pop(group.rank, shard.narrow(dim, 0, 0))
    if not parts and not shapes:
        return own.clone()
    received = neighbour_exchange(parts, shapes, shard, group)
    received[group.rank] = own
    return torch.cat([received[peer] for peer in sorted({*shapes, group.rank})], dim)
