"""Move a tensor between a split by token and a split by head, for attention that Ulysses cannot stage.

`heads` has a range of heads for each rank. Messages have their tokens first, so that the ranks' parts, end to
end, are the sequence in rank order.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wan_sp.sp_backend.attention import fp8
from wan_sp.sp_backend.attention.plan import HEAD_GROUPS
from wan_sp.sp_backend.collectives import AsyncAllToAll, fill, resized, sizes_of, unflatten
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import spans, split, within
from wan_sp.sp_backend.sharded.attention import Kernel, differs_by_head, token_sharding
from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.tensor import ShardedTensor, from_share, is_split, shard, share_of


def send_to_heads(
    x: ShardedTensor, dim: int, heads: Sequence[range], in_fp8: bool = False
) -> Callable[[], Tensor]:
    """Start to give each rank all the tokens of its heads, which lie along `dim`.

    The result waits for them, and returns them in true order. For fp8, the last dimension is a head's.
    """
    axis, sharding, group = x.axis, x.sharding, x.sharding.group
    share = x.share.movedim(axis, 0)
    parts = [share.narrow(dim + (dim < axis), own.start, len(own)) for own in heads]
    encode, decode = _codec(x.dtype, in_fp8)
    parts = list(map(encode, parts))
    sent, row = [part.shape for part in parts], parts[group.rank].shape[1:]
    message = fill(parts[0].new_empty(sum(sizes_of(sent))), partial(unflatten, shapes=sent), parts)
    exchange = AsyncAllToAll(message, sizes_of(sent), _sizes(sharding, row), group)
    order = sharding.permutation(share.device).to_true_order
    return lambda: decode(exchange.wait().view(len(sharding), *row).index_select(0, order)).movedim(0, axis)


def send_to_tokens(
    own: Tensor, axis: int, sharding: Sharding, dim: int, counts: Sequence[int], in_fp8: bool = False
) -> Callable[[], list[Tensor]]:
    """Start the reverse. Each rank has all the tokens along `axis`, and its count of heads along `dim`.

    The result waits, and returns this rank's tokens of each rank's heads.
    """
    group, (encode, decode) = sharding.group, _codec(own.dtype, in_fp8)
    rows = encode(own).movedim(axis, 0).index_select(0, sharding.permutation(own.device).to_rank_order)
    shapes = [resized((sharding.counts[group.rank], *rows.shape[1:]), dim, count) for count in counts]
    exchange = AsyncAllToAll(rows.reshape(-1), _sizes(sharding, rows.shape[1:]), sizes_of(shapes), group)
    return lambda: [decode(part).movedim(0, axis) for part in unflatten(exchange.wait(), shapes)]


def head_sharding(heads: int, group: Group, size: int = 1) -> Sharding:
    """Give each rank a run of the heads, each of which is `size` long where they are flattened."""
    owners = Sharding.by_frame(heads, heads, group).owners
    return Sharding(group, heads * size, np.frombuffer(owners, np.uint8).repeat(size).tobytes())


def split_by_head(tensors: Sequence[Any], group: Group) -> tuple[ShardedTensor, ...]:
    """Split (B, L, H, D) tensors by head. Those that are split by token travel at the same time."""
    sharding = head_sharding(tensors[0].shape[2], group)
    arriving = [send_to_heads(x, 2, spans(sharding.counts)) if token_sharding(x) else None for x in tensors]
    pairs = zip(tensors, arriving, strict=True)
    return tuple(from_share(wait(), 2, sharding) if wait else shard(x, 2, sharding) for x, wait in pairs)


def split_by_token(x: ShardedTensor, sharding: Sharding) -> ShardedTensor:
    """Undo `split_by_head`. The heads may have been flattened since."""
    parts = send_to_tokens(x.share, 1, sharding, 2, x.sharding.counts)()
    return from_share(torch.cat(parts, 2), 1, sharding)


def is_split_by_head(*tensors: Any) -> bool:
    return all(is_split(x) and x.axis == 2 and x.sharding == tensors[0].sharding for x in tensors)


def split_alike_by_head(*tensors: Any) -> Sequence[Any]:
    """If one of these (B, L, H, D) tensors is split by head, split the plain ones with its heads alike."""
    if not (by_head := [x for x in tensors if is_split(x) and x.axis == 2]):
        return tensors
    heads = by_head[0].sharding
    return [x if is_split(x) or x.shape[2] != len(heads) else shard(x, 2, heads) for x in tensors]


def attend_to_own_heads(
    kernel: Kernel, q: Any, k: Any, v: Any, mask: Tensor | None = None, in_fp8: bool = False
) -> Tensor:
    """Attention on (B, L, H, D) tensors that are split by head already.

    If they have an origin, the output returns to it in groups of heads, each behind the next one's attention.
    """

    def attend(heads: range) -> Tensor:
        queries, keys, values = (x.share[:, :, within(heads)] for x in (q, k, v))
        own_mask = mask_by_head[:, within(heads)] if mask_by_head is not None else mask
        return kernel(queries, keys, values, own_mask) if queries.numel() else queries.clone()

    sharding, counts, rank = q.sharding, q.sharding.counts, q.sharding.group.rank
    mask_by_head = share_of(mask, 1, sharding) if differs_by_head(mask) else None
    if not _is_in_runs(sharding) or (tokens := origin_of(q, 1)) is None:
        return from_share(attend(range(counts[rank])), 2, sharding)
    groups = max(1, min(HEAD_GROUPS, *counts))
    stages = zip(*(split(range(count), groups) for count in counts), strict=True)
    returning = [send_to_tokens(attend(x[rank]), 1, tokens, 2, list(map(len, x)), in_fp8) for x in stages]
    return join_heads(returning, tokens)


def origin_of(x: Any, axis: int) -> Sharding | None:
    """Return the split by token that a tensor has come from, if it is split by head and has those tokens."""
    sharding = x.sharding if is_split(x) and x.axis != axis else None
    if sharding is None or sharding.origin is None or len(sharding.origin) != x.shape[axis]:
        return None
    return sharding.origin


def join_tokens(tensors: Sequence[Any], dim: int) -> ShardedTensor | None:
    """Concatenate a tensor that is split by head with others that are split by token along `dim`.

    Those are sent to the heads' ranks, and the result has the origin of all. Return None for other tensors.
    """
    by_head = [x for x in tensors if not (is_split(x) and x.axis == dim)]
    if len(by_head) != 1 or not (origin := origin_of(lead := by_head[0], dim)):
        return None
    heads, tokens = lead.sharding, [origin if x is lead else x.sharding for x in tensors]
    if not _is_in_runs(heads) or any(x.shape[lead.axis] != len(heads) for x in tensors):
        return None
    if any(x.group.ranks != heads.group.ranks for x in tokens):
        return None
    arriving = [None if x is lead else send_to_heads(x, lead.axis, spans(heads.counts)) for x in tensors]
    joined = torch.cat([wait() if wait else lead.share for wait in arriving], dim)
    origin = origin.with_owners(b"".join(x.owners for x in tokens))
    return from_share(joined, lead.axis, dataclasses.replace(heads, origin=origin))


def join_heads(returning: Sequence[Callable[[], list[Tensor]]], tokens: Sharding) -> ShardedTensor:
    """Wait for the (B, s, h, D) parts of each group of every rank's heads, and join them."""
    by_rank = zip(*(wait() for wait in returning), strict=True)
    return from_share(torch.cat([x for parts in by_rank for x in parts], 2), 1, tokens)


def _codec(dtype: torch.dtype, in_fp8: bool) -> tuple[Callable[[Tensor], Tensor], ...]:
    """Return how heads are encoded for the link, and how they are decoded."""
    return (fp8.encoded, partial(fp8.decoded, dtype=dtype)) if in_fp8 else (lambda x: x,) * 2


def _is_in_runs(sharding: Sharding) -> bool:
    return sharding.owners == bytes(sorted(sharding.owners))


def _sizes(sharding: Sharding, row: Sequence[int]) -> list[int]:
    return [count * math.prod(row) for count in sharding.counts]
