"""Ulysses attention for any number of tokens, heads and ranks, with the exchange hidden.

Shapes:  B batch    H heads    D head size
         S all tokens, in rank order    s this rank's tokens
         h the heads of one tile        r the query rows of one tile
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import zip_longest

from torch import Tensor

from wan_sp.sp_backend.collectives import Exchange
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import Tile, attention_stages, overlap, spans, within

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Plain attention: queries (B, r, h, D), keys and values (B, S, h, D) -> (B, r, h, D)."""

HEAD_GROUPS = 8
"""Only the first group's arrival and the last one's return are not hidden, so more groups hide
more. Past this many, the gain is small and the attention kernels get too small to fill a GPU."""


def ulysses_attention(qkv: Tensor, tokens: Sequence[int], group: Group, attend: Attend) -> Tensor:
    """Attend from this rank's tokens to every rank's.

    Args:
        qkv: This rank's queries, keys and values, (B, s, H, 3, D).
        tokens: How many tokens each rank owns. Some may own none.

    Returns:
        (B, s, H, D)
    """
    batch, _, heads, _, width = qkv.shape
    owned = spans(tokens)
    mine = owned[group.rank]
    stages = attention_stages(heads, sum(tokens), group.size, HEAD_GROUPS)

    # Tokens come first on the wire, so the ranks' parts, end to end, are the whole sequence.
    by_token = qkv.transpose(0, 1)

    def fetch(stage: Sequence[Tile]) -> Exchange:
        shapes = [(count, batch, len(stage[group.rank].heads), 3, width) for count in tokens]
        return Exchange([by_token[:, :, within(tile.heads)] for tile in stage], shapes, group)

    def work(tile: Tile, received: Tensor) -> Tensor:
        query, key, value = received.view(sum(tokens), batch, len(tile.heads), 3, width).unbind(3)
        query = query[within(tile.rows)]
        if not tile.rows:
            return query  # Empty, but it keeps this rank in the stage's backward.
        result = attend(query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1))
        return result.transpose(0, 1).to(qkv.dtype)

    def give_back(stage: Sequence[Tile], result: Tensor) -> Exchange:
        rows = stage[group.rank].rows
        parts = [result[within(overlap(rows, theirs), rows.start)] for theirs in owned]
        shapes = [(len(overlap(tile.rows, mine)), batch, len(tile.heads), width) for tile in stage]
        return Exchange(parts, shapes, group)

    arriving = fetch(stages[0])
    leaving = deque[Exchange]()
    for stage, following in zip_longest(stages, stages[1:]):
        received = arriving.wait_flat()
        if following:
            arriving = fetch(following)
        leaving.append(give_back(stage, work(stage[group.rank], received)))

    output = qkv.new_empty(batch, len(mine), heads, width)
    for stage in stages:
        for tile, part in zip(stage, leaving.popleft().wait(), strict=True):
            output[:, within(overlap(tile.rows, mine), mine.start), within(tile.heads)] = part.transpose(0, 1)
    return output
