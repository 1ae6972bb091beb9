"""Choose the placement "auto": from each rank's memory, the models that share it, and the measured links."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory, can_cache
from wan_sp.sp_backend.rates import GroupRates
from wan_sp.sp_backend.units import GIB
from wan_sp.weights import PLACEMENTS
from wan_sp.weights.division import Division, Footprint, divide, faster_streaming

logger = logging.getLogger(__name__)

SHORT_RUN = 2
"""Up to this many forwards in a row, streaming a share of each model moves no more than swapping them."""
_TIMED_DEVICES = ("cuda",)
"""CPU ranks have no bus, so their rates would only make the choice depend on the machine's load."""


class Demand(NamedTuple):
    """What a forward needs on a rank beside its weights, and with whom those share the device."""

    activations: int
    """In bytes."""
    tokens: int = 0
    share: float = 1
    """The model's part of the bytes of all the models that take turns in the prompt."""


def fastest_of(wanted: str) -> str:
    """Return the fastest placement that this option allows."""
    return PLACEMENTS[0] if wanted == "auto" else wanted


def fits_cfg_parallel(
    wanted: str,
    footprint: Footprint,
    among_all: Demand,
    in_cfg_group: int,
    group: Group,
    memory: DeviceMemory,
) -> bool:
    """Whether a model that had the device to itself would keep its placement under CFG parallel.

    `in_cfg_group` are the bytes of the activations then. An explicit "shard" never fits: whoever asks for it
    wants the weights sharded over all the ranks.
    """
    available, placement = memory.reclaimable_bytes(), wanted
    if wanted == "auto":
        sizes, work = footprint.sizes(group.size), footprint.work(among_all.tokens)
        is_slow = faster_streaming(work, group.size, _if_cacheable(footprint, _rates_of(group))) == "offload"
        fitting = (each for each in PLACEMENTS if sizes[each] + among_all.activations <= available)
        placement = next((each for each in fitting if not (is_slow and each == "shard")), "offload")
    return wanted != "shard" and footprint.sizes(group.size // 2)[placement] + in_cfg_group <= available


def _rates_of(group: Group) -> GroupRates | None:
    return group.state.rates if group.device.type in _TIMED_DEVICES else None


def _if_cacheable(footprint: Footprint, rates: GroupRates | None) -> GroupRates | None:
    """Return the rates by which to weigh "offload", or None if the host could not keep the file for it."""
    return rates if rates and can_cache(footprint.source) else None


class Run(NamedTuple):
    """How a model is being used."""

    length: int
    """How many forwards it is expected to make before another model runs."""
    is_whole: bool
    """Whether all its blocks are on the device."""
    may_stream: Callable[[], bool]
    """Says False if a hook may read any block's weights, so that they are streamed only if they must be."""


class PlacementChoice:
    """The placement "auto" of one model on one rank, for as long as it stays placed."""

    def __init__(self) -> None:
        self._available = 0
        self._last: object = None
        self._said: object = None

    def choose(
        self, footprint: Footprint, demand: Demand, group: Group, memory: DeviceMemory, run: Run
    ) -> Division:
        """Return this rank's division. It is a collective: blocks are sharded by all ranks or by none."""
        is_same, self._last = self._last == (footprint, demand), (footprint, demand)
        is_settled = is_same and run.is_whole and memory.free_bytes() >= demand.activations

        def best(ranks: int) -> Division:
            if is_settled:  # As for most forwards. Counting the other models' bytes walks their layers.
                return Division.explicit("replicate", len(footprint.blocks))
            return self._best(footprint, demand, group, memory, run, ranks)

        own = best(group.size)
        placements, counts = zip(*group.all_gather_object([own.placement, own.resident]), strict=True)
        if "offload" in placements:
            own = best(ranks=1)
        elif "shard" in placements:
            own = Division("shard", min(counts), own.blocks)
        if group.is_leader and self._said != (own, demand.tokens):
            self._said, whole = (own, demand.tokens), footprint.sizes(1)["replicate"]
            logger.info(
                "weight_placement=%r, the fastest that fits on every rank, with %d of %d blocks resident: "
                "the first has %.1f GiB to use, this video needs about %.1f, and the model %.1f of the %.1f "
                "that take turns there.",
                *own,
                *(x / GIB for x in (self._available, demand.activations, whole, whole / demand.share)),
            )
        return own

    def _best(
        self, footprint: Footprint, demand: Demand, group: Group, memory: DeviceMemory, run: Run, ranks: int
    ) -> Division:
        now = memory.reclaimable_bytes()
        if not 0 <= now - self._available < max(footprint.blocks):  # Free memory wavers. A plan must not.
            self._available = now
        room = self._available - demand.activations
        spared, rates = memory.spared_bytes(room, demand.activations), _rates_of(group)
        return best_division(footprint, demand, room, spared, ranks, rates, run)


def best_division(
    footprint: Footprint,
    demand: Demand,
    room: int,
    spared: int,
    ranks: int,
    rates: GroupRates | None,
    run: Run,
) -> Division:
    """Give a model its share of the room that the activations leave, less what is `spared` for small models.

    It takes all the room instead if its run is long and streaming would cost time in every forward.
    """
    work, weighed_by = footprint.work(demand.tokens), _if_cacheable(footprint, rates)
    fair = divide(footprint, room - spared, demand.share, ranks, demand.tokens, weighed_by)
    is_in_time = rates is None or work.gather_seconds(ranks, rates) <= work.cover_seconds(rates)
    is_cheap = run.length <= SHORT_RUN or (fair.placement == "shard" and is_in_time)
    if fair.placement == "replicate" or (is_cheap and run.may_stream()):
        return fair
    return divide(footprint, room, 1, ranks, demand.tokens, weighed_by)
