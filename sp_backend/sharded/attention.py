"""Attention over split tokens, with any kernel. Queries, keys and values are (B, L, H, D).

Shapes:  B batch    L tokens    H heads    D head size
A mask is broadcast to (B, H, queries, keys); one with three dimensions has none for the heads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.attention.ulysses import Ulysses
from wan_sp.sp_backend.partition import Tile, within
from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.tensor import from_share, gathered, is_split, rule_for, share_of
from wan_sp.sp_backend.torch_internals import operator_arguments

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Attention on plain queries, keys, values and a mask."""


def token_sharding(x: Any) -> Sharding | None:
    """Return the sharding of a tensor that is split by token."""
    return x.sharding if is_split(x) and x.axis == 1 else None


def attend(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, in_fp8: bool = False
) -> Tensor:
    """Attention with a kernel for which neither a token's place nor a head's matters."""
    if (token_sharding(k) or token_sharding(v)) and can_split_heads(q, k, v):
        # A mask with a row for each query may be larger than the tokens, which are then the ones to reorder.
        is_by_query = mask is not None and mask.shape[-2] > 1
        return attend_by_head(kernel, q, k, v, mask, in_fp8, in_true_order=is_by_query)
    return (attend_by_query if token_sharding(q) else attend_whole)(kernel, q, k, v, mask)


def can_split_heads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the three can travel in the same messages."""
    return len({(x.shape[0], *x.shape[2:], x.dtype) for x in (q, k, v)}) == 1


def differs_by_head(mask: Tensor | None) -> bool:
    """Whether a mask has values of its own for each head."""
    return mask is not None and mask.ndim == 4 and mask.shape[1] > 1


def attend_whole(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Every rank gathers everything, and does all the work."""
    return kernel(gathered(q), gathered(k), gathered(v), gathered(mask))


def attend_by_query(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Each rank attends from its own queries to all the keys. A prompt's keys need no exchange."""
    sharding = token_sharding(q)
    assert sharding is not None
    q, k, v = share_of(q, 1, sharding), gathered(k), gathered(v)
    mask = None if mask is None else share_of(mask, mask.ndim - 2, sharding)
    output = kernel(q, k, v, mask) if q.numel() else q.new_empty(*q.shape[:3], v.shape[3])
    return from_share(output, 1, sharding)


def attend_by_head(
    kernel: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    in_fp8: bool = False,
    in_true_order: bool = True,
) -> Tensor:
    """Each rank attends for some heads, by Ulysses. One of the three must be split by token.

    With `in_true_order` the kernel gets whole heads, with their tokens as on one device. Without, it gets
    them in rank order, and maybe only some of a head's queries: that saves four copies and evens the work.
    The mask must then be the same for all the queries.
    """
    known = token_sharding(k) or token_sharding(v) or token_sharding(q)
    assert known is not None
    queries = token_sharding(q) or known.with_length(q.shape[1])
    keys = known if len(known) == k.shape[1] else known.with_length(k.shape[1])
    if queries.group.ranks != keys.group.ranks:
        queries = keys.with_length(len(queries))
    mask = gathered(mask)
    if mask is not None and not in_true_order and mask.shape[-1] > 1:
        mask = mask.index_select(-1, keys.permutation(mask.device).to_rank_order)
    mask_by_head = mask if differs_by_head(mask) else None

    def mask_of(tile: Tile) -> Tensor | None:
        return mask if mask_by_head is None else mask_by_head[:, within(tile.heads)]

    def in_any_order(q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> Tensor:
        return kernel(q, k, v, mask_of(tile))

    def as_on_one_device(q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> Tensor:
        of_queries, of_keys = queries.permutation(q.device), keys.permutation(q.device)
        q = q.index_select(1, of_queries.to_true_order)
        k, v = (x.index_select(1, of_keys.to_true_order) for x in (k, v))
        return kernel(q, k, v, mask_of(tile)).index_select(1, of_queries.to_rank_order)

    shares = [share_of(x, 1, sharding) for x, sharding in ((q, queries), (k, keys), (v, keys))]
    row_multiple = len(queries) if in_true_order else 1
    ulysses = Ulysses(
        q.shape[2],
        queries.counts,
        keys.group,
        in_fp8,
        row_multiple,
        key_tokens=keys.counts,
        is_pipelined=False,
    )
    ulysses.send_queries(shares[:1])
    ulysses.send_kv("key", shares[1])
    ulysses.send_kv("value", shares[2])
    del shares
    (output,) = ulysses.attend(as_on_one_device if in_true_order else in_any_order)
    return from_share(output, 1, queries)


@rule_for("aten::scaled_dot_product_attention")
def _scaled_dot_product_attention(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    options = dict(zip((x.name for x in operator_arguments(op)), args, strict=False), **kwargs)
    inputs = [options.pop(name) for name in ("query", "key", "value")]
    mask = options.pop("attn_mask", None)
    if any(x.ndim != 4 for x in inputs) or options.get("dropout_p") or options.get("is_causal"):
        # Not by its decomposition, which would hold the whole matrix of scores.
        return op(*map(gathered, inputs), gathered(mask), **options)

    def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return op(*(x.transpose(1, 2) for x in (q, k, v)), mask, **options).transpose(1, 2)

    q, k, v = (x.transpose(1, 2) for x in inputs)
    mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
    with torch.no_grad():
        return attend(kernel, q, k, v, mask).transpose(1, 2)
