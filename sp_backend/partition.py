"""Pure arithmetic: who owns which tokens, heads, frames and rows. Shares may be empty."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple


def spans(sizes: Iterable[int], start: int = 0) -> tuple[range, ...]:
    """Ranges of the given sizes, laid end to end from `start`."""
    return tuple(range(a, b) for a, b in pairwise(accumulate(sizes, initial=start)))


def split(whole: range, parts: int) -> tuple[range, ...]:
    """Cut `whole` into contiguous shares that differ by at most one, the larger ones first."""
    size, extra = divmod(len(whole), parts)
    return spans((size + (part < extra) for part in range(parts)), whole.start)


def overlap(a: range, b: range) -> range:
    """What two ranges have in common."""
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def within(part: range, start: int = 0) -> slice:
    """Where `part` lies in a tensor whose first element has the index `start`."""
    return slice(part.start - start, part.stop - start) if part else slice(0, 0)


class Tile(NamedTuple):
    """A rectangle of attention work: these query rows of these heads."""

    heads: range
    rows: range


_IDLE = Tile(range(0), range(0))


@lru_cache(maxsize=64)
def attention_stages(heads: int, tokens: int, ranks: int, head_groups: int) -> tuple[tuple[Tile, ...], ...]:
    """Deal heads x query rows to the ranks, one contiguous run each, indexed `[stage][rank]`.

    A run is some whole heads, taken in at most `head_groups` stages, and up to two parts of heads
    that it shares with other ranks. The parts come last: they bring as many keys as a whole head
    but have less work to hide the next exchange behind.
    """
    tiles = [_tiles(run, tokens, head_groups) for run in split(range(heads * tokens), ranks)]
    return tuple(zip_longest(*tiles, fillvalue=_IDLE))


def _tiles(run: range, tokens: int, head_groups: int) -> list[Tile]:
    if not run:
        return []
    whole = range(-(-run.start // tokens), run.stop // tokens)
    tiles = [Tile(group, range(tokens)) for group in split(whole, head_groups) if group]
    for head in sorted({run[0] // tokens, run[-1] // tokens}):
        if head not in whole:
            rows = overlap(range(tokens), range(run.start - head * tokens, run.stop - head * tokens))
            tiles.append(Tile(range(head, head + 1), rows))
    return tiles
