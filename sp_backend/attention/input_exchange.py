"""Send self-attention's input to the other ranks, which project its keys and values themselves.

Each rank then attends from its own queries to all the keys, and nothing has to return.

Shapes:  B batch    C width    S all tokens, in rank order    s this rank's tokens    p those of one piece
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from wan_sp.sp_backend.attention.ulysses import PIECE_TOKENS
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import spans, split, within


class InputExchange:
    """An all-gather of (B, s, C) in flight, in pieces of each rank's tokens. It has no backward."""

    def __init__(self, x: Tensor, tokens: Sequence[int], group: Group, max_pieces: int = 1) -> None:
        """Start it. `tokens` is how many each rank owns, which is at least one."""
        owned, count = spans(tokens), max(1, min(max_pieces, min(tokens) // PIECE_TOKENS))
        # Tokens come first, so that each piece is contiguous.
        self._whole = x.new_empty(sum(tokens), len(x), x.shape[2])
        self._owned, self._own = owned, within(owned[group.rank])
        self._whole[self._own] = x.transpose(0, 1)
        self._arriving = []
        for piece in zip(*(split(own, count) for own in owned), strict=True):
            flats = {peer: self._whole[within(rows)].view(-1) for peer, rows in enumerate(piece)}
            own = flats.pop(group.rank)
            transfer = group.start_send_recv(dict.fromkeys(flats, own), flats)
            self._arriving.append((transfer, [piece[peer] for peer in flats]))

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield the others' pieces (B, p, C) as they arrive, with their places in S. Consume them all."""
        while self._arriving:
            transfer, of_peers = self._arriving.pop(0)
            transfer.wait()
            for rows in map(within, of_peers):
                yield rows, self._whole[rows].transpose(0, 1)

    def shares(self) -> Iterator[tuple[slice, Tensor]]:
        """Wait, and yield each other rank's tokens as one piece."""
        self.wait()
        for rows in map(within, self._owned):
            if rows != self._own:
                yield rows, self._whole[rows].transpose(0, 1)

    def wait(self) -> None:
        for _ in self.pieces():
            pass
