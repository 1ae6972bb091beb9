"""Run ComfyUI's own loops over a VAE's tiles, with the work on each tile taken out of them.

A loop runs twice. The first time it gets placeholders, which shows its tiles and the shape of its result. The
second time it gets the tiles' results, and blends them.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn

import comfy.model_management as management
import comfy.utils
import torch
from torch import Tensor

from wan_sp.nodes.comfy.objects import VAE
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.vae.tiles import Tile

_META = torch.device("meta")
_FREE_BYTES = 2**29
"""What a loop is told is free. Some batch their tiles by that, and all ranks must list the same ones."""
_output_device: ContextVar[torch.device | None] = ContextVar("output_device", default=None)
"""Set while this thread is in a loop, and not in the work on a tile."""


class _OwnTiler(NamedTuple):
    """A VAE's layers that cut their own tiles: the methods that take one, and whether every call is tiled."""

    encode: str
    decode: str
    always_tiles: bool
    moments: int
    """The channels of an encoded tile, for each of a latent's."""
    decoded_frames: Callable[[int], int]


_OWN_TILERS = {
    "MiniMaxH3VideoVAE": _OwnTiler("_encode_moments", "_decode_pixels", True, 2, lambda t: 4 * t),
    "VideoAutoencoderKLWrapper": _OwnTiler("encode", "decode_", False, 1, lambda t: 4 * t - 3),  # SeedVR2.
}
_FRAMES_PER_LATENT = 4


def _tiler_of(vae: VAE) -> _OwnTiler | None:
    tiler = _OWN_TILERS.get(type(vae.first_stage_model).__name__)
    return tiler if tiler and all(hasattr(vae.first_stage_model, name) for name in tiler[:2]) else None


def has_tiles(vae: VAE, method: str) -> bool:
    """Whether this method of a VAE cuts tiles that can be taken out."""
    if tiler := _tiler_of(vae):
        return tiler.always_tiles or method.endswith("_tiled")
    return method.endswith("_tiled") and not getattr(vae, "handles_tiling", False)


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Wrap the use of a `TileLoop`. A tile's result then stays on `device`, not in host memory."""
    free_memory = management.get_free_memory

    def free_bytes(*args: Any, **kwargs: Any) -> Any:
        return _FREE_BYTES if _output_device.get() else free_memory(*args, **kwargs)

    def raise_again(error: Exception) -> NoReturn:  # Short of memory, a loop would start over on other tiles.
        raise error

    with (
        patch_attr(management, "intermediate_device", lambda: _output_device.get() or device),
        patch_attr(management, "get_free_memory", free_bytes),
        patch_attr(management, "raise_non_oom", raise_again),
    ):
        yield


class TileLoop:
    """One call of a method of a VAE that `has_tiles`."""

    def __init__(self, vae: VAE, method: str, x: Tensor, arguments: Mapping[str, Any]) -> None:
        self._vae, self._encodes = vae, method.startswith("encode")
        self._call = partial(getattr(vae, method), x, **arguments)
        self.input_size = max(1, x.numel())
        self.tiles: list[Tile] = []
        self.result_like = self._run(self._note, _META)
        """A tensor on the meta device."""

    def blend(self, device: torch.device, results: Iterator[Tensor]) -> Tensor:
        """Return what the call would, blended on `device`, given the results of `tiles`."""
        return self._run(lambda *_: next(results), device)

    def _note(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """List a tile, and return a placeholder for its result."""
        self.tiles.append(Tile(function, x))
        if tiler := _tiler_of(self._vae):
            return x.new_zeros(self._result_shape(tiler, x.shape))
        return torch.empty([1] * x.ndim, device=_META)  # ComfyUI's common loop takes any size.

    def _result_shape(self, tiler: _OwnTiler, shape: Sequence[int]) -> list[int]:
        vae, (batch, _, frames, *sides) = self._vae, shape
        scale = vae.spacial_compression_decode()
        if not self._encodes:
            return [batch, vae.output_channels, tiler.decoded_frames(frames), *(x * scale for x in sides)]
        frames = math.ceil(frames / _FRAMES_PER_LATENT)
        return [batch, tiler.moments * vae.latent_channels, frames, *(x // scale for x in sides)]

    def _run(self, on_tile: Callable[..., Tensor], device: torch.device) -> Tensor:
        vae, common_loop = self._vae, comfy.utils.tiled_scale_multidim

        def loop(samples: Tensor, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Tensor:
            return common_loop(samples, partial(on_tile, function), *args, **kwargs)

        with ExitStack() as stack:
            stack.callback(_output_device.reset, _output_device.set(device))
            stack.enter_context(patch_attr(vae, "output_device", device))
            if tiler := _tiler_of(vae):
                model, name = vae.first_stage_model, tiler.encode if self._encodes else tiler.decode
                stack.enter_context(patch_attr(model, name, partial(on_tile, getattr(model, name))))
            else:
                stack.enter_context(patch_attr(comfy.utils, "tiled_scale_multidim", loop))
            return self._call()
