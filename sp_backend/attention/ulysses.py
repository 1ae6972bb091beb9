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
    Each later group of heads travels as one message. So does the first, unless `is_pipelined`.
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
        is_pipelined: bool = True,
    ) -> None:
        """Look up the plan. `tokens` is how many each rank owns, which may be none.

        Query rows are assigned `row_multiple` at a time. If that is the number of frames, each rank gets the
        same heads however many frames there are. `key_tokens` is for keys that are other tokens than the
        queries. A caller that has all three inputs at once gains nothing from pieces: it is not pipelined.
        """
        if in_fp8 and torch.is_grad_enabled():
            raise UnsupportedError("fp8_exchange has no gradient; use torch.no_grad(), or turn it off.")
        # With gradients there are no pieces, since each would get a gradient of the whole size.
        most = 0 if group.size == 1 or torch.is_grad_enabled() else max(tokens) // PIECE_TOKENS
        pieces = max(1, min(PIECES, most)) if is_pipelined else 1
        own_rows_last = group.size == 2 and row_multiple == 1 and most > 0
        counts = tuple(tokens), tuple(tokens if key_tokens is None else key_tokens)
        self._plan = plan_exchange(
            heads, *counts, tuple(group.speeds), group.rank, row_multiple, pieces, is_pipelined, own_rows_last
        )
        self._group, self._in_fp8, self._is_pipelined = group, in_fp8, is_pipelined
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
        plan, results, returning = self._plan, self._results(kernel), deque[Returning]()
        for stage in plan.stages:
            returning.extend(self._start_output(next(results), stage.outbound))
        kept = list(results)

        shape = self._format.batch, *plan.output, self._format.head_size
        output = torch.empty(shape, dtype=self._format.dtype, device=self._device)
        if plan.kept:
            rows, heads = plan.kept
            output[:, rows, heads] = kept.pop()
        for piece, count in zip(plan.pieces, chain([len(plan.stages)], repeat(1)), strict=False):
            output = self._write_output([returning.popleft() for _ in range(count)], output)
            yield output[:, piece]

    def _send(self, role: Role, pieces: Iterable[Tensor]) -> None:
        """Keep a role's chunks for the stages. If pipelined, start to send those of the first."""
        inbound = self._plan.stages[0].inbound[ROLES.index(role)] if self._is_pipelined else None
        exchanges = []
        for index, x in enumerate(pieces):
            if not self._inputs:
                self._format, self._device = MessageFormat(x, self._in_fp8), x.device
            self._inputs.setdefault(role, []).extend(self._format.chunks(x, self._plan.head_groups))
            if inbound:
                exchanges.append(self._start_input(inbound.roles, inbound.routes[index]))
        if inbound:
            self._first.append((inbound, exchanges))

    def _results(self, kernel: Attend) -> Iterator[Tensor]:
        """Yield the output of each call of the kernel, prefetching later stages' inputs."""
        arriving = deque([self._first] if self._is_pipelined else [])
        unsent, self._first = deque(self._plan.stages[len(arriving) :]), []
        for stage in self._plan.stages:
            while unsent and len(arriving) <= self._plan.prefetch_depth:
                arriving.append(self._start_stage(unsent.popleft()))
            if not unsent:
                self._inputs = {}
            inputs = self._receive(arriving.popleft())
            for call in stage.calls[:-1]:
                yield self._call(kernel, inputs, *call)
            result = self._call(kernel, inputs, *stage.calls[-1])
            del inputs
            yield result

    def _call(self, kernel: Attend, inputs: dict[Role, Tensor], tile: Tile, rows: slice) -> Tensor:
        query, key, value = inputs["query"], inputs["key"], inputs["value"]
        if len(tile.rows) < query.shape[1]:
            query = query[:, rows]
        if not query.numel():  # The empty sum still keeps this rank in the backward of all three.
            return query + key[:, :0] + value[:, :0]
        return kernel(query, key, value, tile).to(self._format.dtype)

    def _start_stage(self, stage: Stage) -> Arriving:
        return [(inbound, [self._start_input(inbound.roles, *inbound.routes)]) for inbound in stage.inbound]

    def _start_input(self, roles: Sequence[Role], route: Route) -> AsyncAllToAll:
        return self._post(self._format.pack([self._inputs[role] for role in roles], route), route, len(roles))

    def _receive(self, arriving: Arriving) -> dict[Role, Tensor]:
        """Wait for a stage's inputs, and return them by role."""
        tensors: dict[Role, Tensor] = {}
        for (roles, routes, extent), exchanges in arriving:
            if len(exchanges) == 1:
                message = exchanges[0].wait()
            else:  # Each holds some rows of every rank. Put them in the ranks' order.
                sizes = (self._format.sizes(route.received) for route in routes)
                parts = [x.wait().split_with_sizes(each) for x, each in zip(exchanges, sizes, strict=True)]
                message = torch.cat([part for of_rank in zip(*parts, strict=True) for part in of_rank])
            tensors.update(zip(roles, self._format.unpack(message, extent, len(roles)), strict=True))
        return tensors

    def _start_output(self, result: Tensor, outbound: Sequence[Outbound]) -> list[Returning]:
        """Start the all-to-alls that return a tile's output to the ranks that own its tokens."""
        messages = self._format.pack_output(result, outbound)
        return [(x, self._post(message, x.route)) for x, message in zip(outbound, messages, strict=True)]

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
