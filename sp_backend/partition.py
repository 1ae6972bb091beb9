"""The arithmetic of who owns which tokens, heads, frames and rows. Shares may be empty."""

from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

Speeds = tuple[float, ...]
"""The relative speed of each rank."""


def spans(sizes: Iterable[int], start: int = 0) -> tuple[range, ...]:
    """Return ranges of the given sizes, laid end to end from `start`."""
    return tuple(range(a, b) for a, b in pairwise(accumulate(sizes, initial=start)))


@lru_cache(maxsize=256)
def _sizes(total: int, speeds: Speeds) -> tuple[int, ...]:
    exact, ranks = [Fraction(speed) for speed in speeds], range(len(speeds))
    sizes = [total * speed // sum(exact) for speed in exact]
    for _ in range(total - sum(sizes)):
        sizes[min(ranks, key=lambda rank: (sizes[rank] + 1) / exact[rank])] += 1
    return tuple(sizes)


def split(whole: range, parts: int | Speeds) -> tuple[range, ...]:
    """Cut `whole` into contiguous shares, so that the last to finish does so as early as can be.

    `parts` is their speeds, or the number of equal ones: those differ by at most one, the larger
    ones first.
    """
    speeds = (1.0,) * parts if isinstance(parts, int) else parts
    return spans(_sizes(len(whole), speeds), whole.start)


def overlap(a: range, b: range) -> range:
    """Return the intersection of two ranges."""
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def within(part: range, start: int = 0) -> slice:
    """Return the slice that selects `part` from a tensor whose first element has the index `start`."""
    return slice(part.start - start, part.stop - start) if part else slice(0, 0)


class Tile(NamedTuple):
    """A rectangle of attention work: these query rows of these heads."""

    heads: range
    rows: range


_IDLE = Tile(range(0), range(0))


class Stages(NamedTuple):
    tiles: tuple[tuple[Tile, ...], ...]
    """Indexed `[stage][rank]`."""
    prefetch_depth: int
    """How many stages ahead their inputs must be sent, for no rank to wait for a slower one's tile."""


@lru_cache(maxsize=64)
def attention_stages(heads: int, tokens: int, speeds: Speeds, head_groups: int) -> Stages:
    """Assign heads x query rows to the ranks: one contiguous run each, in proportion to its speed.

    A run is some whole heads, taken in at most `head_groups` stages, and up to two parts of heads
    that it shares with other ranks. The parts come last: they bring as many keys as a whole head
    but have less work to hide the next exchange behind. A rank with fewer tiles spreads them over
    the stages, so that all reach each stage at about the same time.
    """
    runs = [_tiles(run, tokens, head_groups) for run in split(range(heads * tokens), speeds)]
    count = max(map(len, runs))
    placed = [{index * count // len(tiles): tile for index, tile in enumerate(tiles)} for tiles in runs]
    longest = max(-(-count // len(tiles)) for tiles in runs if tiles)
    return Stages(
        tuple(tuple(own.get(stage, _IDLE) for own in placed) for stage in range(count)),
        prefetch_depth=longest + (len(set(speeds)) > 1),
    )


def _tiles(run: range, tokens: int, head_groups: int) -> list[Tile]:
    if not run:
        return []
    whole = range(-(-run.start // tokens), run.stop // tokens)
    edges = (len(whole) * index // head_groups for index in range(head_groups + 1))
    tiles = [Tile(whole[a:b], range(tokens)) for a, b in pairwise(edges) if a < b]
    for head in sorted({run[0] // tokens, run[-1] // tokens}):
        if head not in whole:
            rows = overlap(range(tokens), range(run.start - head * tokens, run.stop - head * tokens))
            tiles.append(Tile(range(head, head + 1), rows))
    return tiles
