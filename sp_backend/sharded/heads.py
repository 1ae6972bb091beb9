"""Move a tensor between a split by token and a split by head, for attention that Ulysses cannot stage.

`heads` has a range of heads for each rank. Messages have their tokens first, so that the ranks' parts, end to
end, are the sequence in rank order.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.collectives import AsyncAllToAll, fill, resized, sizes_of, unflatten
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import spans
from wan_sp.sp_backend.sharded.attention import Kernel, token_sharding
from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.tensor import ShardedTensor, from_share, is_split, shard


def send_to_heads(x: ShardedTensor, dim: int, heads: Sequence[range]) -> Callable[[], Tensor]:
    """Start to give each rank all the tokens of its heads, which lie along `dim`, after the tokens.

    The result waits for them, and returns them in true order.
    """
    axis, sharding, group = x.axis, x.sharding, x.sharding.group
    share = x.share.movedim(axis, 0)
    parts = [share.narrow(dim, own.start, len(own)) for own in heads]
    sent, row = [part.shape for part in parts], parts[group.rank].shape[1:]
    message = fill(share.new_empty(sum(sizes_of(sent))), partial(unflatten, shapes=sent), parts)
    exchange = AsyncAllToAll(message, sizes_of(sent), _sizes(sharding, row), group)
    order = sharding.permutation(share.device).to_true_order
    return lambda: exchange.wait().view(len(sharding), *row).index_select(0, order).movedim(0, axis)


def send_to_tokens(
    own: Tensor, axis: int, sharding: Sharding, dim: int, counts: Sequence[int]
) -> Callable[[], list[Tensor]]:
    """Start the reverse. Each rank has all the tokens along `axis`, and its count of heads along `dim`.

    The result waits, and returns this rank's tokens of each rank's heads.
    """
    group = sharding.group
    rows = own.movedim(axis, 0).index_select(0, sharding.permutation(own.device).to_rank_order)
    shapes = [resized((sharding.counts[group.rank], *rows.shape[1:]), dim, count) for count in counts]
    exchange = AsyncAllToAll(rows.reshape(-1), _sizes(sharding, rows.shape[1:]), sizes_of(shapes), group)
    return lambda: [part.movedim(0, axis) for part in unflatten(exchange.wait(), shapes)]


def head_sharding(heads: int, group: Group, size: int = 1) -> Sharding:
    """Give each rank a run of the heads, each of which is `size` long where they are flattened."""
    owners = Sharding.by_frame(heads, heads, group).owners
    return Sharding(group, heads * size, bytes(rank for rank in owners for _ in range(size)))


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


def attend_to_own_heads(kernel: Kernel, q: Any, k: Any, v: Any) -> Tensor:
    """Attention on (B, L, H, D) tensors that are split by head already. It needs no exchange."""
    output = kernel(q.share, k.share, v.share, None) if q.share.numel() else q.share.clone()
    return from_share(output, 2, q.sharding)


def _sizes(sharding: Sharding, row: Sequence[int]) -> list[int]:
    return [count * math.prod(row) for count in sharding.counts]
