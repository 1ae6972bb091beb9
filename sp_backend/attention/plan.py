"""The plan of one rank's part in a Ulysses attention: its tiles, its messages, and the slices in each.

A plan depends only on numbers, so every block of every step shares one. It holds no tensor and no group.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from wan_sp.sp_backend.partition import Speeds, Tile, attention_stages, overlap, spans, split, within

Role = Literal["value", "key", "query"]
ROLES: tuple[Role, ...] = ("value", "key", "query")
Extent = tuple[int, int]
"""The numbers of rows and of heads in a tile."""
TokenRanges = Sequence[range]
"""Some of each rank's tokens."""

HEAD_GROUPS = 8
"""The most groups of heads into which the exchange is cut.

Only the first group's arrival and the last one's return are not hidden behind attention, so more groups hide
more. Past this many, the gain is small and the kernels get too small to fill a GPU.
"""
MAX_CACHED_PLANS = 64


class Copy(NamedTuple):
    """One copy into a message: the rows `source` of a role's chunk go to the rows `target` of a peer's part.

    A chunk is one group of heads of one piece of this rank's tokens. They are counted piece by piece.
    """

    role: int
    chunk: int
    source: slice
    peer: int
    target: slice


class Route(NamedTuple):
    """One all-to-all: how this rank packs its message, and what it sends to and receives from each peer."""

    copies: tuple[Copy, ...]
    sent: tuple[Extent, ...]
    received: tuple[Extent, ...]


class Inbound(NamedTuple):
    """The inputs of one tile that travel together."""

    roles: tuple[Role, ...]
    routes: tuple[Route, ...]
    """One for each piece of the tokens."""
    extent: Extent
    """Of all that this rank receives by them."""


class Outbound(NamedTuple):
    """The return of a tile's output, or of one piece of it, to the ranks that own its tokens."""

    route: Route
    places: tuple[tuple[slice, slice], ...]
    """The rows and heads of this rank's output that each peer's part fills."""


class Stage(NamedTuple):
    """One tile of this rank's attention, with the exchanges before and after it."""

    calls: tuple[tuple[Tile, slice], ...]
    """The kernel's calls, each with its rows among the tile's. The first one's output returns."""
    inbound: tuple[Inbound, ...]
    """In the first stage of a pipelined plan, one for each of `ROLES`: each leaves once it is projected."""
    outbound: tuple[Outbound, ...]
    """In the last stage, one for each piece of the tokens. In the others, one."""


class ExchangePlan(NamedTuple):
    stages: tuple[Stage, ...]
    prefetch_depth: int
    """How many stages ahead the inputs are sent."""
    head_groups: tuple[int, ...]
    """The number of heads in each chunk."""
    pieces: tuple[slice, ...]
    """The pieces of this rank's tokens."""
    output: Extent
    kept: tuple[slice, slice] | None
    """The rows and heads of the output that a second call in the last stage fills, with no exchange."""


