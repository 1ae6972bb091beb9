"""The operators that run on each rank's share, with no gather."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wan_sp.sp_backend.collectives import resized
from wan_sp.sp_backend.sharded.heads import join_tokens
from wan_sp.sp_backend.sharded.observer import current_observer
from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.tensor import (
    POINTWISE,
    Order,
    ShardedTensor,
    from_share,
    gathered,
    is_split,
    memory_order,
    rule_for,
    sharded_among,
    share_of,
)
from wan_sp.sp_backend.torch_internals import is_mutating, operator_arguments

Arguments = Sequence[Any]
Keywords = dict[str, Any]


def _aten(names: str) -> list[str]:
    return [f"aten::{name}" for name in names.split()]


def from_shares(result: Any, axis: int, sharding: Sharding, order: Order = None) -> Any:
    """`from_share` for an operator's result, which may be several tensors."""
    if isinstance(result, Tensor):
        return from_share(result, axis, sharding, order)
    return tuple(from_share(each, axis, sharding, order) for each in result)


def token_wise(function: Callable[..., Any], x: ShardedTensor, args: Arguments, kwargs: Keywords) -> Any:
    """Call a function that treats each token of `x` alone, and keeps its axis, on plain shares.

    Tensors with the dimensions and the tokens of `x` are cut like it, and the others are passed whole.
    """
    axis, sharding, length = x.axis, x.sharding, x.shape[x.axis]
    # Many kernels fail on an empty tensor, so a rank without tokens computes one and drops it.
    is_empty = sharding.counts[sharding.group.rank] == 0

    def local(each: Any) -> Any:
        if not isinstance(each, Tensor) or each.ndim != x.ndim or each.shape[axis] != length:
            return gathered(each)
        share = share_of(each, axis, sharding)
        return share.new_zeros(resized(share.shape, axis, 1)) if is_empty else share

    result = function(*map(local, args), **{name: local(each) for name, each in kwargs.items()})
    return from_share(result.narrow(axis, 0, 0) if is_empty else result, axis, sharding)


