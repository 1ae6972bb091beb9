"""comfy-kitchen's sparse attention on split tokens.

It picks blocks of neighbouring tokens for each head alone. So a rank runs it on whole heads, with their
tokens in true order.

Shapes:  T all tokens    M those of one chunk    H heads    h those of one group    D head size
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from wan_sp.nodes.worker.split.context import ForwardContext, current_context
from wan_sp.sp_backend.collectives import all_gather
from wan_sp.sp_backend.partition import split, within
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.sharded import attention as sharded
from wan_sp.sp_backend.sharded.heads import (
    attend_to_own_heads,
    head_sharding,
    is_split_by_head,
    join_heads,
    origin_of,
    send_to_heads,
    send_to_tokens,
)
from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.tensor import from_share, gathered, is_split, rule_for, shard
from wan_sp.sp_backend.torch_internals import operator_arguments, storage_id

Function = Callable[..., Any]
Arriving = Callable[[], Tensor]

HEAD_GROUPS = 2
"""A rank's heads are attended in this many groups, so that one travels while the kernel runs on another."""
_CHUNKED = "sol_attn_chunked"
_HEAD_DIMS = {"kmean": 0, "vscale": 0, "order": 1, "coarse_gate": 2}
"""The arguments of the chunked kernel that have something for each head, and where."""


