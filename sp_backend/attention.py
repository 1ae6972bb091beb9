"""Ulysses attention for any number of tokens, heads and ranks, with the exchange hidden.

Shapes:  B batch    H heads    D head size
         S all tokens, in rank order    s this rank's tokens
         h the heads of one tile        r the query rows of one tile
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Literal

from torch import Tensor

from wan_sp.sp_backend.collectives import Exchange
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import Tile, attention_stages, overlap, spans, within

Role = Literal["query", "key", "value"]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Plain attention: queries (B, r, h, D), keys and values (B, S, h, D) -> (B, r, h, D)."""

HEAD_GROUPS = 8
"""Only the first group's arrival and the last one's return are not hidden, so more groups hide
more. Past this many, the gain is small and the attention kernels get too small to fill a GPU."""


class Ulysses:
    """One attention from this rank's tokens to every rank's.

    Give it the values, keys and queries, (B, s, H, D), each as soon as it is projected: its first
    group of heads then travels while the next is being projected. Then call `attend`.

    Tokens come first on the wire, so that the ranks' parts, end to end, are the whole sequence.
    """

    def __init__(self, heads: int, tokens: Sequence[int], group: Group) -> None:
        """`tokens` is how many each rank owns. Some may own none."""
        self._group = group
        self._owned = spans(tokens)
        self._mine = self._owned[group.rank]
        self._stages = attention_stages(heads, sum(tokens), group.size, HEAD_GROUPS)
        self._given: dict[Role, Tensor] = {}
        self._arriving: dict[Role, Exchange] = {}

    def give(self, role: Role, x: Tensor) -> None:
        self._given[role] = x.transpose(0, 1)
        self._arriving[role] = self._fetch(role, self._stages[0])

    def attend(self, kernel: Attend) -> Tensor:
        """(B, s, H, D)"""
        like = self._given["value"]
        leaving = deque[Exchange]()
        for stage, following in zip_longest(self._stages, self._stages[1:]):
            arrived = {role: exchange.wait_joined() for role, exchange in self._arriving.items()}
            self._arriving = {role: self._fetch(role, following) for role in self._given if following}
            query, key, value = (arrived[role].transpose(0, 1) for role in ("query", "key", "value"))
            # With no work, the empty sum still keeps this rank in the backward of all three.
            result = kernel(query, key, value) if query.numel() else query + key + value
            leaving.append(self._give_back(stage, result.transpose(0, 1).to(like.dtype)))

        output = like.new_empty(like.shape[1], like.shape[0], *like.shape[2:])
        for stage in self._stages:
            for tile, part in zip(stage, leaving.popleft().wait(), strict=True):
                output[:, self._own_rows(tile), within(tile.heads)] = part.transpose(0, 1)
        return output

    def _fetch(self, role: Role, stage: Sequence[Tile]) -> Exchange:
        """Each rank gets its tile's queries, and every token's keys and values for its heads."""
        x = self._given[role]
        if role != "query":
            stage = [Tile(heads, range(self._owned[-1].stop) if rows else rows) for heads, rows in stage]
        parts = [x[self._own_rows(tile), :, within(tile.heads)] for tile in stage]
        shapes = [_shape(stage[self._group.rank], theirs, x) for theirs in self._owned]
        return Exchange(parts, shapes, self._group)

    def _give_back(self, stage: Sequence[Tile], result: Tensor) -> Exchange:
        rows = stage[self._group.rank].rows
        parts = [result[within(overlap(rows, theirs), rows.start)] for theirs in self._owned]
        return Exchange(parts, [_shape(tile, self._mine, result) for tile in stage], self._group)

    def _own_rows(self, tile: Tile) -> slice:
        return within(overlap(tile.rows, self._mine), self._mine.start)


def _shape(tile: Tile, tokens: range, like: Tensor) -> tuple[int, ...]:
    """Of the part of a tile that lies in `tokens`, on the wire."""
    return len(overlap(tile.rows, tokens)), like.shape[1], len(tile.heads), like.shape[3]
