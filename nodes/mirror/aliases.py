"""Tell which tensors share memory. Each travels alone, so their copies would not see each other's writes."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable

from torch import Tensor

from wan_sp.sp_backend.sharded.tensor import ShardedTensor
from wan_sp.sp_backend.torch_internals import storage_id


def place_of(x: Tensor) -> Hashable:
    """Return what is equal for two tensors that differ only as objects, such as `x` and `x.detach()`."""
    return _memory_of(x), type(x), x.dtype, x.shape, x.stride(), x.storage_offset()


def may_overlap(a: Tensor, b: Tensor) -> bool:
    (a_start, a_stop), (b_start, b_stop) = _span(a), _span(b)
    return _memory_of(a) == _memory_of(b) and a_start < b_stop and b_start < a_stop


def has_a_view(tensors: Iterable[Tensor]) -> bool:
    """Whether one of these lies in another, or partly. The chunks of one tensor only interleave."""
    by_memory = defaultdict(list)
    for x in tensors:
        if x.numel():
            by_memory[_memory_of(x)].append(x)
    pairs = (pair for same in by_memory.values() for pair in itertools.combinations(same, 2))
    return any(may_overlap(a, b) and (_is_dense(a) or _is_dense(b)) for a, b in pairs)


def _memory_of(x: Tensor) -> int:
    return storage_id(x.memory.values if type(x) is ShardedTensor else x)


def _span(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    first = int(x.storage_offset())
    return first * x.itemsize, (first + last + 1) * x.itemsize


def _is_dense(x: Tensor) -> bool:
    start, stop = _span(x)
    return stop - start <= x.numel() * x.itemsize
