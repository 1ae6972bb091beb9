"""The KV cache of earlier frames. Each rank keeps that of its own heads, so it is never sent.

Shapes:  B batch    S the tokens of a forward    h the heads of one tile    D head size
"""

from collections.abc import Hashable, Sequence

from torch import Tensor

from wan_sp.sp_backend.attention.token_order import TokenOrder, frame_permutation


class KeyValueCache:
    """Holds the keys and values of a video's first `sink` and last `window` frames, allocated once.

    Every forward writes its frames, so what stays is from the last one: the clean pass. Keys are
    stored after RoPE, so their order does not matter, and the window can be a ring buffer.
    """

    def __init__(self, sink: int, window: int) -> None:
        self.sink, self.window = sink, window
        self._layers: dict[Hashable, dict[range, tuple[Tensor, Tensor]]] = {}

    def holds(self, layer: Hashable) -> bool:
        return layer in self._layers

    def write(
        self,
        layer: Hashable,
        heads: range,
        key: Tensor,
        value: Tensor,
        token_order: TokenOrder,
        frames: Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        """Store keys and values (B, S, h, D), and return all that the last of `frames` may attend to."""
        tiles = self._layers.setdefault(layer, {})
        if heads not in tiles:
            shape = (len(key), self.sink + self.window, token_order.frame_size, *key.shape[2:])
            tiles[heads] = key.new_empty(shape), value.new_empty(shape)
        for ring, new in zip(tiles[heads], (key, value), strict=True):
            by_frame = (
                frame_permutation(token_order, token_order.rows, new.device)
                .apply(new)
                .split(token_order.frame_size, dim=1)
            )
            for frame, x in zip(frames, by_frame, strict=True):
                ring[:, frame if frame < self.sink else self.sink + (frame - self.sink) % self.window] = x
        keys, values = (ring[:, : frames[-1] + 1].flatten(1, 2) for ring in tiles[heads])
        return keys, values
