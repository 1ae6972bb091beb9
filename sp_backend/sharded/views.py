"""Find out whether a view of a whole tensor is also a view of each rank's share.

Any view is a size, strides and an offset, so one calculation serves every view operator. The memory that is
viewed is contiguous, with the shape (outer, tokens, inner). A rank's is (outer, its own tokens, inner).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_ADDRESSES = 1 << 23
"""A view that would take more addresses than this to check is treated as one that needs a gather."""

Integers = NDArray[np.integer]


class Geometry(NamedTuple):
    """The arguments of `as_strided`."""

    size: Sequence[int]
    stride: Sequence[int]
    offset: int


class Memory(NamedTuple):
    """The memory that is viewed."""

    owners: bytes
    inner: int
    """The elements from one token to the next."""
    ranks: int


class SplitView(NamedTuple):
    axis: int
    owners: bytes
    shares: Sequence[Geometry]
    """Each rank's part of the view, in that rank's memory."""


def split_view(view: Geometry, memory: Memory) -> SplitView | None:
    """Return how the ranks share `view`, or None unless it is split along one axis, and strided on each.

    Every rank works out every rank's part, so all come to the same answer.
    """
    if (dims := _token_dims(view, memory)) is None:
        return None
    addresses = view.offset + sum(np.ix_(*(np.arange(view.size[d]) * view.stride[d] for d in dims)))
    assert isinstance(addresses, np.ndarray)
    ranks = np.frombuffer(memory.owners, np.uint8)[addresses // memory.inner % len(memory.owners)]
    for index in reversed(range(len(dims))):
        lines = np.moveaxis(ranks, index, -1).reshape(-1, ranks.shape[index])
        if (lines == lines[0]).all():
            break
    else:
        return None
    shares = []
    for rank in range(memory.ranks):
        if (share := _share(view, memory, rank, dims, addresses.compress(lines[0] == rank, index))) is None:
            return None
        shares.append(share)
    return SplitView(dims[index], lines[0].tobytes(), shares)


def _token_dims(view: Geometry, memory: Memory) -> list[int] | None:
    """Return the dimensions that step from token to token, if the others never leave their token."""
    size, stride, offset = view
    inner = memory.inner
    if 0 in size:
        return None
    moving = [d for d in range(len(size)) if size[d] > 1 and stride[d] % (inner * len(memory.owners))]
    # A dimension that joins tokens with heads, say, steps by a part of a token.
    unit = min([inner, *(stride[d] for d in moving if stride[d] * size[d] > inner)])
    dims = [d for d in moving if stride[d] >= unit]
    dims = dims or [d for d in range(len(size)) if size[d] == 1 and stride[d] == inner][-1:]  # One token.
    reach = offset % unit + sum(stride[d] * (size[d] - 1) for d in moving if stride[d] < unit)
    is_aligned = reach < unit and inner % unit == 0 and all(stride[d] % unit == 0 for d in dims)
    return dims if dims and is_aligned and math.prod(size[d] for d in dims) <= _MAX_ADDRESSES else None


def _share(
    view: Geometry, memory: Memory, rank: int, dims: list[int], addresses: Integers
) -> Geometry | None:
    """Return the geometry in a rank's memory of these addresses in the whole, if they are evenly spaced."""
    length, count = len(memory.owners), memory.owners.count(rank)
    place_in_share = np.cumsum(np.frombuffer(memory.owners, np.uint8) == rank) - 1
    rows, within_token = np.divmod(addresses, memory.inner)
    outer, tokens = np.divmod(rows, length)
    local = (outer * count + place_in_share[tokens]) * memory.inner + within_token

    size = list(view.size)
    stride = [x if x % (memory.inner * length) else x // length * count for x in view.stride]
    for index, dim in enumerate(dims):
        size[dim] = local.shape[index]
        if (steps := np.diff(local, axis=index)).size:
            if (steps != steps.flat[0]).any():
                return None
            stride[dim] = int(steps.flat[0])
    return Geometry(size, stride, int(local.flat[0]) if local.size else 0)
