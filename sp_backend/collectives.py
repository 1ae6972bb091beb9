"""Uneven exchanges, each beside its backward.

Every rank knows the shapes that it will receive from the partition arithmetic, so no sizes travel.
Parts may be empty or strided. As in the forward pass, every rank must take part in the backward,
so each must use what it received, even if that is empty.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.group import Group, Transfer

Shape = Sequence[int]


class Exchange:
    """An all-to-all in flight: `parts[p]` goes to peer p, and a tensor of `shapes[p]` comes from it."""

    def __init__(self, parts: Sequence[Tensor], shapes: Sequence[Shape], group: Group) -> None:
        self._parts = parts if torch.is_grad_enabled() else ()
        self._sent_shapes = [part.shape for part in parts]
        self._shapes = shapes
        self._group = group
        with torch.no_grad():
            send = parts[0].new_empty(sum(_sizes(self._sent_shapes)))
            for slot, part in zip(_unflatten(send, self._sent_shapes), parts, strict=True):
                slot.copy_(part)
            self._received = send.new_empty(sum(_sizes(shapes)))
            self._transfer = self._start(send, self._received)

    def wait(self) -> list[Tensor]:
        """What each peer sent."""
        return _unflatten(self._wait_flat(), self._shapes)

    def wait_joined(self) -> Tensor:
        """What the peers sent, joined along the first dimension, without a copy."""
        return self._wait_flat().view(sum(shape[0] for shape in self._shapes), *self._shapes[0][1:])

    def _wait_flat(self) -> Tensor:
        self._transfer.wait()
        route = (type(self), self._shapes, self._sent_shapes, self._group)

        def backward(grad: Tensor) -> list[Tensor]:
            kind, shapes, sent_shapes, group = route
            return kind(_unflatten(grad.contiguous(), shapes), sent_shapes, group).wait()

        return _with_backward(self._received, backward, self._parts)

    def _start(self, send: Tensor, receive: Tensor) -> Transfer:
        return self._group.start_all_to_all(send, _sizes(self._sent_shapes), receive, _sizes(self._shapes))


class _NeighbourExchange(Exchange):
    """The same exchange point to point, so that ranks with nothing to say need not be there."""

    def _start(self, send: Tensor, receive: Tensor) -> Transfer:
        outgoing = dict(enumerate(send.split(_sizes(self._sent_shapes))))
        incoming = dict(enumerate(receive.split(_sizes(self._shapes))))
        incoming.pop(self._group.rank).copy_(outgoing.pop(self._group.rank))
        return self._group.start_swap(outgoing, incoming)


def all_to_all(parts: Sequence[Tensor], shapes: Sequence[Shape], group: Group) -> list[Tensor]:
    """Send `parts[p]` to peer p, and get a tensor of `shapes[p]` from it. Backward: the reverse."""
    return Exchange(parts, shapes, group).wait()


def neighbour_exchange(
    parts: Mapping[int, Tensor], shapes: Mapping[int, Shape], like: Tensor, group: Group
) -> list[Tensor]:
    """An all-to-all among only the peers that are named; the others' entries come back empty.

    `like` gives the dtype and device. Backward: the reverse.
    """
    nothing = like.narrow(0, 0, 0)
    peers = range(group.size)
    return _NeighbourExchange(
        [parts.get(peer, nothing) for peer in peers], [shapes.get(peer, (0,)) for peer in peers], group
    ).wait()


def gather(shard: Tensor, sizes: Sequence[int], dim: int, group: Group) -> Tensor:
    """Join the ranks' shards along `dim`, on every rank.

    Backward: this rank's part of the gradient. Every rank goes on to compute the same loss from the
    whole, so adding up their gradients would count it once per rank.
    """
    with torch.no_grad():
        shapes = [resized(shard.shape, dim, size) for size in sizes]
        whole = torch.cat(all_to_all([shard] * group.size, shapes, group), dim)
    return _with_backward(whole, lambda grad: [grad.split(list(sizes), dim)[group.rank]], [shard])


def scatter(whole: Tensor, sizes: Sequence[int], dim: int, group: Group, source: int = 0) -> Tensor:
    """Deal the source's tensor along `dim`. Elsewhere only the shape of `whole` is read.

    Backward: the shards' gradients, joined at the source.
    """
    parts = whole.split(list(sizes), dim)
    shapes = [parts[group.rank].shape if peer == source else (0,) for peer in range(group.size)]
    if group.rank != source:
        parts = tuple(part.narrow(dim, 0, 0) for part in parts)
    return all_to_all(parts, shapes, group)[source]


def broadcast(tensor: Tensor, group: Group, source: int = 0) -> Tensor:
    """The source's tensor, on every rank. Elsewhere only the shape of `tensor` is read.

    Backward: the sum of the ranks' gradients at the source, and zeros elsewhere.
    """
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    group.start_broadcast(result.view(-1), source).wait()

    def backward(grad: Tensor) -> list[Tensor]:
        parts = [grad if peer == source else grad.new_empty(0) for peer in range(group.size)]
        if group.rank == source:
            return [torch.stack(all_to_all(parts, [grad.shape] * group.size, group)).sum(0)]
        all_to_all(parts, [(0,)] * group.size, group)
        return [torch.zeros_like(grad)]

    return _with_backward(result, backward, [tensor])


def resized(shape: Shape, dim: int, size: int) -> Shape:
    """`shape` with another size along `dim`."""
    sizes = list(shape)
    sizes[dim] = size
    return sizes


def _sizes(shapes: Sequence[Shape]) -> list[int]:
    return [math.prod(shape) for shape in shapes]


def _unflatten(flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    return [part.view(tuple(shape)) for part, shape in zip(flat.split(_sizes(shapes)), shapes, strict=True)]


Backward = Callable[[Tensor], Sequence[Tensor]]


def _with_backward(result: Tensor, backward: Backward, inputs: Sequence[Tensor]) -> Tensor:
    """Enter `result`, computed from `inputs` outside autograd, into the graph."""
    return _Recorded.apply(lambda: result, backward, *inputs) if torch.is_grad_enabled() else result


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Callable[[], Tensor], backward: Backward, *inputs: Tensor) -> Tensor:
        ctx.run_backward = backward
        return result()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.run_backward(grad)
