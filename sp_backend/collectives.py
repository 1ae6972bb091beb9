"""Collectives for shards of unequal size, each with its backward.

Every rank knows the shapes that it will receive from the partition arithmetic, so no sizes travel.
Parts may be empty or strided. As in the forward pass, every rank must take part in the backward,
so each must use what it received, even if that is empty.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.group import Group, Transfer

Shape = Sequence[int]
Views = Callable[[Tensor], Sequence[Tensor]]
Backward = Callable[[Tensor], Sequence[Tensor]]


class AsyncAllToAll:
    """An all-to-all in flight. In its flat buffers, the peers' parts lie end to end.

    Backward: the reverse exchange. It is posted where this one was awaited, and awaited where this one
    was posted, so the work that hid the one hides the other.
    """

    def __init__(
        self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int], group: Group
    ) -> None:
        self._backward: tuple[Backward, Sequence[Tensor]] | None = None
        if torch.is_grad_enabled():
            kind, reverse = type(self), list[AsyncAllToAll]()

            def post_reverse(grad: Tensor) -> list[Tensor]:
                reverse.append(kind(grad.contiguous(), receive_sizes, send_sizes, group))
                return [grad.new_empty(0)]

            posted = _with_backward(send.new_empty(0), lambda _: [reverse.pop().wait()], [send])
            self._backward, send = (post_reverse, [posted]), send.detach()
        if group.size == 1:
            self._received, self._transfer = send, Transfer(group)
        else:
            self._received = send.new_empty(sum(receive_sizes))
            self._transfer = self._start(send, send_sizes, self._received, receive_sizes, group)

    def wait(self) -> Tensor:
        """Wait, and return what the peers sent."""
        self._transfer.wait()
        return _with_backward(self._received, *self._backward) if self._backward else self._received

    @staticmethod
    def _start(
        send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int], group: Group
    ) -> Transfer:
        return group.start_all_to_all(send, send_sizes, receive, receive_sizes)


class _AsyncSendRecv(AsyncAllToAll):
    """The same exchange point to point, so that ranks with nothing to send or receive need not take part."""

    @staticmethod
    def _start(
        send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int], group: Group
    ) -> Transfer:
        outgoing = dict(enumerate(send.split(list(send_sizes))))
        incoming = dict(enumerate(receive.split(list(receive_sizes))))
        incoming.pop(group.rank).copy_(outgoing.pop(group.rank))
        return group.start_send_recv(outgoing, incoming)


def fill(buffer: Tensor, views: Views, parts: Iterable[Tensor]) -> Tensor:
    """Copy each part into its view of `buffer`. Backward: the same views of the gradient, with no copy."""
    copied = []
    for view, part in zip(views(buffer), parts, strict=True):
        view.copy_(part.detach() if part.requires_grad else part)
        copied.append(part)
    return _with_backward(buffer, views, copied)


def all_to_all(parts: Sequence[Tensor], shapes: Sequence[Shape], group: Group) -> list[Tensor]:
    """Send `parts[p]` to peer p, and get a tensor of `shapes[p]` from it. Backward: the reverse."""
    return _exchange_parts(AsyncAllToAll, parts, shapes, group)


def neighbour_exchange(
    parts: Mapping[int, Tensor], shapes: Mapping[int, Shape], like: Tensor, group: Group
) -> list[Tensor]:
    """An all-to-all among only the peers that are named; the others' entries come back empty.

    `like` gives the dtype and device. Backward: the reverse.
    """
    nothing, peers = like.narrow(0, 0, 0), range(group.size)
    sent, wanted = [parts.get(peer, nothing) for peer in peers], [shapes.get(peer, (0,)) for peer in peers]
    return _exchange_parts(_AsyncSendRecv, sent, wanted, group)


def _exchange_parts(
    kind: type[AsyncAllToAll], parts: Sequence[Tensor], shapes: Sequence[Shape], group: Group
) -> list[Tensor]:
    sent = [part.shape for part in parts]
    send = fill(parts[0].new_empty(sum(sizes_of(sent))), partial(unflatten, shapes=sent), parts)
    return unflatten(kind(send, sizes_of(sent), sizes_of(shapes), group).wait(), shapes)


def all_gather(shard: Tensor, sizes: Sequence[int], dim: int, group: Group) -> Tensor:
    """Join the ranks' shards along `dim`, on every rank.

    Backward: this rank's part of the gradient. Every rank goes on to compute the same loss from the
    whole, so adding up their gradients would count it once per rank.
    """
    with torch.no_grad():
        shapes = [resized(shard.shape, dim, size) for size in sizes]
        whole = torch.cat(all_to_all([shard] * group.size, shapes, group), dim)
    return _with_backward(whole, lambda grad: [grad.split(list(sizes), dim)[group.rank]], [shard])


def resized(shape: Shape, dim: int, size: int) -> Shape:
    """`shape` with another size along `dim`."""
    sizes = list(shape)
    sizes[dim] = size
    return sizes


def sizes_of(shapes: Sequence[Shape]) -> list[int]:
    return [math.prod(shape) for shape in shapes]


def unflatten(flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    return [part.view(tuple(shape)) for part, shape in zip(flat.split(sizes_of(shapes)), shapes, strict=True)]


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
