"""Lay a block's weights out as flat bytes, so that every dtype and quantized format travels alike."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.partition import spans

_ALIGNMENT = 256  # Of each tensor, as a GPU's allocator would give it.


class Weight(NamedTuple):
    source: Tensor
    """The values, most often in a mapped file."""
    dtype: torch.dtype
    """The dtype in which it is used."""

    @property
    def size(self) -> int:
        return self.source.numel() * self.dtype.itemsize

    def empty_on(self, device: torch.device | str) -> Tensor:
        return torch.empty(self.source.shape, dtype=self.dtype, device=device)


BlockWeights = Sequence[Weight]


def size_of(block: BlockWeights) -> int:
    return sum(map(len, places_of(block)))


def places_of(block: BlockWeights) -> tuple[range, ...]:
    return spans(-(-weight.size // _ALIGNMENT) * _ALIGNMENT for weight in block)


def views_of(block: BlockWeights, flat: Tensor) -> list[Tensor]:
    return [
        flat[place.start : place.start + weight.size].view(weight.dtype).view(weight.source.shape)
        for weight, place in zip(block, places_of(block), strict=True)
    ]
