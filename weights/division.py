"""Divide a model's blocks into those that stay on a rank's device and those that stream. All here is pure."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from wan_sp.sp_backend.rates import GroupRates
from wan_sp.weights import PLACEMENTS
from wan_sp.weights.streaming import SLOTS

FILL_RATE = 10e9
"""Bytes a second that a rank is taken to read from the system's cache into pinned memory."""
MERGE_FLOPS = 5000
"""The matmul FLOPs that take as long as ComfyUI's merging a LoRA into one value of a weight.

Its casts, sum and rounding move about 30 bytes, and a GPU does about 165 FLOPs in the time of each.
"""
_MARGIN = 0.1
"""The share of its transfers' time that `shard` must lose by. It is the one that needs no host memory."""


class StreamingWork(NamedTuple):
    """What one forward moves and computes on a rank if all its blocks are streamed."""

    block_bytes: int
    source_bytes: int
    """The same in the file, which may hold a wider dtype."""
    cover_flops: float
    """The matmuls behind which transfers hide. See `cover_flops`."""
    merged_values: int = 0
    """The values of weights that a LoRA is merged into when they come from the file."""

    def gather_seconds(self, ranks: int, rates: GroupRates) -> float:
        """`rates.link` is measured from rank to rank, so it counts both crossings of a bus."""
        return self.block_bytes * (ranks - 1) / ranks / rates.link

    def cover_seconds(self, rates: GroupRates) -> float:
        return self.cover_flops / rates.matmul


class Footprint(NamedTuple):
    """The sizes of a model's weights, in bytes. They are all that planning its memory needs."""

    blocks: Sequence[int]
    """Of each block, on the device."""
    source: int
    """Of all the blocks, in host memory."""
    others: int
    """Of what else the model keeps on the device, such as its embeddings and LoRAs."""
    widths: tuple[int, int]
    """The model's width, and its feed-forward's."""
    elsewhere: int = 0
    """The part of `others` that has yet to come to the device, though the model is placed."""
    merged_values: int = 0
    """See `StreamingWork`."""

    def sizes(self, ranks: int) -> dict[str, int]:
        """Return the bytes that one of this many ranks holds under each explicit placement."""
        return {each: size + self.others for each, size in placement_bytes(self.blocks, ranks).items()}

    def work(self, tokens: int) -> StreamingWork:
        cover = len(self.blocks) * cover_flops(*self.widths, tokens)
        return StreamingWork(sum(self.blocks), self.source, cover, self.merged_values)


class Division(NamedTuple):
    """How many of a model's blocks are resident on a rank, and where the others come from."""

    placement: str
    """"replicate" if all are resident. Otherwise "shard" or "offload", for the others."""
    resident: int
    blocks: int

    @classmethod
    def explicit(cls, placement: str, blocks: int) -> "Division":
        return cls(placement, blocks if placement == "replicate" else 0, blocks)

    @property
    def streamed(self) -> list[int]:
        """The indices of the blocks that are not resident, in the order in which they run."""
        return sorted(streaming_order(self.blocks)[: self.blocks - self.resident])

    def held_bytes(self, blocks: Sequence[int], ranks: int) -> int:
        """Return the bytes that one rank holds of blocks of these sizes, with the slots."""
        streamed = sum(blocks[index] for index in self.streamed)
        shards = streamed // ranks if self.placement == "shard" else 0
        return sum(blocks) - streamed + shards + (slot_bytes(blocks) if streamed else 0)

    def __str__(self) -> str:
        is_partial = 0 < self.resident < self.blocks
        return self.placement + f" with {self.resident} of {self.blocks} blocks resident" * is_partial


@cache
def streaming_order(blocks: int) -> tuple[int, ...]:
    """Return the indices of blocks in the order in which they stop being resident.

    Any first few are spread evenly, so that resident blocks hide their transfers. Block 0 comes last, since
    nothing hides its own. It is the bit-reversal permutation, counted from the last block.
    """
    bits = blocks.bit_length()
    return (*sorted(range(1, blocks), key=lambda index: f"{blocks - 1 - index:0{bits}b}"[::-1]), 0)


def slot_bytes(blocks: Sequence[int]) -> int:
    return SLOTS * max(blocks)


def placement_bytes(blocks: Sequence[int], ranks: int) -> dict[str, int]:
    """Return the bytes that one rank holds of blocks of these sizes under each explicit placement."""
    return {each: Division.explicit(each, len(blocks)).held_bytes(blocks, ranks) for each in PLACEMENTS}


def cover_flops(width: int, ffn_width: int, tokens: int) -> float:
    """The FLOPs of a block after its exchange, which is when the next block's weights have the link."""
    return 4.0 * tokens * width * (width + ffn_width)


def faster_streaming(
    work: StreamingWork, ranks: int, rates: GroupRates | None, sharded: float = 1, offloaded: float = 1
) -> str:
    """Return "shard" or "offload", whichever adds less time to a forward. With no rates it is "shard".

    `sharded` and `offloaded` are the shares of the blocks that each would stream. A gather hides behind the
    block before it alone, and an upload behind all the blocks since the last one.
    """
    if rates is None:
        return "shard"
    gather, cover = work.gather_seconds(ranks, rates), work.cover_seconds(rates)
    upload = offloaded * max(work.block_bytes / rates.from_host, work.source_bytes / FILL_RATE)
    offload = max(0.0, upload - cover) + offloaded * work.merged_values * MERGE_FLOPS / rates.matmul
    return "offload" if offload < sharded * ((1 - _MARGIN) * gather - cover) else "shard"


def divide(
    footprint: Footprint,
    room: int,
    share: float = 1,
    ranks: int = 1,
    tokens: int = 0,
    rates: GroupRates | None = None,
) -> Division:
    """Keep as many blocks resident as fit, and stream the others in the faster way that fits.

    Args:
        room: The bytes that a rank has for the weights of all the models that take turns, as experts do.
        share: This model's part of those models' bytes. Each gets that part of the room.
        ranks: Over how many ranks blocks may be sharded.
        tokens: This rank's, whose arithmetic hides the transfers.
    """
    blocks, count = footprint.blocks, len(footprint.blocks)
    own = round(share * room) - footprint.others
    if sum(blocks) <= own:
        return Division.explicit("replicate", count)
    own += round((1 - share) * slot_bytes(blocks))  # Only the model that runs has slots.

    def fullest(placement: str) -> Division | None:
        divisions = (Division(placement, resident, count) for resident in reversed(range(count)))
        return next((x for x in divisions if x.held_bytes(blocks, ranks) <= own), None)

    offload = fullest("offload") or Division.explicit("offload", count)
    if ranks == 1 or (shard := fullest("shard")) is None:
        return offload
    streamed = (1 - x.resident / count for x in (shard, offload))
    return shard if faster_streaming(footprint.work(tokens), ranks, rates, *streamed) == "shard" else offload
