"""Ulysses sequence-parallel attention, for any number of tokens, heads and ranks.

Outside attention a rank holds all heads of its own tokens. An all-to-all gives it all tokens of its own
heads, and a second one returns the result. Both are sent in groups of heads, to overlap with attention.

Shapes:  B batch    H heads    D head size
         S all tokens, in rank order    s this rank's tokens    p those of one piece
         h the heads of one tile        r the query rows of one tile
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.attention import fp8
from wan_sp.sp_backend.attention.messages import Chunk, MessageFormat
from wan_sp.sp_backend.collectives import AsyncAllToAll
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import Tile, attention_stages, overlap, spans, split, within

Role = Literal["value", "key", "query"]
ROLES: tuple[Role, ...] = ("value", "key", "query")
Attend = Callable[[Tensor, Tensor, Tensor, Tile], Tensor]
"""Attention for one tile: queries (B, r, h, D), keys and values (B, S, h, D) -> (B, r, h, D)."""
AttentionStage = Sequence[Tile]
TokenRanges = Sequence[range]
"""Some of each rank's tokens."""

HEAD_GROUPS = 8
"""The most groups of heads into which the exchange is cut.

Only the first group's arrival and the last one's return are not hidden behind attention, so more groups hide
more. Past this many, the gain is small and the kernels get too small to fill a GPU.
"""
PIECES = 4
"""The first and the last exchange are cut into this many pieces of tokens, to overlap with projections."""
PIECE_TOKENS = 512
"""The fewest tokens for which a piece is worth a kernel and a message of its own."""


class Message(NamedTuple):
    """An exchange in flight, and the tile that it brings from each peer."""

    exchange: AsyncAllToAll
    tiles: Sequence[Tile]


