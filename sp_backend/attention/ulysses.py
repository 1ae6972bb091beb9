"""Ulysses sequence-parallel attention, for any number of tokens, heads and ranks.

Outside attention a rank holds all heads of its own tokens. An all-to-all gives it all tokens of its own
heads, and a second one returns the result. Both are sent in groups of heads, to overlap with attention.
`plan.py` says what goes where; this module moves the tensors.

Shapes:  B batch    H heads    D head size
         S all tokens, in rank order    s this rank's tokens    p those of one piece
         h the heads of one tile        r the query rows of one tile
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Literal

import torch
from torch import Tensor

from wan_sp.sp_backend.attention import fp8
from wan_sp.sp_backend.attention.messages import Chunk, MessageFormat
from wan_sp.sp_backend.attention.plan import ROLES, Inbound, Outbound, Role, Route, Stage, plan_exchange
from wan_sp.sp_backend.collectives import AsyncAllToAll
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import Tile

Attend = Callable[[Tensor, Tensor, Tensor, Tile], Tensor]
"""Attention for one tile: queries (B, r, h, D), keys and values (B, S, h, D) -> (B, r, h, D)."""
Arriving = list[tuple[Inbound, list[AsyncAllToAll]]]
"""The inputs of one stage in flight, with an exchange for each route."""
Returning = tuple[Outbound, AsyncAllToAll]

PIECES = 4
"""The first and the last exchange are cut into this many pieces of tokens, to overlap with projections."""
PIECE_TOKENS = 512
"""The fewest tokens for which a piece is worth a kernel and a message of its own."""


class Ulysses:
    """One attention from this rank's tokens to every rank's.

    Give it the values and the keys, (B, s, H, D), each as soon as it is projected: its first group
    of heads then travels while the next is being projected. The queries come last, so they are given
    piece by piece, and `attend` yields its result in the same pieces.
    Each later group of heads travels as one message.
    """

    def __init__(
        self,
        heads: int,
        tokens: Sequence[int],
        group: Group,
        in_fp8: bool = False,
        row_multiple: int = 1,
        *,
        key_tokens: Sequence[int] | None = None,
        max_pieces: int = PIECES,
    ) -> None:
        """Look up the plan. `tokens` is how many each rank owns, which may be none.

        Query rows are assigned `row_multiple` at a time. If that is the number of frames, each rank gets the
        same heads however many frames there are. `key_tokens` is for keys that are other tokens than the
        queries. A caller that has all its queries at once gains nothing from more than one piece.
        """
        if in_fp8 and torch.is_grad_enabled():
            raise UnsupportedError("fp8_exchange has no gradient; use torch.no_grad(), or turn it off.")
        # With gradients there are no pieces, since each would get a gradient of the whole size.
        is_one_piece = group.size == 1 or torch.is_grad_enabled()
        pieces = 1 if is_one_piece else max(1, min(max_pieces, max(tokens) // PIECE_TOKENS))
        keys = tokens if key_tokens is None else key_tokens
        self._plan = plan_exchange(
            heads, tuple(tokens), tuple(keys), tuple(group.speeds), group.rank, row_multiple, pieces
        )
        self._group, self._in_fp8 = group, in_fp8
        self._inputs: dict[Role, list[Chunk]] = {}
        self._first: Arriving = []

    @property
    def pieces(self) -> Sequence[slice]:
        """The pieces of this rank's tokens, as slices."""
        return self._plan.pieces

    def send_kv(self, role: Literal["value", "key"], x: Tensor) -> None:
        self._send(role, [x])

    def send_queries(self, pieces: Iterable[Tensor]) -> None:
        """Send the queries, in pieces of (B, p, H, D). Each is on its way before the next is asked for."""
        self._send("query", pieces)

    def attend(self, kernel: Attend) -> Iterator[Tensor]:
        """Run attention, and yield each piece (B, p, H, D) while the next ones arrive. Consume them all."""
        *earlier, last = self._plan.stages
        results = self._results(kernel)
        returning = deque(self._start_output(next(results), *stage.outbound) for stage in earlier)
        (result,) = results
        returning.extend(self._start_output(result, outbound) for outbound in last.outbound)

        output = result.values.new_empty(self._format.batch, *self._plan.output, result.values.shape[3])
        del result
        for piece, count in zip(self.pieces, chain([len(self._plan.stages)], repeat(1)), strict=False):
            output = self._write_output([returning.popleft() for _ in range(count)], output)
            yield output[:, piece]

    def _send(self, role: Role, pieces: Iterable[Tensor]) -> None:
        """Keep a role's chunks for the later stages, and start to send those of the first."""
        inbound, exchanges = self._plan.stages[0].inbound[ROLES.index(role)], []
        for x, route in zip(pieces, inbound.routes, strict=True):
            if not self._inputs:
                self._format = MessageFormat(len(x), x.shape[3], x.dtype, self._in_fp8)
            self._inputs.setdefault(role, []).extend(self._format.chunks(x, self._plan.head_groups))
            exchanges.append(self._start_input(inbound.roles, route))
        self._first.append((inbound, exchanges))

    def _results(self, kernel: Attend) -> Iterator[Chunk]:
        """Yield the attention output of this rank's tile at each stage, prefetching later stages' inputs."""
        unsent, arriving = deque(self._plan.stages[1:]), deque([self._first])
        self._first = []
        for stage in self._plan.stages:
            while unsent and len(arriving) <= self._plan.prefetch_depth:
                arriving.append(self._start_stage(unsent.popleft()))
            if not unsent:
                self._inputs = {}
            value, key, query = map(self._receive(arriving.popleft()).pop, ROLES)
            # With no work, the empty sum still keeps this rank in the backward of all three.
            result = kernel(query, key, value, stage.tile) if query.numel() else query + key + value
            del value, key, query
            result = result.to(self._format.dtype)
            yield Chunk(result, fp8.scales_of(result) if self._in_fp8 else None)

    def _start_stage(self, stage: Stage) -> Arriving:
        return [(inbound, [self._start_input(inbound.roles, *inbound.routes)]) for inbound in stage.inbound]

    def _start_input(self, roles: Sequence[Role], route: Route) -> AsyncAllToAll:
        return self._post(self._format.pack([self._inputs[role] for role in roles], route), route, len(roles))

    def _receive(self, arriving: Arriving) -> dict[Role, Tensor]:
        tensors: dict[Role, Tensor] = {}
        for (roles, routes, extent), exchanges in arriving:
            pieces = [exchange.wait() for exchange in exchanges]
            if len(pieces) > 1:  # Each holds some rows of every rank. Put them in the ranks' order.
                parts = (x.split(self._format.sizes(r.received)) for x, r in zip(pieces, routes, strict=True))
                pieces = [part for of_rank in zip(*parts, strict=True) for part in of_rank]
            tensors.update(zip(roles, self._format.unpack(join(pieces, 0), extent, len(roles)), strict=True))
        return tensors

    def _start_output(self, result: Chunk, outbound: Outbound) -> Returning:
        """Start the all-to-all that returns a tile's output to the ranks that own its tokens."""
        if outbound.is_whole and not self._in_fp8:
            # Its rows are in the ranks' order. For one video, the kernel's own output is the message.
            message = result.values.transpose(0, 1).contiguous().view(-1)
        else:
            message = self._format.pack([[result]], outbound.route)
        return outbound, self._post(message, outbound.route)

    def _post(self, message: Tensor, route: Route, roles: int = 1) -> AsyncAllToAll:
        sizes = self._format.sizes
        return AsyncAllToAll(message, sizes(route.sent, roles), sizes(route.received, roles), self._group)

    def _write_output(self, returning: Sequence[Returning], output: Tensor) -> Tensor:
        """Write returned tiles into `output`, each as soon as it is here."""
        places = [place for outbound, _ in returning for place in outbound.places]
        parts = (self._format.parts(exchange.wait(), x.route.received) for x, exchange in returning)
        return self._format.unpack_into(output, places, chain.from_iterable(parts))


def join(pieces: Sequence[Tensor], dim: int = 1) -> Tensor:
    """`torch.cat`, with no copy of a lone piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)
