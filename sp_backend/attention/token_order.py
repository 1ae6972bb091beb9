"""The order in which attention gets the tokens, when each rank owns a share of every frame."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.partition import overlap, spans, within


class TokenOrder(NamedTuple):
    """The tokens' order after the all-to-all: the first rank's, frame by frame, then the next rank's."""

    frames: int
    shares: tuple[int, ...]
    """Each rank's tokens in a frame."""

    @property
    def frame_size(self) -> int:
        return sum(self.shares)

    @property
    def rows(self) -> range:
        return range(self.frames * self.frame_size)


class FramePermutation(NamedTuple):
    """Sorts some rows of a `TokenOrder` by frame. Tensors have their tokens in dimension 1."""

    order: Tensor
    inverse: Tensor
    counts: tuple[int, ...]
    """How many of the rows each frame has."""

    def apply(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.order)

    def undo(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.inverse)


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def frame_permutation(token_order: TokenOrder, rows: range, device: torch.device) -> FramePermutation:
    each = torch.arange(token_order.frames, device="cpu")
    frames = torch.cat([each.repeat_interleave(share) for share in token_order.shares])[within(rows)]
    order = frames.argsort(stable=True)
    runs = spans(share for share in token_order.shares for _ in range(token_order.frames))
    counts = tuple(
        sum(len(overlap(x, rows)) for x in runs[frame :: token_order.frames])
        for frame in range(token_order.frames)
    )
    return FramePermutation(order.to(device), order.argsort().to(device), counts)
