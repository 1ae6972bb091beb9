"""What steps work on: the activation that passes through them, and what a rank keeps for a whole clip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from wan_sp.ops.norm_silu import add_norm_silu
from wan_sp.sp_backend.causal_conv import CausalCache
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import within


def frames_of(latents: range, rate: int) -> range:
    """Return the frames that `latents` cover at `rate` frames each. The first latent covers only one."""
    start, stop = (max(0, (latent - 1) * rate + 1) for latent in (latents.start, latents.stop))
    return range(start, stop)


def empty_video(like: Tensor, frames: int, rows: int, columns: int) -> Tensor:
    """Return a channels-last video with the batch size, channels, dtype and device of `like`."""
    return like.new_empty(len(like), frames, rows, columns, like.shape[1]).movedim(-1, 1)


def rows_of(x: Tensor, held: range, wanted: range) -> Tensor:
    """Return a view of the rows `wanted` of `x`, which has the rows `held`."""
    return x if held == wanted else x[:, :, :, within(wanted, held.start)]


@dataclass
class Activation:
    """Some rows of some frames, between two steps. Their value is `x + bias + residual`.

    That sum is put off until the next step copies its input anyway. Steps change this object in place, so
    that each tensor is freed as soon as it has been read.
    """

    x: Tensor
    rows: range
    rate: int
    """Frames for each latent frame."""
    bias: Tensor | None = None
    residual: Tensor | None = None
    forks: list[tuple[Tensor, range]] = field(default_factory=list)
    """The inputs of the shortcuts that are open, with their rows."""
    is_forked: bool = False
    """Whether `x` is among them, and so must be left holding the sum."""

    def set(self, x: Tensor, rows: range, bias: Tensor | None = None) -> None:
        self.x, self.rows, self.bias, self.residual, self.is_forked = x, rows, bias, None, False

    def crop(self, rows: range) -> None:
        self.x = rows_of(self.x, self.rows, rows)
        if self.residual is not None:
            self.residual = rows_of(self.residual, self.rows, rows)
        self.rows = rows

    def move_to(self, out: Tensor, gamma: Tensor | None = None) -> None:
        """Write the value to `out`, through a norm and SiLU if there is a `gamma`, and go on from there."""
        add_norm_silu(self.x, self.bias, self.residual, gamma, out, keep_sum=self.is_forked)
        self.set(out, self.rows)

    def value(self) -> Tensor:
        """Carry out the sum, in place."""
        if self.bias is not None or self.residual is not None:
            add_norm_silu(self.x, self.bias, self.residual, None, self.x, keep_sum=False)
            self.bias = self.residual = None
        return self.x


class ClipState:
    """One rank's weights and convolution caches for a clip, and where in the clip the current round lies."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.time_group = Group(device)
        """The ranks that exchange caches: this one alone, unless the split is "cache"."""
        self.latents: Sequence[range] = ()
        """Those of each of these ranks, counted from what they take for the start of the clip."""
        self.is_image = False
        """Whether the clip is known to have one frame, and so needs no caches."""
        self._device, self._dtype = device, dtype
        self._weights: dict[tuple[int, object], Tensor] = {}
        self._caches: dict[object, CausalCache] = {}

    @property
    def is_first(self) -> bool:
        """Whether this rank's shard opens the clip."""
        return self.latents[self.time_group.rank].start == 0

    def frames(self, rate: int) -> list[range]:
        """Return each rank's frames in this round."""
        return [frames_of(latents, rate) for latents in self.latents]

    def cast(self, source: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a layer's weight as a kernel needs it. The layer's own is left alone."""
        return convert(source.to(self._device)).to(self._dtype)

    def weight(self, source: Tensor, convert: Callable[[Tensor], Tensor] = torch.flatten) -> Tensor:
        """The same, made once for the clip."""
        key = id(source), convert
        if key not in self._weights:
            self._weights[key] = self.cast(source, convert)
        return self._weights[key]

    def cache(self, step: object, context: int, stride: int) -> CausalCache:
        return self._caches.setdefault(step, CausalCache(context, stride))
