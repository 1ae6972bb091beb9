"""Choose where a transformer's weights go, from their sizes and the memory of each rank."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache

from wan_sp.models.options import PLACEMENTS
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory.manager import DeviceMemory
from wan_sp.sp_backend.memory.prefetch import SLOTS
from wan_sp.sp_backend.units import GIB

logger = logging.getLogger(__name__)

Sizes = Mapping[str, int]
"""The bytes of weights that a rank holds under each placement."""


def placement_bytes(block_bytes: Sequence[int], ranks: int) -> dict[str, int]:
    """The bytes that one rank holds of blocks of these sizes under each placement, with prefetch buffers."""
    total, buffers = sum(block_bytes), SLOTS * max(block_bytes)
    return {"replicate": total, "shard": total // ranks + buffers, "offload": buffers}


def fastest_of(wanted: str) -> str:
    """Return the fastest placement that this option allows."""
    return PLACEMENTS[0] if wanted == "auto" else wanted


def fits_cfg_parallel(
    wanted: str, among_all: tuple[Sizes, int], in_cfg_group: tuple[Sizes, int], memory: DeviceMemory
) -> bool:
    """Whether CFG parallel keeps the placement, given the sizes and activations without it and with it.

    An explicit "shard" never fits: whoever asks for it wants the weights sharded over all the ranks.
    """
    most, (sizes, activations) = memory.reclaimable_bytes(), in_cfg_group
    placement = _fastest_in(most, *among_all) if wanted == "auto" else wanted
    return wanted != "shard" and sizes[placement] + activations <= most


def _fastest_in(most: int, sizes: Sizes, activations: int) -> str:
    return next((each for each in PLACEMENTS if sizes[each] + activations <= most), "offload")


class PlacementChoice:
    """The placement "auto" of one model. It stays as it is until a forward of another size comes."""

    def __init__(self) -> None:
        self._chosen_for = 0  # The least memory needed by the forward for which it last chose.

    def choose(
        self, sizes: Sizes, activations: int, current: str | None, group: Group, memory: DeviceMemory
    ) -> str:
        """Return the fastest placement that fits on every rank.

        All ranks are asked at each forward, since any of them may have been evicted.
        """
        most, least = cache(memory.reclaimable_bytes), sizes["offload"] + activations
        is_new = not current or least != self._chosen_for
        own = _fastest_in(most(), sizes, activations) if is_new else str(current)
        placement = max(group.all_gather_object(own), key=PLACEMENTS.index)
        if (is_new or placement != current) and group.is_leader:
            needs = ", ".join(f"{each} {sizes[each] / GIB:.1f}" for each in PLACEMENTS)
            logger.info(
                "weight_placement=%r, the fastest that fits on every rank: the first has %.1f GiB to use, "
                "this video needs about %.1f, and the weights need: %s.",
                *(placement, most() / GIB, activations / GIB, needs),
            )
        self._chosen_for = least
        return placement
