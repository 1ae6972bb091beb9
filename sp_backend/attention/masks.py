"""Attention in which each frame sees only some frames. No mask of tokens x tokens is ever made.

Shapes:  B batch    S all tokens    r the query rows of one tile    h its heads    D head size
"""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from wan_sp.sp_backend.attention import flex
from wan_sp.sp_backend.attention.token_order import TokenOrder, frame_permutation
from wan_sp.sp_backend.attention.ulysses import join

AttentionKernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Plain attention: queries (B, r, h, D), keys and values (B, S, h, D) -> (B, r, h, D)."""
VisibleFrames = tuple[range, ...]
"""The frames that one frame sees: at least one, and none twice."""
FrameMask = tuple[tuple[VisibleFrames, ...], ...]
"""Indexed `[video][frame]`."""


def masked_attention(
    kernel: AttentionKernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: FrameMask,
    token_order: TokenOrder,
    rows: range,
) -> Tensor:
    """Attend under a frame mask. The queries are these `rows` of `token_order`; keys and values are all."""
    of_queries, of_keys = (
        frame_permutation(token_order, each, query.device) for each in (rows, token_order.rows)
    )
    query, key, value = of_queries.apply(query), of_keys.apply(key), of_keys.apply(value)
    counts, size = of_queries.counts, token_order.frame_size
    # Padding makes only two runs, and the plain kernel is the faster one, and needs no compiling.
    if flex.supports(query) and any(len(set(video)) > 2 for video in mask):
        result = flex.attend(query, key, value, flex.block_mask(mask, counts, size, query.device))
    elif len(set(mask)) == 1:
        result = _in_runs(kernel, query, key, value, mask[0], counts, size)
    else:
        videos = zip(query.split(1), key.split(1), value.split(1), mask, strict=True)
        result = torch.cat([_in_runs(kernel, *video, counts, size) for video in videos])
    return of_queries.undo(result)


def _in_runs(
    kernel: AttentionKernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Sequence[VisibleFrames],
    counts: Sequence[int],
    frame_size: int,
) -> Tensor:
    """Run plain attention once for each run of frames that see the same frames."""

    def part(x: Tensor, seen: VisibleFrames) -> Tensor:
        return join([x[:, frames.start * frame_size : frames.stop * frame_size] for frames in seen])

    present = (frame for frame, count in enumerate(counts) if count)
    runs = [(seen, sum(counts[x] for x in frames)) for seen, frames in groupby(present, mask.__getitem__)]
    queries = query.split([size for _, size in runs], dim=1)
    return join([kernel(x, part(key, s), part(value, s)) for x, (s, _) in zip(queries, runs, strict=True)])