@lru_cache(maxsize=MAX_CACHED_PLANS)
def plan_exchange(
    heads: int,
    tokens: tuple[int, ...],
    key_tokens: tuple[int, ...],
    speeds: Speeds,
    rank: int,
    row_multiple: int,
    pieces: int,
    is_pipelined: bool,
    own_rows_last: bool,
) -> ExchangePlan:
    """Plan the attention of `rank`, given how many queries and keys each rank owns.

    Args:
        is_pipelined: Whether the first stage's values, keys and queries are given one after another.
        own_rows_last: For two ranks. Each ends with its last tile's queries that are its own tokens. Their
            output need not travel, so that call hides the return of all the rest.
    """
    groups = 1 if len(speeds) == 1 else HEAD_GROUPS
    in_units, prefetch_depth = attention_stages(heads, sum(tokens) // row_multiple, speeds, groups)
    stages = [[Tile(h, range(r.start * row_multiple, r.stop * row_multiple)) for h, r in x] for x in in_units]
    router = _Router(stages, spans(tokens), spans(key_tokens), rank, pieces)
    planned, kept = [], None
    for index, tiles in enumerate(stages):
        own, is_last = tiles[rank], index == len(stages) - 1
        calls, inbound = [own], router.inbound(tiles, by_role=is_pipelined and index == 0)
        if is_last and own_rows_last:
            tiles = list(map(_part, tiles, reversed(router.queries)))
            calls = [tiles[rank], _part(own, router.queries[rank])]
            kept = within(calls[1].rows, router.queries[rank].start), within(own.heads)
        with_rows = tuple((tile, within(tile.rows, own.rows.start)) for tile in calls)
        planned.append(Stage(with_rows, inbound, router.outbound(tiles, by_piece=is_last)))
    return ExchangePlan(
        tuple(planned),
        prefetch_depth,
        tuple(map(len, router.head_groups)),
        tuple(within(piece[rank], router.queries[rank].start) for piece in router.pieces),
        (tokens[rank], heads),
        kept,
    )


class _Router:
    """Works out the routes of one rank, from every rank's tile at each stage."""

    def __init__(
        self,
        stages: Sequence[Sequence[Tile]],
        queries: TokenRanges,
        keys: TokenRanges,
        rank: int,
        pieces: int,
    ) -> None:
        self.queries, self.keys, self.rank = queries, keys, rank
        self.pieces: list[TokenRanges] = list(zip(*(split(own, pieces) for own in queries), strict=True))
        in_use = {tile.heads for stage in stages for tile in stage if tile.heads}
        self.head_groups = sorted(in_use, key=lambda heads: heads.start)

    def inbound(self, stage: Sequence[Tile], by_role: bool) -> tuple[Inbound, ...]:
        """Route the inputs of a stage. Unless `by_role`, they are one message if queries and keys match."""
        if by_role:
            return tuple(self._inbound((role,), stage, by_piece=role == "query") for role in ROLES)
        has_all_queries = all(len(rows) in (0, self.queries[-1].stop) for _, rows in stage)
        together = [ROLES] if has_all_queries and self.keys == self.queries else [ROLES[:2], ROLES[2:]]
        return tuple(self._inbound(roles, stage, by_piece=False) for roles in together)

    def outbound(self, stage: Sequence[Tile], by_piece: bool) -> tuple[Outbound, ...]:
        """Route the output of a stage. The last returns in pieces, to overlap with the output projection."""
        return tuple(self._outbound(stage, held) for held in (self.pieces if by_piece else [self.queries]))

    def _inbound(self, roles: tuple[Role, ...], stage: Sequence[Tile], by_piece: bool) -> Inbound:
        """Give each rank its tile's queries, and all the keys and values of its tile's heads."""
        owned = self.queries
        if "query" not in roles:
            owned = self.keys
            stage = [Tile(heads, range(owned[-1].stop) if rows else rows) for heads, rows in stage]
        chunks = [self._chunks(role) for role in roles]
        routes = []
        for piece, held in enumerate(self.pieces if by_piece else [owned]):
            sent = [_part(tile, held[self.rank]) for tile in stage]
            copies = _copies(chunks, sent)
            if by_piece:  # The later pieces have not been projected yet, and the earlier ones have left.
                copies = tuple(x for x in copies if x.chunk // len(self.head_groups) == piece)
            routes.append(Route(copies, _extents(sent), _extents([_part(stage[self.rank], x) for x in held])))
        rows = sum(rows for route in routes for rows, _ in route.received)
        return Inbound(roles, tuple(routes), (rows, len(stage[self.rank].heads)))

    def _outbound(self, stage: Sequence[Tile], held: TokenRanges) -> Outbound:
        own, first = stage[self.rank], self.queries[self.rank].start
        sent = [_part(own, theirs) for theirs in held]
        received = [_part(tile, held[self.rank]) for tile in stage]
        return Outbound(
            Route(_copies([[own]], sent), _extents(sent), _extents(received)),
            tuple((within(rows, first), within(heads)) for heads, rows in received),
        )

    def _chunks(self, role: Role) -> list[Tile]:
        pieces = self.pieces if role == "query" else [self.keys]
        return [Tile(heads, piece[self.rank]) for piece in pieces for heads in self.head_groups]


def _copies(chunks_by_role: Sequence[Sequence[Tile]], sent: Sequence[Tile]) -> tuple[Copy, ...]:
    """List the copies that fill each peer's tile. Empty ones stay: they keep their chunk in the backward."""
    copies = []
    for peer, wanted in enumerate(sent):
        for role, chunks in enumerate(chunks_by_role):
            for index, chunk in enumerate(chunks):
                if chunk.heads == wanted.heads:
                    rows = overlap(chunk.rows, wanted.rows)
                    source, target = within(rows, chunk.rows.start), within(rows, wanted.rows.start)
                    copies.append(Copy(role, index, source, peer, target))
    return tuple(copies)


def _part(tile: Tile, tokens: range) -> Tile:
    """Return the rows of a tile that lie in `tokens`."""
    return Tile(tile.heads, overlap(tile.rows, tokens))


def _extents(tiles: Sequence[Tile]) -> tuple[Extent, ...]:
    return tuple((len(rows), len(heads)) for heads, rows in tiles)
