"""Pack tiles of attention's tensors into all-to-all messages, and unpack them.

A rank's part of a message is (rows, roles, B, h, D). Rows come first, so the parts from all ranks, end
to end, are the whole sequence, and each role (values, keys, queries) is a strided view of it.

Shapes:  B batch    r rows, which are tokens    h heads    D head size
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.attention import fp8
from wan_sp.sp_backend.attention.plan import Extent, Route
from wan_sp.sp_backend.collectives import fill


class Chunk(NamedTuple):
    """Some rows and heads of a tensor that are waiting to be sent."""

    values: Tensor
    """(B, r, h, D)"""
    scales: Tensor | None
    """(B, r, h, 1), if it travels in fp8."""


@dataclass(frozen=True)
class MessageFormat:
    """The layout of the messages of one attention."""

    batch: int
    head_size: int
    dtype: torch.dtype
    in_fp8: bool

    def sizes(self, extents: Iterable[Extent], roles: int = 1) -> list[int]:
        """Return the number of elements in each peer's part of a message."""
        per_head = roles * self.batch * (self.head_size + self.in_fp8)
        return [rows * heads * per_head for rows, heads in extents]

    def chunks(self, x: Tensor, head_groups: Sequence[int]) -> list[Chunk]:
        """Cut (B, r, h, D) by heads. One split, where slices would each get a gradient of the whole size."""
        sizes = list(head_groups)
        scales = fp8.scales_of(x).split(sizes, 2) if self.in_fp8 else [None] * len(sizes)
        return list(map(Chunk, x.split(sizes, 2), scales))

    def pack(self, chunks_by_role: Sequence[Sequence[Chunk]], route: Route) -> Tensor:
        """Build the flat message of a route. Every value is copied once."""
        roles = len(chunks_by_role)

        def views(flat: Tensor) -> list[Tensor]:
            by_peer = self._by_peer(flat, route.sent, roles)
            return [by_peer[x.peer][x.target, x.role].transpose(0, 1) for x in route.copies]

        sources = [(chunks_by_role[x.role][x.chunk], x.source) for x in route.copies]
        dtype = torch.uint8 if self.in_fp8 else self.dtype
        message = chunks_by_role[0][0].values.new_empty(sum(self.sizes(route.sent, roles)), dtype=dtype)
        if not self.in_fp8:
            return fill(message, views, [chunk.values[:, rows] for chunk, rows in sources])
        for view, ((values, scales), rows) in zip(views(message), sources, strict=True):
            assert scales is not None
            fp8.encode(values[:, rows], scales[:, rows], view)
        return message

    def parts(self, message: Tensor, extents: Sequence[Extent]) -> list[Tensor]:
        """Return a view of each peer's (B, r, h, ...) in a message of one role, still encoded."""
        return [x.squeeze(1).transpose(0, 1) for x in self._by_peer(message, extents, 1)]

    def unpack(self, message: Tensor, extent: Extent, roles: int) -> list[Tensor]:
        """Return each role's (B, r, h, D), from a message in which peers sent consecutive rows of a tile."""
        rows, heads = extent
        data = message.view(rows, roles, self.batch, heads, self.head_size + self.in_fp8)
        if self.in_fp8:
            data = fp8.decode(data, data.new_empty(*data.shape[:-1], self.head_size, dtype=self.dtype))
        return [x.transpose(0, 1) for x in data.unbind(1)]

    def unpack_into(
        self, output: Tensor, places: Sequence[tuple[slice, slice]], parts: Iterable[Tensor]
    ) -> Tensor:
        """Write `parts` at these rows and heads of `output`."""

        def views(x: Tensor) -> list[Tensor]:
            return [x[:, rows, heads] for rows, heads in places]

        if not self.in_fp8:
            return fill(output, views, parts)
        for view, part in zip(views(output), parts, strict=True):
            fp8.decode(part, view)
        return output

    def _by_peer(self, message: Tensor, extents: Sequence[Extent], roles: int) -> list[Tensor]:
        parts = zip(message.split(self.sizes(extents, roles)), extents, strict=True)
        size = self.head_size + self.in_fp8
        return [part.view(rows, roles, self.batch, heads, size) for part, (rows, heads) in parts]
