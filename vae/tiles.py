"""Deal out the tiles of a tiled encode or decode to the ranks, and blend them on the leader as they come.

The caller keeps its own loop and blending, so the result is the one-process result whatever the layers are.
The ranks work in rounds of a few consecutive tiles. While they run one, the last one's results travel to the
leader, where a second thread blends them.
"""

import contextlib
import functools
import itertools
import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import Speeds
from wan_sp.vae.tiles_noise import Draws, Noise

_MAX_TILES_PER_RANK = 3
"""In one round. More would balance unequal tiles better, but the leader holds a round's results."""

Round = dict[int, int]
"""The rank of each of some consecutive tiles, in their order."""
Blend = Callable[[Iterator[Tensor]], Tensor]
"""Joins the tiles' results, which it takes in their order."""


class Tile(NamedTuple):
    function: Callable[[Tensor], Tensor]
    input: Tensor


@functools.lru_cache(maxsize=8)
def plan_rounds(costs: tuple[int, ...], speeds: Speeds) -> list[Round]:
    """Cut tiles of these costs into the rounds that take the least time in all, and the smallest such."""
    best: list[tuple[float, list[Round]]] = [(0.0, [])]  # For the first 0, 1, 2... tiles.
    for stop in range(1, len(costs) + 1):
        options = []
        for start in reversed(range(max(0, stop - _MAX_TILES_PER_RANK * len(speeds)), stop)):
            time, last = _deal(range(start, stop), costs, speeds)
            options.append((best[start][0] + time, [*best[start][1], last]))
        best.append(min(options, key=lambda option: round(option[0], 3)))
    return best[-1][1]


def _deal(tiles: range, costs: Sequence[int], speeds: Speeds) -> tuple[float, Round]:
    """Give each tile, the largest first, to the rank that would finish it first. Also return the end."""
    times, ranks = [0.0] * len(speeds), {}
    for tile in sorted(tiles, key=lambda tile: -costs[tile]):
        ends = [time + costs[tile] / speed for time, speed in zip(times, speeds, strict=True)]
        rank = ranks[tile] = min(reversed(range(len(ends))), key=ends.__getitem__)  # The leader also blends.
        times[rank] = ends[rank]
    return max(times), dict(sorted(ranks.items()))


def rounds_of(tiles: Sequence[Tile], group: Group) -> list[Round]:
    return plan_rounds(tuple(tile.input.numel() for tile in tiles), group.speeds)


def run_tiles(
    tiles: Sequence[Tile], blend: Blend, group: Group, noise: Noise, before_round: Callable[[], None]
) -> Tensor | None:
    """Run these tiles, which every rank lists alike. Return their blend on the leader, and None elsewhere.

    `before_round` is called on all ranks with no transfer in flight, and may raise if it does so on all.
    """
    results = _results(tiles, group, noise, before_round)
    if not group.is_leader:
        deque(results, maxlen=0)
        return None

    arrived = queue.Queue[Tensor | None](_MAX_TILES_PER_RANK * group.size)

    def blend_all() -> Tensor:
        stream = itertools.takewhile(lambda x: x is not None, (arrived.get() for _ in itertools.count()))
        on_device = (
            torch.cuda.device(group.device) if group.device.type == "cuda" else contextlib.nullcontext()
        )
        try:
            with torch.inference_mode(), on_device:  # Both are per thread.
                return blend(stream)  # type: ignore[arg-type]
        finally:
            deque(stream, maxlen=0)  # After an error too, the ranks must get to their end.

    with ThreadPoolExecutor(1) as thread:
        blended = thread.submit(blend_all)
        try:
            for result in results:
                arrived.put(result)
        finally:
            arrived.put(None)
    return blended.result()


class _Report(NamedTuple):
    """What the rank that ran a tile tells the others."""

    shape: torch.Size
    dtype: torch.dtype
    draws: Draws


def _results(
    tiles: Sequence[Tile], group: Group, noise: Noise, before_round: Callable[[], None]
) -> Iterator[Tensor]:
    """Run this rank's tiles. On the leader, yield all the results in their order."""
    noise.restore(group.broadcast_object(noise.state()))
    receive: Callable[[], list[Tensor]] = list
    for ranks in rounds_of(tiles, group):
        start = noise.state()
        for is_repeat in (False, True):
            own, own_reports, digests = _run_own(tiles, ranks, group.rank, noise)
            yield from receive()
            receive = list
            before_round()
            gathered = group.all_gather_object((own_reports, digests))
            reports = {key: report for each, _ in gathered for key, report in each.items()}
            if all(theirs == digests for _, theirs in gathered):
                break
            if is_repeat:
                raise UnsupportedError("it draws random numbers that the GPUs cannot draw alike")
            noise.learn({tiles[key].input.shape: reports[key].draws for key in ranks})
            noise.restore(start)
        receive = _send_to_leader(own, ranks, reports, group)
    yield from receive()


def _run_own(
    tiles: Sequence[Tile], ranks: Round, rank: int, noise: Noise
) -> tuple[dict[int, Tensor], dict[int, _Report], list[int]]:
    """Run a rank's tiles of a round. Also return a digest of the random state after each of all its tiles."""
    results, reports, digests = {}, {}, []
    for key, owner in ranks.items():
        function, x = tiles[key]
        if owner == rank:
            with noise.recording() as draws:
                result = results[key] = function(x)
            reports[key] = _Report(result.shape, result.dtype, draws)
        else:
            noise.skip(x.shape)
        digests.append(noise.digest())
    return results, reports, digests


def _send_to_leader(
    own: dict[int, Tensor], ranks: Round, reports: dict[int, _Report], group: Group
) -> Callable[[], list[Tensor]]:
    """Start to send a round's results. Return a function that waits, and on the leader returns them all."""
    transfers = []
    for key, owner in ranks.items():
        if group.is_leader and owner != 0:
            own[key] = torch.empty(reports[key].shape, dtype=reports[key].dtype, device=group.device)
            transfers.append(group.start_send_recv({}, {owner: own[key].view(-1)}))
        elif not group.is_leader and owner == group.rank:
            transfers.append(group.start_send_recv({0: own.pop(key).to(group.device).reshape(-1)}, {}))

    def receive() -> list[Tensor]:
        for transfer in transfers:
            transfer.wait()
        return [own.pop(key) for key in sorted(own)]

    return receive