PendingInputs = dict[tuple[Role, ...], list[Message]]
"""The inputs of one stage, by the roles that travel together: a message for each piece of the tokens."""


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
        most_pieces: int = PIECES,
    ) -> None:
        """Plan the exchange. `tokens` is how many each rank owns, which may be none.

        Query rows are assigned `row_multiple` at a time. If that is the number of frames, each rank gets the
        same heads however many frames there are. `key_tokens` is for keys that are other tokens than the
        queries. A caller that has all its queries at once gains nothing from more than one piece.
        """
        if in_fp8 and torch.is_grad_enabled():
            raise UnsupportedError("fp8_exchange has no gradient; use torch.no_grad(), or turn it off.")
        self._group = group
        self._in_fp8 = in_fp8
        self._owned = spans(tokens)
        self._owned_keys = self._owned if key_tokens is None else spans(key_tokens)
        is_alone = group.size == 1
        groups = 1 if is_alone else HEAD_GROUPS
        stages, self._prefetch_depth = attention_stages(
            heads, sum(tokens) // row_multiple, group.speeds, groups
        )
        self._stages = [
            [Tile(h, range(r.start * row_multiple, r.stop * row_multiple)) for h, r in x] for x in stages
        ]
        # With gradients there are no pieces, since each would get a gradient of the whole size.
        is_one_piece = is_alone or torch.is_grad_enabled()
        count = 1 if is_one_piece else max(1, min(most_pieces, max(tokens) // PIECE_TOKENS))
        self._pieces: list[TokenRanges] = list(zip(*(split(own, count) for own in self._owned), strict=True))
        in_use = {tile.heads for stage in self._stages for tile in stage if tile.heads}
        self._head_groups = sorted(in_use, key=lambda heads: heads.start)
        self._inputs: dict[Role, list[Chunk]] = {}
        self._first: PendingInputs = {}

    @property
    def pieces(self) -> list[slice]:
        """The pieces of this rank's tokens, as slices."""
        rank = self._group.rank
        return [within(piece[rank], self._owned[rank].start) for piece in self._pieces]

    def send_kv(self, role: Literal["value", "key"], x: Tensor) -> None:
        self._send(role, x, self._owned_keys)

    def send_queries(self, pieces: Iterable[Tensor]) -> None:
        """Send the queries, in pieces of (B, p, H, D). Each is on its way before the next is asked for."""
        for x, held in zip(pieces, self._pieces, strict=True):
            self._send("query", x, held)

    def attend(self, kernel: Attend) -> Iterator[Tensor]:
        """Run attention, and yield each piece (B, p, H, D) while the next ones arrive. Consume them all."""
        *earlier, last = self._stages
        results = self._results(kernel)
        leaving = deque(self._all_to_all_out(next(results), stage, self._owned) for stage in earlier)
        (result,) = results
        leaving.extend(self._all_to_all_out(result, last, held) for held in self._pieces)

        mine, (batch, _, _, size) = self._owned[self._group.rank], result.values.shape
        output = result.values.new_empty(batch, len(mine), self._head_groups[-1].stop, size)
        del result
        for piece, count in zip(self.pieces, chain([len(self._stages)], repeat(1)), strict=False):
            output = self._write_output([leaving.popleft() for _ in range(count)], output)
            yield output[:, piece]

    def _send(self, role: Role, x: Tensor, held: TokenRanges) -> None:
        if not self._inputs:
            self._format = MessageFormat(len(x), x.shape[3], x.dtype, self._in_fp8)
        chunks = self._format.chunks(x, held[self._group.rank], self._head_groups)
        self._inputs.setdefault(role, []).extend(chunks)
        self._first.setdefault((role,), []).append(self._all_to_all_in({role: chunks}, self._stages[0], held))

    def _results(self, kernel: Attend) -> Iterator[Chunk]:
        """Yield the attention output of this rank's tile at each stage, prefetching later stages' inputs."""
        unsent, arriving = deque(self._stages[1:]), deque([self._first])
        self._first = {}
        for tile in (stage[self._group.rank] for stage in self._stages):
            while unsent and len(arriving) <= self._prefetch_depth:
                arriving.append(self._start_stage(unsent.popleft()))
            if not unsent:
                self._inputs = {}
            value, key, query = map(self._receive(arriving.popleft()).pop, ROLES)
            # With no work, the empty sum still keeps this rank in the backward of all three.
            result = kernel(query, key, value, tile) if query.numel() else query + key + value
            del value, key, query
            result = result.to(self._format.dtype)
            yield Chunk(tile, result, fp8.scales_of(result) if self._in_fp8 else None)

    def _start_stage(self, stage: AttentionStage) -> PendingInputs:
        """Send a stage's inputs as one message, or two where a rank needs fewer queries than keys."""
        is_whole = all(len(rows) in (0, self._owned[-1].stop) for _, rows in stage)
        messages = {ROLES[:2]: self._owned_keys, ROLES[2:]: self._owned}
        if is_whole and self._owned_keys == self._owned:
            messages = {ROLES: self._owned}
        return {
            roles: [self._all_to_all_in({role: self._inputs[role] for role in roles}, stage, held)]
            for roles, held in messages.items()
        }

    def _all_to_all_in(
        self, chunks: Mapping[Role, Sequence[Chunk]], stage: AttentionStage, held: TokenRanges
    ) -> Message:
        """Start the all-to-all that gives each rank its tile's queries, and its heads' keys and values."""
        if "query" not in chunks:
            stage = [Tile(heads, range(self._owned_keys[-1].stop) if rows else rows) for heads, rows in stage]
        sent = [_part(tile, held[self._group.rank]) for tile in stage]
        received = [_part(stage[self._group.rank], theirs) for theirs in held]
        return self._post(self._format.pack(list(chunks.values()), sent), sent, received, len(chunks))

    def _receive(self, arriving: PendingInputs) -> dict[Role, Tensor]:
        tensors: dict[Role, Tensor] = {}
        for roles, pieces in arriving.items():
            by_piece = [exchange.wait() for exchange, _ in pieces]
            if len(pieces) > 1:  # Each holds some rows of every rank. Put them in the ranks' order.
                parts = (x.split(self._format.sizes(m.tiles)) for x, m in zip(by_piece, pieces, strict=True))
                by_piece = [part for of_rank in zip(*parts, strict=True) for part in of_rank]
            rows = sum(len(tile.rows) for piece in pieces for tile in piece.tiles)
            whole = Tile(pieces[0].tiles[0].heads, range(rows))
            tensors.update(zip(roles, self._format.unpack(join(by_piece, 0), whole, len(roles)), strict=True))
        return tensors

    def _all_to_all_out(self, result: Chunk, stage: AttentionStage, held: TokenRanges) -> Message:
        """Start the all-to-all that returns a stage's output to the ranks that own its tokens."""
        sent = [_part(result.tile, theirs) for theirs in held]
        received = [_part(tile, held[self._group.rank]) for tile in stage]
        if self._in_fp8 or held != self._owned:
            return self._post(self._format.pack([[result]], sent), sent, received)
        # Its rows are in the ranks' order. For one video, the kernel's own output is the message.
        return self._post(result.values.transpose(0, 1).contiguous().view(-1), sent, received)

    def _post(self, send: Tensor, sent: AttentionStage, received: AttentionStage, roles: int = 1) -> Message:
        send_sizes, receive_sizes = (self._format.sizes(tiles, roles) for tiles in (sent, received))
        return Message(AsyncAllToAll(send, send_sizes, receive_sizes, self._group), received)

    def _write_output(self, messages: Sequence[Message], output: Tensor) -> Tensor:
        """Write returned tiles into `output`, each as soon as it is here."""
        first = self._owned[self._group.rank].start
        places = [(within(rows, first), within(heads)) for each in messages for heads, rows in each.tiles]
        parts = (part for exchange, tiles in messages for part in self._format.parts(exchange.wait(), tiles))
        return self._format.unpack_into(output, places, parts)


def join(pieces: Sequence[Tensor], dim: int = 1) -> Tensor:
    """`torch.cat`, with no copy of a lone piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


def _part(tile: Tile, tokens: range) -> Tile:
    """The rows of a tile that lie in `tokens`."""
    return Tile(tile.heads, overlap(tile.rows, tokens))
