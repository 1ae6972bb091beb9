"""Pack tiles of attention's tensors into all-to-all messages, and unpack them.

A rank's part of a message is (rows, roles, B, h, D). Rows come first, so the parts from all ranks, end
to end, are the whole sequence, and each role (values, keys, queries) is a strided view of it.

Shapes:  B batch    r rows, which are tokens    h heads    D head size
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, repeat

import torch
from torch import Tensor

from wan_sp.sp_backend.attention import fp8
from wan_sp.sp_backend.attention.plan import Extent, Outbound, Route
from wan_sp.sp_backend.collectives import fill

Chunk = tuple[Tensor, Tensor | None]
"""Some rows and heads that wait to be sent: (B, r, h, ...), and its scales (B, r, h, 1) if it goes in fp8."""

_WORD = torch.int64
"""A GPU's strided copy takes its time by the element, so values are moved several to a word."""


class MessageFormat:
    """The layout of the messages of one attention."""

    def __init__(self, like: Tensor, in_fp8: bool) -> None:
        """`like` is (B, r, h, D)."""
        self.batch, self.head_size, self.dtype, self.in_fp8 = like.shape[0], like.shape[3], like.dtype, in_fp8
        words, rest = divmod(self.head_size * like.itemsize, _WORD.itemsize)
        self._in_words = not (in_fp8 or rest or torch.is_grad_enabled())
        self._element = _WORD if self._in_words else torch.uint8 if in_fp8 else self.dtype
        self._width = words if self._in_words else self.head_size + in_fp8
        """The elements that one head of one token takes in a message."""

    def sizes(self, extents: tuple[Extent, ...], roles: int = 1) -> tuple[int, ...]:
        """Return the number of elements in each peer's part of a message."""
        return _sizes(extents, roles * self.batch * self._width)

    def chunks(self, x: Tensor, head_groups: Sequence[int]) -> list[Chunk]:
        """Cut (B, r, h, D) by heads. One split, where slices would each get a gradient of the whole size."""
        scales = fp8.scales_of(x).split_with_sizes(head_groups, 2) if self.in_fp8 else repeat(None)
        return list(zip(self._as_sent(x).split_with_sizes(head_groups, 2), scales, strict=False))

    def pack(self, chunks_by_role: Sequence[Sequence[Chunk]], route: Route) -> Tensor:
        """Build the flat message of a route. Every value is copied once."""
        roles = len(chunks_by_role)
        *starts, total = accumulate(self.sizes(route.sent, roles), initial=0)

        def views(flat: Tensor) -> list[Tensor]:
            """One operator for each copy, where slicing would take five of the host's time."""
            found, batch, width, base = [], self.batch, self._width, flat.storage_offset()
            for role, _, _, peer, rows in route.copies:
                heads = route.sent[peer][1]
                video = heads * width
                offset = base + starts[peer] + (rows.start * roles + role) * batch * video
                size = batch, rows.stop - rows.start, heads, width
                found.append(flat.as_strided(size, (video, roles * batch * video, width, 1), offset))
            return found

        sources = [(chunks_by_role[x.role][x.chunk], x.source) for x in route.copies]
        message = chunks_by_role[0][0][0].new_empty(total, dtype=self._element)
        if not self.in_fp8:
            parts = [x if rows == slice(0, x.shape[1]) else x[:, rows] for (x, _), rows in sources]
            return fill(message, views, parts)
        for view, ((values, scales), rows) in zip(views(message), sources, strict=True):
            assert scales is not None
            fp8.encode(values[:, rows], scales[:, rows], view)
        return message

    def pack_output(self, output: Tensor, outbound: Sequence[Outbound]) -> Iterable[Tensor]:
        """Build, one by one, the messages that return a tile's output (B, r, h, D)."""
        if len(outbound) == 1 and not self.in_fp8:
            # Its rows are in the ranks' order. For one video, the kernel's own output is the message.
            return [self._as_sent(output).transpose(0, 1).contiguous().view(-1)]
        chunks = self.chunks(output, output.shape[2:3])
        return (self.pack([chunks], each.route) for each in outbound)

    def parts(self, message: Tensor, extents: tuple[Extent, ...]) -> list[Tensor]:
        """Return a view of each peer's (B, r, h, ...) in a message of one role, still encoded."""
        parts = zip(message.split_with_sizes(self.sizes(extents)), extents, strict=True)
        return [x.view(rows, self.batch, heads, self._width).transpose(0, 1) for x, (rows, heads) in parts]

    def unpack(self, message: Tensor, extent: Extent, roles: int) -> Sequence[Tensor]:
        """Return each role's (B, r, h, D), from a message in which peers sent consecutive rows of a tile."""
        rows, heads = extent
        data = message.view(rows, roles, self.batch, heads, self._width)
        if self.in_fp8:
            data = fp8.decoded(data, self.dtype)
        elif self._in_words:
            data = data.view(self.dtype)
        return data.transpose(0, 2).unbind(1)

    def unpack_into(
        self, output: Tensor, places: Sequence[tuple[slice, slice]], parts: Iterable[Tensor]
    ) -> Tensor:
        """Write `parts` at these rows and heads of `output`, which is contiguous."""

        def views(x: Tensor) -> list[Tensor]:
            x = x.view(_WORD) if self._in_words else x
            return [x[:, rows, heads] for rows, heads in places]

        if not self.in_fp8:
            return fill(output, views, parts)
        for view, part in zip(views(output), parts, strict=True):
            fp8.decode(part, view)
        return output

    def _as_sent(self, x: Tensor) -> Tensor:
        """Return (B, r, h, D) as what is copied, or encoded, into messages."""
        if not self._in_words:
            return x
        x = x.to(self.dtype)
        try:
            return x.view(_WORD)
        except RuntimeError:  # Its heads are not contiguous, or do not start at a word.
            return x.clone(memory_format=torch.contiguous_format).view(_WORD)


@lru_cache(maxsize=1024)
def _sizes(extents: tuple[Extent, ...], per_head: int) -> tuple[int, ...]:
    return tuple(rows * heads * per_head for rows, heads in extents)