@rule_for("comfy_kitchen::sol_attn")
def _sol_attn(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    options = dict(zip((x.name for x in operator_arguments(op)), args, strict=False), **kwargs)
    q, k, v = (options.pop(name) for name in "qkv")
    if options.get("coarse_gate") is not None or not sharded.can_split_heads(q, k, v):
        return NotImplemented
    options = {name: gathered(x) for name, x in options.items()}

    def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return op(q, k, v, **options)

    in_fp8 = bool((context := current_context()) and context.fp8_exchange)
    if is_split_by_head(q, k, v):
        return attend_to_own_heads(kernel, q, k, v, None, in_fp8)
    if not any(map(sharded.token_sharding, (q, k, v))):
        return NotImplemented
    if context:
        context.whole_inputs.note_probe(takes_whole_keys=False)
    return sharded.attend_by_head(kernel, q, k, v, None, in_fp8)


def chunked_kernel_by_head() -> AbstractContextManager[object]:
    """Rebind the kernel that takes H3's projections chunk by chunk, which is no operator of torch's."""
    kitchen = sys.modules.get("comfy_kitchen")
    if (stock := getattr(kitchen, _CHUNKED, None)) is None:
        return nullcontext()
    names = list(inspect.signature(stock).parameters)

    @functools.wraps(stock)
    def sol_attn_chunked(*args: Any, **kwargs: Any) -> Any:
        if not ((context := current_context()) and context.may_split):
            return stock(*args, **kwargs)
        return _attend_to_chunks(context, stock, **dict(zip(names, args, strict=False)), **kwargs)

    return patch_attr(kitchen, _CHUNKED, sol_attn_chunked)


def _attend_to_chunks(
    context: ForwardContext,
    stock: Function,
    qkv_chunks: Iterable[Tensor] | Callable[[], Iterable[Tensor]],
    t: int,
    h: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Send each (M, 3 x H x D) chunk on while the next is projected, and attend to this rank's heads.

    Returns the output, (1, T, H, D), split as the chunks were, and then the (H, D) statistics for the next
    step. Those are whole on every rank, so the node may keep them as it does on one device.
    """
    group, shares = context.group, split(range(h), context.group.speeds)
    stages = list(zip(*(split(own, HEAD_GROUPS) for own in shares), strict=True))
    options = {name: gathered(x) for name, x in options.items()}
    arriving, owners = [list[Arriving]() for _ in stages], b""
    gate, is_padded = options.get("coarse_gate"), options.get("block_len") is not None
    padded = _PaddedChunks(context, gate, shares) if is_padded or gate is not None else nullcontext()
    with padded, context.having(is_in_chunks=True):
        for chunk in qkv_chunks() if callable(qkv_chunks) else qkv_chunks:
            x = chunk.reshape(-1, chunk.shape[-1]).unflatten(1, (3, h, -1))
            tokens, by_stage = _to_own_heads(context, x, stages)
            owners += tokens.owners
            for of_stage, wait in zip(arriving, by_stage, strict=True):
                of_stage.append(wait)
    context.whole_inputs.end()
    sharding, nothing = tokens.with_owners(owners), x.new_empty(1, t, 0, x.shape[3])
    del chunk, x, by_stage, wait

    returning, statistics = [], [nothing.new_empty(2, 0, nothing.shape[3], dtype=torch.float32)]
    for heads in stages:
        own, output, chunks = heads[group.rank], nothing, [wait().flatten(1) for wait in arriving.pop(0)]
        if own:
            given = {name: x for name in _HEAD_DIMS if (x := options.get(name)) is not None}
            cut = {name: x.narrow(_HEAD_DIMS[name], own.start, len(own)) for name, x in given.items()}
            output, *found = stock(chunks, t, len(own), **options | cut)
            statistics.append(torch.stack(found))
        del chunks
        returning.append(send_to_tokens(output, 1, sharding, 2, list(map(len, heads)), context.fp8_exchange))
    of_all_heads = all_gather(torch.cat(statistics, 1), list(map(len, shares)), 1, group)
    context.on_regroup()  # A compiled block could not repeat this exchange.
    return join_heads(returning, sharding), *of_all_heads


def _to_own_heads(
    context: ForwardContext, x: Any, stages: Sequence[Sequence[range]]
) -> tuple[Sharding, list[Arriving]]:
    """Return the owners of a (M, 3, H, D) chunk's tokens, and a wait for this rank's heads at each stage."""
    if (tokens := origin_of(x, 0)) and x.axis == 2 and x.sharding == head_sharding(x.shape[2], context.group):
        parts = x.share.split([len(heads[context.group.rank]) for heads in stages], 2)
        return tokens, [part.contiguous for part in parts]
    if not (is_split(x) and x.axis == 0):
        x = shard(x, 0, context.sharding_of(len(x)))
    return x.sharding, [send_to_heads(x, 2, heads, context.fp8_exchange) for heads in stages]


class _PaddedChunks(TorchFunctionMode):
    """Keeps two steps split that a node takes as it makes chunks of tokens in padded cubes.

    It fills the kernel's (1, T, H, D) gate, some rows at a time. That is a plain tensor, so each write would
    gather. Only the kernel reads it, so here a rank gets only the values of its own heads.

    It picks the first token for each row of padding, all of which would fall to that token's owner. Here they
    are dealt out. The kernel may ask for the chunks twice, so the tokens cannot change meanwhile.
    """

    def __init__(self, context: ForwardContext, gate: Tensor | None, heads: Sequence[range]) -> None:
        super().__init__()
        self._context, self._gate, self._heads = context, gate, heads
        self._writes: list[tuple[Tensor, Arriving]] = []
        self._source: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__setitem__ and self._gate is not None and _fills_rows(self._gate, *args):
            target, values = (x.unflatten(1, self._gate.shape[2:]) for x in (args[0][args[1]], args[2]))
            own = within(self._heads[self._context.group.rank])
            return self._writes.append((target[:, own], send_to_heads(values, 1, self._heads)))
        if func is Tensor.__getitem__ and _picks_tokens(*args):
            return self._picked(*args)
        return func(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for target, wait in self._writes:
            target.copy_(wait())

    def _picked(self, x: Any, index: Tensor) -> Tensor:
        ranks = self._context.group.size
        if x is not self._source:  # Put a copy of the first token for each rank before the others.
            copies = from_share(
                self._context.gather_few(x[:1]), 0, x.sharding.with_owners(bytes(range(ranks)))
            )
            self._source, self._with_copies = x, torch.cat([copies, x])
        count = (index == 0).cumsum(0)
        shifted = torch.where(index < 0, index, index + ranks)
        return self._with_copies[torch.where((index == 0) & (count > 1), count % ranks, shifted)]


def _fills_rows(gate: Tensor, target: Tensor, rows: Any, values: Any) -> bool:
    is_gate = type(target) is Tensor and storage_id(target) == storage_id(gate)
    if not (is_gate and isinstance(rows, slice) and is_split(values) and values.axis == 0):
        return False
    return target.shape == gate[0].flatten(1).shape and target[rows].shape == values.shape


def _picks_tokens(x: Any, index: Any) -> bool:
    is_list = type(index) is Tensor and (index.ndim, index.dtype) == (1, torch.int64)
    return is_list and is_split(x) and x.axis == 0