@rule_for(
    POINTWISE,
    *_aten("_to_copy clone copy_ empty_like zeros_like ones_like full_like fill_ zero_ where"),
    *_aten("masked_fill masked_fill_ nan_to_num_ gelu gelu_ silu silu_ leaky_relu leaky_relu_ floor_divide"),
)
def pointwise(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Arguments are broadcast against each other, and each element of the result depends on one of each."""
    is_in_place = is_mutating(op)
    written = kwargs.get("out", args[0])
    lead: Any = written if is_in_place else max(sharded_among(args, kwargs), key=Tensor.numel)
    if not is_split(lead) or not _keeps_shape(op, lead, args, kwargs):
        return NotImplemented
    sharding, from_end, ndim = lead.sharding, lead.ndim - lead.axis, lead.ndim
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor) and x.ndim >= from_end:
            if x.shape[-from_end] not in (1, lead.shape[lead.axis]):
                return NotImplemented
            ndim = max(ndim, x.ndim)

    def local(x: Any) -> Any:
        return share_of(x, x.ndim - from_end, sharding) if isinstance(x, Tensor) else x

    result = op(*map(local, args), **dict(zip(kwargs, map(local, kwargs.values()), strict=True)))
    if is_in_place:
        return lead
    is_ordered = ndim == lead.ndim and kwargs.get("memory_format") != torch.contiguous_format
    return from_shares(result, ndim - from_end, sharding, memory_order(lead) if is_ordered else None)


def _keeps_shape(op: Any, lead: Tensor, args: Arguments, kwargs: Keywords) -> bool:
    """False for the overloads of pointwise operators that resize a tensor, or return indices or numbers."""
    if "out" in kwargs:
        return lead.shape == torch.broadcast_shapes(*(x.shape for x in args if isinstance(x, Tensor)))
    if kwargs and any(x.is_out for x in operator_arguments(op)):
        return False
    return op not in (torch.ops.aten.where.default, torch.ops.aten.equal.default)


@rule_for(*_aten("new_empty new_zeros new_ones new_full new_empty_strided"))
def _new(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """These read only a dtype and a device."""
    return NotImplemented if is_mutating(op) else op(args[0].share, *args[1:], **kwargs)


@rule_for(*_aten("linear layer_norm rms_norm"))
def _over_last_dimensions(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    x, *rest = args
    used = len(rest[0]) if isinstance(rest[0], (list, tuple)) else 1
    if not is_split(x) or x.axis >= x.ndim - used or is_mutating(op):
        return NotImplemented
    if [each for each in rest[1:] if isinstance(each, Tensor) and each.ndim > used]:  # A bias for each token.
        return NotImplemented
    return from_share(op(x.share, *map(gathered, rest), **kwargs), x.axis, x.sharding)


@rule_for(
    *_aten("sum mean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean"),
    *_aten("norm linalg_vector_norm logsumexp softmax _softmax log_softmax _log_softmax cumsum"),
)
def _along_other_dimensions(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    x, *rest = args
    dim = dict(zip((each.name for each in operator_arguments(op)), args, strict=False), **kwargs).get("dim")
    if not is_split(x) or dim is None or is_mutating(op):
        return NotImplemented
    dims = [each % x.ndim for each in (dim if isinstance(dim, (list, tuple)) else [dim])]
    if not dims or x.axis in dims:
        return NotImplemented
    result = op(x.share, *rest, **kwargs)
    is_reduced = (result if isinstance(result, Tensor) else result[0]).ndim < x.ndim
    return from_shares(result, x.axis - is_reduced * sum(each < x.axis for each in dims), x.sharding)


@rule_for(*_aten("matmul bmm mm"))
def _matmul(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """The split axis may be the first factor's rows, the second's columns, or a batch dimension."""
    a, b = args[:2]
    if min(a.ndim, b.ndim) < 2 or is_mutating(op):
        return NotImplemented
    lead, summed = (a, 1) if is_split(a) else (b, 2)
    sharding, from_end = lead.sharding, lead.ndim - lead.axis
    if from_end == summed or len(sharding) == 1:
        return NotImplemented
    a = gathered(a) if from_end == 1 else share_of(a, a.ndim - from_end, sharding)
    b = gathered(b) if from_end == 2 else share_of(b, b.ndim - from_end, sharding)
    result = op(a, b, *args[2:], **kwargs)
    return from_share(result, result.ndim - from_end, sharding)


@rule_for("aten::cat")
def _cat(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    tensors, *rest = args
    if is_mutating(op) or len({x.ndim for x in tensors}) > 1:
        return NotImplemented
    lead = sharded_among(tensors)[0]
    axis, sharding, dim = lead.axis, lead.sharding, (rest[0] if rest else 0) % lead.ndim
    if (joined := join_tokens(tensors, dim)) is not None:
        current_observer().on_regroup()
        return joined
    shardings = [sharding] * len(tensors)
    if dim == axis:
        current_observer().on_regroup()
        shardings = [_sharding_along(x, axis, sharding) for x in tensors]
        sharding = sharding.with_owners(b"".join(each.owners for each in shardings))
    elif any(x.shape[axis] != len(sharding) for x in tensors):
        return NotImplemented
    shares = [share_of(x, axis, each) for x, each in zip(tensors, shardings, strict=True)]
    return from_share(torch.cat(shares, dim), axis, sharding)


def _sharding_along(x: Any, axis: int, like: Sharding) -> Sharding:
    """Return the sharding that `x` has along `axis` among the ranks of `like`, or else a new one."""
    if is_split(x) and x.axis == axis and x.sharding.group.ranks == like.group.ranks:
        return x.sharding
    return like.with_length(x.shape[axis])


@rule_for("aten::index")
def _index(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Each token that is picked by a list of numbers stays with its owner. The host must read the list."""
    x, (*skipped, index) = args
    if not is_split(x) or is_mutating(op) or len(skipped) != x.axis or any(y is not None for y in skipped):
        return NotImplemented
    if type(index) is not Tensor or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if index.is_meta or not len(index):
        return NotImplemented
    current_observer().on_regroup()
    old, owners = x.sharding, np.frombuffer(x.sharding.owners, np.uint8)
    new = old.with_owners(owners[index.cpu().numpy()].tobytes())
    in_rank_order = old.permutation(x.device).to_true_order[new.cut(index.to(x.device), 0)]
    rows = in_rank_order - sum(old.counts[: old.group.rank])
    return from_share(x.share.index_select(x.axis, rows), x.axis, new)


@rule_for("aten::stack")
def _stack(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    dim = args[1] if len(args) > 1 else 0
    return NotImplemented if is_mutating(op) else torch.cat([x.unsqueeze(dim) for x in args[0]], dim)


@rule_for("aten::repeat")
def _repeat(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    if is_mutating(op):
        return NotImplemented
    x, times = args
    axis = x.axis + len(times) - x.ndim
    if 0 in times:
        return NotImplemented
    if times[axis] > 1:
        current_observer().on_regroup()
    return from_share(op(x.share, times), axis, x.sharding.with_owners(x.sharding.owners * times[axis]))
