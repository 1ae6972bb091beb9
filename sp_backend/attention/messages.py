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
from wan_sp.sp_backend.collectives import fill, sizes_of, unflatten
from wan_sp.sp_backend.partition import Tile, overlap, within


class Chunk(NamedTuple):
    """A tile of a tensor that is waiting to be sent."""

    tile: Tile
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

    def shape(self, tile: Tile, roles: int = 1) -> tuple[int, ...]:
        return len(tile.rows), roles, self.batch, len(tile.heads), self.head_size + self.in_fp8

    def sizes(self, tiles: Iterable[Tile], roles: int = 1) -> list[int]:
        return sizes_of([self.shape(tile, roles) for tile in tiles])

    def chunks(self, x: Tensor, rows: range, head_groups: Sequence[range]) -> list[Chunk]:
        """Cut (B, r, h, D) by heads. One split, where slices would each get a gradient of the whole size."""
        sizes = [len(heads) for heads in head_groups]
        scales = fp8.scales_of(x).split(sizes, 2) if self.in_fp8 else [None] * len(sizes)
        tiles = (Tile(heads, rows) for heads in head_groups)
        return [Chunk(*each) for each in zip(tiles, x.split(sizes, 2), scales, strict=True)]

    def pack(self, roles: Sequence[Sequence[Chunk]], tiles: Sequence[Tile]) -> Tensor:
        """Build a flat message that holds these tiles, one for each peer. Every value is copied once."""
        shapes = [self.shape(tile, len(roles)) for tile in tiles]
        places, parts = [], []
        for peer, (heads, wanted) in enumerate(tiles):
            for role, chunks in enumerate(roles):
                for tile, values, scales in (chunk for chunk in chunks if chunk.tile.heads == heads):
                    rows = overlap(tile.rows, wanted)
                    own = slice(None), within(rows, tile.rows.start)
                    places.append((peer, within(rows, wanted.start), role))
                    parts.append((values[own], None if scales is None else scales[own]))

        def views(flat: Tensor) -> list[Tensor]:
            by_peer = unflatten(flat, shapes)
            return [by_peer[peer][rows, role].transpose(0, 1) for peer, rows, role in places]

        dtype = torch.uint8 if self.in_fp8 else self.dtype
        message = roles[0][0].values.new_empty(sum(sizes_of(shapes)), dtype=dtype)
        if not self.in_fp8:
            return fill(message, views, (values for values, _ in parts))
        for view, (values, scales) in zip(views(message), parts, strict=True):
            assert scales is not None
            fp8.encode(values, scales, view)
        return message

    def parts(self, message: Tensor, tiles: Sequence[Tile]) -> list[Tensor]:
        """Return a view of each peer's (B, r, h, ...) in a message of one role, still encoded."""
        return [x.squeeze(1).transpose(0, 1) for x in unflatten(message, [self.shape(t) for t in tiles])]

    def unpack(self, message: Tensor, tile: Tile, roles: int) -> list[Tensor]:
        """Return each role's (B, r, h, D), from a message in which peers sent consecutive rows of `tile`."""
        data = message.view(self.shape(tile, roles))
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
