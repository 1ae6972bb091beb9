"""Move a tensor between a split by token and a split by head, for attention that Ulysses cannot stage.

`heads` has a range of heads for each rank. Messages have their tokens first, so that the ranks' parts, end to
end, are the sequence in rank order.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from wan_sp.sp_backend.collectives import AsyncAllToAll, fill, resized, sizes_of, unflatten
from wan_sp.sp_backend.partition import spans
from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.tensor import ShardedTensor, from_share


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


def split_by_head(tensors: Sequence[ShardedTensor]) -> list[ShardedTensor]:
    """Return (B, L, H, D) tensors that are split by token as ones that are split by head."""
    heads = tensors[0].shape[2]
    sharding = Sharding.by_frame(heads, heads, tensors[0].sharding.group)
    arriving = [send_to_heads(x, 2, spans(sharding.counts)) for x in tensors]
    return [from_share(wait(), 2, sharding) for wait in arriving]


def split_by_token(x: ShardedTensor, sharding: Sharding) -> ShardedTensor:
    """Undo `split_by_head`. The heads may have been flattened since."""
    parts = send_to_tokens(x.share, 1, sharding, 2, x.sharding.counts)()
    return from_share(torch.cat(parts, 2), 1, sharding)


def _sizes(sharding: Sharding, row: Sequence[int]) -> list[int]:
    return [count * math.prod(row) for count in sharding.counts]
