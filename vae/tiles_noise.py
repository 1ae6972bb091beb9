"""Keep the ranks' random generators in step, so that each tile gets the noise that it would in one process.

A rank draws, and drops, the noise of the tiles that others run. What a tile of some shape draws is learnt
from the first that runs, so with a decoder that draws any, the first round with a new shape is run twice.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.patching import patch_attr

Draws = list[tuple[torch.Size, tuple[int, ...], torch.dtype, bool]]
"""For each tensor of normal noise: its shape, strides and dtype, and whether it is on the CPU."""


class Noise:
    """The global generators of one rank, and what one encoder or decoder is known to draw from them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._known: dict[torch.Size, Draws] = {}

    @property
    def _generators(self) -> list[torch.Generator]:
        on_gpu = [torch.cuda.default_generators[self._device.index]] if self._device.type == "cuda" else []
        return [torch.default_generator, *on_gpu]

    def state(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def restore(self, state: list[Tensor]) -> None:
        for generator, each in zip(self._generators, state, strict=True):
            generator.set_state(each)

    def digest(self) -> int:
        return zlib.crc32(torch.cat(self.state()).numpy().tobytes())

    @contextmanager
    def recording(self) -> Iterator[Draws]:
        """List what `torch.randn` and `torch.randn_like` draw from the global generators in the block."""
        draws: Draws = []

        def record(draw: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            x = draw(*args, **kwargs)
            if kwargs.get("generator") is None:
                draws.append((x.shape, x.stride(), x.dtype, x.is_cpu))
            return x

        with (
            patch_attr(torch, "randn", partial(record, torch.randn)),
            patch_attr(torch, "randn_like", partial(record, torch.randn_like)),
        ):
            yield draws

    def learn(self, draws_by_shape: Mapping[torch.Size, Draws]) -> None:
        self._known |= draws_by_shape

    def skip(self, tile_shape: torch.Size) -> None:
        """Advance the generators as a tile of this shape would."""
        for shape, strides, dtype, is_on_cpu in self._known.get(tile_shape, ()):
            torch.empty_strided(
                shape, strides, dtype=dtype, device=CPU if is_on_cpu else self._device
            ).normal_()
