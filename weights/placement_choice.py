"""Choose where a transformer's weights go, from their sizes, each rank's memory and the measured links."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory, can_cache
from wan_sp.sp_backend.rates import GroupRates
from wan_sp.sp_backend.units import GIB
from wan_sp.weights import PLACEMENTS
from wan_sp.weights.prefetch import SLOTS

logger = logging.getLogger(__name__)

Sizes = Mapping[str, int]
"""The bytes of weights that a rank holds under each placement."""

FILL_RATE = 10e9
"""Bytes a second that a rank is taken to read from the system's cache into pinned memory."""
MERGE_FLOPS = 5000
"""The matmul FLOPs that take as long as ComfyUI's merging a LoRA into one value of a weight.

Its casts, sum and rounding move about 30 bytes, and a GPU does about 165 FLOPs in the time of each.
"""
_MARGIN = 0.1
"""The share of its transfers' time that `shard` must lose by. It is the one that needs no host memory."""
_TIMED_DEVICES = ("cuda",)
"""CPU ranks have no bus, so their rates would only make the choice depend on the machine's load."""


class StreamingWork(NamedTuple):
    """What one forward moves and computes on a rank if its weights are streamed, summed over the blocks."""

    block_bytes: int
    source_bytes: int
    """The same in the file, which may hold a wider dtype."""
    cover_flops: float
    """The matmuls behind which transfers hide. See `cover_flops`."""
    merged_values: int = 0
    """The values of weights that a LoRA is merged into at each arrival under `offload`, and once if not."""


def cover_flops(width: int, ffn_width: int, tokens: int) -> float:
    """The FLOPs of a block after its exchange, which is when the next block's weights have the link."""
    return 4.0 * tokens * width * (width + ffn_width)


def faster_streaming(work: StreamingWork, ranks: int, rates: GroupRates | None) -> str:
    """Return "shard" or "offload", whichever adds less time to a forward. With no rates it is "shard".

    `rates.link` is measured from rank to rank, so it counts both crossings of a bus without peer access.
    """
    if rates is None:
        return "shard"
    cover = work.cover_flops / rates.matmul
    gather = work.block_bytes * (ranks - 1) / ranks / rates.link
    upload = max(work.block_bytes / rates.from_host, work.source_bytes / FILL_RATE)
    offload = max(0.0, upload - cover) + work.merged_values * MERGE_FLOPS / rates.matmul
    return "offload" if offload + _MARGIN * gather < gather - cover else "shard"


def candidates(work: StreamingWork, group: Group) -> Sequence[str]:
    """Return the placements that "auto" tries on this rank, the fastest first."""
    rates = group.state.rates if group.device.type in _TIMED_DEVICES else None
    is_slow = faster_streaming(work, group.size, rates) == "offload" and can_cache(work.source_bytes)
    return [each for each in PLACEMENTS if not (is_slow and each == "shard")]


def placement_bytes(block_bytes: Sequence[int], ranks: int) -> dict[str, int]:
    """The bytes that one rank holds of blocks of these sizes under each placement, with prefetch buffers."""
    total, buffers = sum(block_bytes), SLOTS * max(block_bytes)
    return {"replicate": total, "shard": total // ranks + buffers, "offload": buffers}


def fastest_of(wanted: str) -> str:
    """Return the fastest placement that this option allows."""
    return PLACEMENTS[0] if wanted == "auto" else wanted


def fits_cfg_parallel(
    wanted: str,
    tried: Sequence[str],
    among_all: tuple[Sizes, int],
    in_cfg_group: tuple[Sizes, int],
    memory: DeviceMemory,
) -> bool:
    """Whether CFG parallel keeps the placement, given the sizes and activations without it and with it.

    `tried` are the `candidates` without it. An explicit "shard" never fits: whoever asks for it wants the
    weights sharded over all the ranks.
    """
    available, (sizes, activations) = memory.reclaimable_bytes(), in_cfg_group
    placement = _fastest_in(available, tried, *among_all) if wanted == "auto" else wanted
    return wanted != "shard" and sizes[placement] + activations <= available


def _fastest_in(available: int, tried: Sequence[str], sizes: Sizes, activations: int) -> str:
    return next((each for each in tried if sizes[each] + activations <= available), "offload")


class PlacementChoice:
    """The placement "auto" of one model. It stays as it is until a forward of another size comes."""

    def __init__(self) -> None:
        self._chosen_for = 0  # The least memory needed by the forward for which it last chose.

    def choose(
        self,
        sizes: Sizes,
        activations: int,
        work: StreamingWork,
        current: str | None,
        group: Group,
        memory: DeviceMemory,
    ) -> str:
        """Return the fastest placement that fits on every rank.

        All ranks are asked at each forward, since any of them may have been evicted.
        """
        available, least = cache(memory.reclaimable_bytes), sizes["offload"] + activations
        is_new = not current or least != self._chosen_for
        tried = candidates(work, group)
        own = _fastest_in(available(), tried, sizes, activations) if is_new else str(current)
        placement = max(group.all_gather_object(own), key=PLACEMENTS.index)
        if (is_new or placement != current) and group.is_leader:
            needs = ", ".join(f"{each} {sizes[each] / GIB:.1f}" for each in PLACEMENTS)
            logger.info(
                "weight_placement=%r, the fastest that fits on every rank: the first has %.1f GiB to use, "
                "this video needs about %.1f, and the weights need: %s.%s",
                *(placement, available() / GIB, activations / GIB, needs),
                "" if "shard" in tried else " The link between the GPUs is too slow for 'shard'.",
            )
        self._chosen_for = least
        return placement
