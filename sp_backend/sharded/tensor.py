"""A tensor that reports the whole shape, while each rank stores only its own tokens.

An operator that has a rule runs on each rank's share. Any other first gathers its arguments, so code that
knows nothing of ranks may be slow, but is right.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend import torch_internals as internals
from wan_sp.sp_backend.collectives import resized
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.sharded.observer import current_observer
from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.views import Geometry, Memory, SplitView, split_view

Rule = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
"""Runs an operator with its arguments and keywords, or returns NotImplemented to have them gathered."""
Order = tuple[int, ...] | None
"""A tensor's dimensions from outermost in memory to innermost, or None if that is their own order."""
POINTWISE = "pointwise"
"""The name under which the rule for all of torch's pointwise operators is registered."""

_rules: dict[str, Rule] = {}


@dataclass(eq=False)
class Storage:
    """The memory of a tensor and all its views, which is contiguous."""

    values: Tensor
    """This rank's share or, once `sharding` is None, the whole."""
    axis: int
    sharding: Sharding | None

    def make_whole(self) -> None:
        if self.sharding is not None:
            current_observer().on_gather()
            self.values, self.sharding = self.sharding.all_gather(self.values, self.axis).contiguous(), None


class ShardedTensor(Tensor):
    """A tensor that is split over ranks along one axis. Make one with `shard` or `from_share`.

    If a view or a write cannot be done on the shares, the storage is gathered for good, so that all views of
    it go on seeing each other's writes. So ask `is_split` before reading `share`, `axis` or `sharding`.
    """

    __torch_function__ = internals.NO_TORCH_FUNCTION
    memory: Storage
    axis: int
    sharding: Sharding
    _place: Geometry | None
    """Where the share is in the storage, unless it is all of it."""

    @staticmethod
    def __new__(
        cls: type, memory: Storage, axis: int, sharding: Sharding, whole: Geometry, place: Geometry | None
    ) -> "ShardedTensor":
        self = internals.make_strided_wrapper_tensor(cls, *whole, like=memory.values)
        self.memory, self.axis, self.sharding, self._place = memory, axis, sharding, place
        return self

    @property
    def share(self) -> Tensor:
        """This rank's tokens, as a plain tensor over the same memory."""
        values, place = self.memory.values, self._place
        if place is None:
            return values
        return values.as_strided(place.size, place.stride, place.offset + values.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        rule, is_composite, aliased = _plan(op)
        if rule is _change_geometry:
            return rule(op, args, kwargs or {})
        kwargs = kwargs or {}
        for x in sharded_among(*args, *kwargs.values()):
            if x.memory.sharding is None:  # It has been gathered for good.
                return op(*map_sharded(_settled, args), **map_sharded(_settled, kwargs))
        if rule and (result := rule(op, args, kwargs)) is not NotImplemented:
            return result
        if is_composite and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        for x in sharded_among([args[i] if i < len(args) else kwargs.get(name) for i, name in aliased]):
            x.memory.make_whole()
        return op(*map_sharded(gathered, args), **map_sharded(gathered, kwargs))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedTensor(size={tuple(self.shape)}, dtype={self.dtype})"

    # These reach memory without an operator. Triton's kernels, for one, call `data_ptr`.

    def data_ptr(self) -> int:
        return _made_whole(self).data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return _made_whole(self).numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return _made_whole(self).__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        return gathered(self).tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return gathered(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        _become(self, other)


def is_split(x: object) -> bool:
    """Whether `x` is a tensor of which each rank holds only a share."""
    return type(x) is ShardedTensor and x.memory.sharding is not None


def shard(whole: Tensor, axis: int, sharding: Sharding) -> ShardedTensor:
    """Split a copy of a tensor that every rank has."""
    return from_share(share_of(whole, axis, sharding, may_broadcast=False), axis, sharding)


def from_share(share: Tensor, axis: int, sharding: Sharding, order: Order = None) -> ShardedTensor:
    """Return the tensor of which `share` is this rank's part, and which takes over its memory.

    `order` must be the same on all ranks, so it cannot be read from a share, which may be empty.
    """
    whole = _dense(share.shape, order, axis, len(sharding.owners))
    if order is None:
        return ShardedTensor(Storage(share.contiguous(), axis, sharding), axis, sharding, whole, None)
    memory = Storage(share.permute(*order).contiguous(), order.index(axis), sharding)
    return ShardedTensor(memory, axis, sharding, whole, _dense(share.shape, order, axis, share.shape[axis]))


def gathered(x: Any) -> Any:
    """Return all the values of a sharded tensor in a plain one, and anything else as it is. A collective."""
    if type(x) is not ShardedTensor:
        return x
    if x.memory.sharding is None:
        return _settled(x)
    current_observer().on_gather()
    order = memory_order(x) or tuple(range(x.ndim))
    whole = x.sharding.all_gather(x.share.permute(order), order.index(x.axis))
    return whole.permute([order.index(dim) for dim in range(x.ndim)])


def share_of(x: Any, axis: int, sharding: Sharding, may_broadcast: bool = True) -> Any:
    """Return this rank's part along `axis` of any argument, or all of one that is broadcast along it."""
    if type(x) is ShardedTensor:
        if (
            x.memory.sharding is not None
            and x.axis == axis
            and (x.sharding is sharding or x.sharding == sharding)
        ):
            return x.share
        x = gathered(x)
    if (
        not isinstance(x, Tensor)
        or axis < 0
        or (may_broadcast and x.shape[axis] == 1 != len(sharding.owners))
    ):
        return x
    current_observer().on_cut(x, axis, sharding)
    return sharding.cut(x, axis)


def memory_order(x: Tensor) -> Order:
    return _memory_order(x.shape, x.stride())


@lru_cache(maxsize=1024)
def _memory_order(shape: Sequence[int], stride: Sequence[int]) -> Order:
    moving = [dim for dim, size in enumerate(shape) if size > 1 and stride[dim]]
    if (by_stride := sorted(moving, key=lambda dim: -stride[dim])) == moving:
        return None
    return tuple(by_stride.pop(0) if dim in moving else dim for dim in range(len(shape)))


def map_sharded(function: Callable[[Any], Any], x: Any) -> Any:
    """Apply a function to each sharded tensor in nested lists, tuples and dicts."""
    kind = type(x)
    if kind is ShardedTensor:
        return function(x)
    if kind is tuple or kind is list:
        return kind([map_sharded(function, each) for each in x])
    return {key: map_sharded(function, each) for key, each in x.items()} if kind is dict else x


def sharded_among(*values: Any) -> list[ShardedTensor]:
    """Return the sharded tensors among these values, and in nested lists, tuples and dicts."""
    found, pending = [], list(reversed(values))
    while pending:
        if (kind := type(x := pending.pop())) is ShardedTensor:
            found.append(x)
        elif kind in (tuple, list, dict):
            pending += reversed(x.values() if kind is dict else x)
    return found


def rule_for(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for all the overloads of these operators, named as in "aten::cat"."""

    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(names, rule))
        _plan.cache_clear()
        return rule

    return register


def _settled(x: ShardedTensor) -> Tensor:
    """Return the plain view that `x` has become if its storage was gathered, and otherwise `x`."""
    if x.memory.sharding is not None:
        return x
    return x.memory.values.as_strided(x.shape, x.stride(), x.storage_offset())


def _made_whole(x: ShardedTensor) -> Tensor:
    x.memory.make_whole()
    return _settled(x)


@lru_cache(maxsize=1024)
def _dense(shape: Sequence[int], order: Order, axis: int, length: int) -> Geometry:
    """Return the geometry of a dense tensor of `shape`, but with this length along `axis`."""
    size, strides, step = resized(shape, axis, length), [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * max(size[dim], 1)
    return Geometry(tuple(size), tuple(strides), 0)


# Dispatch.


class _Plan(NamedTuple):
    rule: Rule | None
    is_composite: bool
    """Whether torch defines it by other operators, which may have rules."""
    aliased: Sequence[tuple[int, str]]
    """The places and names of the arguments that it views or writes to."""


@cache
def _plan(op: Any) -> _Plan:
    name, is_composite = internals.operator_name(op), internals.is_composite(op)
    rule = _rules.get(name)
    if torch.Tag.inplace_view in op.tags or name in ("aten::set_", "aten::set_data"):
        rule = _change_geometry
    elif (op.is_view and not is_composite) or name in ("aten::_unsafe_view", "aten::unflatten"):
        rule = _view
    elif torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags:
        rule = _rules[POINTWISE]
    aliased = [(i, x.name) for i, x in enumerate(internals.operator_arguments(op)) if x.alias_info]
    return _Plan(rule, is_composite, aliased)


def _view(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x, arguments = args[0], []
    for each in args[1:]:
        if isinstance(each, Tensor):
            return NotImplemented
        arguments.append(tuple(each) if type(each) is list else each)
    if type(x) is not ShardedTensor or (sharding := x.memory.sharding) is None:
        return NotImplemented
    storage, group = x.memory, sharding.group
    memory = sharding.owners, math.prod(storage.values.shape[storage.axis + 1 :]), group.size
    geometry = x.shape, x.stride(), x.storage_offset()
    is_one, found = _split_views(op, tuple(arguments), tuple(kwargs.items()), geometry, x.dtype, memory)
    if not found:
        return NotImplemented
    views = []
    for whole, (axis, owners, shares) in found:
        if is_regrouped := owners != x.sharding.owners:
            current_observer().on_regroup()
        own = sharding.with_owners(owners) if is_regrouped else x.sharding
        views.append(ShardedTensor(storage, axis, own, whole, shares[group.rank]))
    return views[0] if is_one else views


@lru_cache(maxsize=4096)
def _split_views(
    op: Any, args: Any, kwargs: Any, geometry: Any, dtype: torch.dtype, memory: tuple[bytes, int, int]
) -> tuple[bool, list[tuple[Geometry, SplitView]]]:
    """Apply a view operator on the meta device. Return whether it has one result, and all or none of them.

    `geometry` and `memory` are the fields of a `Geometry` and of a `Memory`.
    """
    with internals.without_dispatch_modes():
        base = torch.empty(1 << 48, dtype=dtype, device="meta")
        result = op(base.as_strided(*geometry), *args, **dict(kwargs))
    is_one, found = isinstance(result, Tensor), []
    for x in [result] if is_one else result:
        whole = Geometry(x.shape, x.stride(), x.storage_offset())
        if (
            x.dtype != dtype
            or x.is_conj()
            or x.is_neg()
            or (view := split_view(whole, Memory(*memory))) is None
        ):
            return is_one, []
        found.append((whole, view))
    return is_one, found


def _change_geometry(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator such as `squeeze_`, which turns a tensor into a view of itself."""
    name = internals.operator_name(op).partition("::")[2]
    if name.startswith(("resize", "set_")):
        raise UnsupportedError(f"Tensor.{name} cannot be used on tokens that are split over GPUs.")
    _become(args[0], getattr(torch.ops.aten, name.removesuffix("_"))(*args, **kwargs))
    return args[0]


def _become(x: ShardedTensor, other: Tensor) -> None:
    """Give `x` the memory and the geometry of `other`."""
    if type(other) is not ShardedTensor:
        whole = Geometry(other.shape, other.stride(), int(other.storage_offset()))
        other = ShardedTensor(Storage(other, 0, None), x.axis, x.sharding, whole, None)
    internals.copy_metadata(x, other)
    vars(x).update(vars(other))
