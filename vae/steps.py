"""The steps of Wan's encoder and decoder: what each computes, and which rows of its input it needs.

A step is given the rows that `source_rows` asks for, and makes at least the rows that it is asked for.
Activations are channels-last, the layout that convolution kernels work in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from wan_sp.ops import norm_silu
from wan_sp.ops.fused import rms_norm
from wan_sp.sp_backend.partition import overlap
from wan_sp.vae.state import Activation, ClipState, empty_video, rows_of

MAX_KEPT_WEIGHT = 2**22
"""A larger 3D filter is made channels-last anew in each round: copies of Wan 2.2's would take 1 GB."""


class Step:
    zoom: ClassVar[float] = 1
    """Rows of output for each row of input, and columns likewise."""
    pace: ClassVar[float] = 1
    """Frames of output for each frame of input."""

    @property
    def context(self) -> int:
        """How many earlier frames of its input it sees."""
        return 0

    def source_rows(self, rows: range, height: int) -> range:
        """Return the rows that these rows of its output depend on, in an input of this height."""
        return rows

    def products(self, pixels: int) -> float:
        """Return the multiplications for each pixel of output, in a frame of this many."""
        return 0

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Filter(Step):
    """A step that is built around one convolution."""

    weight: Tensor
    bias: Tensor

    def products(self, pixels: int) -> float:
        return self.weight.numel()

    def _convolve(
        self, convolve: Callable[[Tensor | None], Tensor], x: Tensor, clip: ClipState
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result, and the bias if that is left for the fused kernel to add."""
        bias = clip.weight(self.bias)
        return (convolve(None), bias) if norm_silu.kernel_for(x) else (convolve(bias), None)


@dataclass(frozen=True, eq=False)
class Conv(Filter):
    """A causal 3D convolution. With a `gamma`, an RMS norm and SiLU come first."""

    gamma: Tensor | None = None
    stride: ClassVar[int] = 1
    """Along time."""

    @property
    def context(self) -> int:
        return self.weight.shape[2] - 1

    def source_rows(self, rows: range, height: int) -> range:
        halo = self.weight.shape[3] // 2
        return overlap(range(rows.start - halo, rows.stop + halo), range(height))

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        self._run(a, rows, clip, clip.frames(a.rate))

    def _run(self, a: Activation, rows: range, clip: ClipState, owned: Sequence[range]) -> None:
        """Convolve `a`, given each rank's frames."""
        window, halo = self._window(a, clip, owned), self.weight.shape[3] // 2
        # Only a band at the frame's edge is padded. If that pads its other side too, the row is cropped.
        cut = halo if len(a.rows) == len(rows) + 2 * halo else 0
        padding = halo - cut, self.weight.shape[4] // 2

        def convolve(bias: Tensor | None) -> Tensor:
            if clip.is_image or owned[clip.time_group.rank] == range(1):  # Before it there are only zeros.
                weight = clip.cast(self.weight, _last_tap)
                return _by_frame(F.conv2d, window[:, :, -1:], weight, bias, 1, padding)
            lay_out = clip.weight if self.weight.numel() <= MAX_KEPT_WEIGHT else clip.cast
            weight = lay_out(self.weight, _channels_last)
            return _channels_last(F.conv3d(window, weight, bias, (self.stride, 1, 1), (0, *padding)))

        if window.shape[2] > self.context or clip.is_image:
            x, bias = self._convolve(convolve, window, clip)
            a.set(x, range(a.rows.start + cut, a.rows.stop - cut), bias)

    def _window(self, a: Activation, clip: ClipState, owned: Sequence[range]) -> Tensor:
        """Move `a` to a buffer, behind the frames that come before it."""
        context = 0 if clip.is_image else self.context
        frames, *size = a.x.shape[2:]
        padded = empty_video(a.x, context + frames, *size)
        a.move_to(padded[:, :, context:], None if self.gamma is None else clip.weight(self.gamma))
        if not context:
            return padded
        if owned[0].start == 0:
            padded[:, :, :context].zero_()
        return clip.cache(self, context, self.stride).fill(padded, owned, clip.time_group)


class DoubleFrames(Conv):
    """Each frame becomes two, from the two halves of a convolution's channels. The clip's first stays one."""

    pace = 2

    def products(self, pixels: int) -> float:
        return self.weight.numel() / 2

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        # To the convolution, the clip begins at its second frame.
        owned = [range(max(0, x.start - 1), max(0, x.stop - 1)) for x in clip.frames(a.rate)]
        a.rate *= 2
        if clip.is_image:
            return
        first, frames = int(clip.is_first), len(owned[clip.time_group.rank])
        doubled = empty_video(a.x, first + 2 * frames, *a.x.shape[3:])
        if first:
            doubled[:, :, :1] = a.value()[:, :, :1]
            a.set(a.x[:, :, 1:], rows)
        self._run(a, rows, clip, owned)
        if frames:
            pairs = a.value().unflatten(1, (2, -1)).movedim(1, 3)
            doubled[:, :, first:].unflatten(2, (frames, 2)).copy_(pairs)
        a.set(doubled, rows)


class HalveFrames(Conv):
    """Every second frame is convolved with the two before it. The clip's first passes as it is."""

    pace = 1 / 2
    stride = 2

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        if not clip.is_image:
            first = a.value()[:, :, :1] if clip.is_first else None
            super().run(a, rows, clip)
            if first is not None:
                a.value()[:, :, :1] = first
        a.rate //= 2


class Upsample(Filter):
    """Nearest upsampling and a 3x3 convolution, as one transposed convolution: four products for nine."""

    zoom = 2

    def source_rows(self, rows: range, height: int) -> range:
        return overlap(range((rows.start - 1) // 2, rows.stop // 2 + 1), range(height))

    def products(self, pixels: int) -> float:
        return self.weight.numel() * 4 / 9

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        if a.bias is not None or a.residual is not None:
            a.move_to(empty_video(a.x, *a.x.shape[2:]))  # It may be cropped, which a convolution would copy.
        weight = clip.weight(self.weight, _with_upsampling)
        x, bias = self._convolve(lambda b: _by_frame(F.conv_transpose2d, a.x, weight, b, 2, 1), a.x, clip)
        a.set(x, range(2 * a.rows.start, 2 * a.rows.stop), bias)


class Downsample(Filter):
    """A 3x3 convolution of stride 2, padded only below and on the right."""

    zoom = 1 / 2

    def source_rows(self, rows: range, height: int) -> range:
        return range(2 * rows.start, min(2 * rows.stop + 1, height))

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        frames, height, width = a.x.shape[2:]
        padded = empty_video(a.x, frames, 2 * len(rows) + 1, width | 1)
        padded[:, :, :, height:].zero_()
        padded[..., width:].zero_()
        a.move_to(padded[..., :height, :width])
        weight = clip.weight(self.weight, _channels_last)
        x, bias = self._convolve(lambda b: _by_frame(F.conv2d, padded, weight, b, 2), padded, clip)
        a.set(x, rows, bias)


@dataclass(frozen=True, eq=False)
class Attention(Step):
    """Self-attention within each frame, with one head and a residual. A band's queries see every key."""

    gamma: Tensor
    to_qkv: Filter
    to_out: Filter

    def source_rows(self, rows: range, height: int) -> range:
        return range(height)

    def products(self, pixels: int) -> float:
        return 2 * len(self.gamma) * (2 * len(self.gamma) + pixels)

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        x, channels = a.value(), len(self.gamma)
        normed = rms_norm(x.movedim(1, -1), clip.weight(self.gamma), norm_silu.MIN_NORM**2 / channels)
        query, key, value = _pointwise(self.to_qkv, normed, clip).flatten(0, 1)[:, None].chunk(3, dim=-1)
        query = query[:, :, rows.start : rows.stop]
        mixed = F.scaled_dot_product_attention(query.flatten(2, 3), key.flatten(2, 3), value.flatten(2, 3))
        mixed = mixed.reshape(len(x), x.shape[2], len(rows), -1, channels)
        residual = rows_of(x, a.rows, rows)
        a.set(_pointwise(self.to_out, mixed, clip).movedim(-1, 1), rows)
        a.residual = residual


class Fork(Step):
    """Opens a shortcut, which the matching `Join` closes."""

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        a.forks.append((a.x, a.rows))
        a.is_forked = True


class Join(Step):
    """Adds the input of the latest `Fork`. Subclasses transform it first."""

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        if a.residual is not None:
            a.value()
        a.residual = self._shortcut(*a.forks.pop(), rows, clip)

    def _shortcut(self, x: Tensor, held: range, rows: range, clip: ClipState) -> Tensor:
        return rows_of(x, held, rows)


@dataclass(frozen=True, eq=False)
class JoinProjected(Join):
    """Through a 1x1x1 convolution."""

    projection: Filter

    def products(self, pixels: int) -> float:
        return self.projection.products(pixels)

    def _shortcut(self, x: Tensor, held: range, rows: range, clip: ClipState) -> Tensor:
        return _pointwise(self.projection, rows_of(x, held, rows).movedim(1, -1), clip).movedim(-1, 1)


@dataclass(frozen=True, eq=False)
class JoinAveraged(Join):
    """Wan 2.2's encoder: cells of `depth` x `side` x `side` go into the channels, whose runs are averaged."""

    channels: int
    depth: int
    side: int

    def _shortcut(self, x: Tensor, held: range, rows: range, clip: ClipState) -> Tensor:
        x = rows_of(x, held, range(self.side * rows.start, self.side * rows.stop))
        if missing := -x.shape[2] % self.depth:
            x = F.pad(x, (0, 0, 0, 0, missing, 0))
        cells = x.unflatten(4, (-1, self.side)).unflatten(3, (-1, self.side)).unflatten(2, (-1, self.depth))
        runs = cells.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4).unflatten(4, (self.channels, -1))
        return runs.mean(dim=-1).movedim(-1, 1).contiguous(memory_format=torch.channels_last_3d)


@dataclass(frozen=True, eq=False)
class JoinRepeated(Join):
    """Wan 2.2's decoder: channels are repeated, and spread over cells of `depth` x `side` x `side`."""

    channels: int
    depth: int
    side: int

    def _shortcut(self, x: Tensor, held: range, rows: range, clip: ClipState) -> Tensor:
        source = range(rows.start // self.side, -(-rows.stop // self.side))
        x, cell = rows_of(x, held, source), (self.depth, self.side, self.side)
        batch, channels, frames, height, width = x.shape
        repeated = x[:, :, None].expand(
            -1, -1, self.channels * self.depth * self.side**2 // channels, -1, -1, -1
        )
        cells = repeated.reshape(batch, self.channels, *cell, frames, height, width)
        spread = empty_video(cells, frames * self.depth, height * self.side, width * self.side)
        places = spread.view(batch, self.channels, frames, self.depth, height, self.side, width, self.side)
        places.copy_(cells.permute(0, 1, 5, 2, 6, 3, 7, 4))
        spread = spread[:, :, self.depth - 1 :] if clip.is_first else spread
        return rows_of(spread, range(self.side * source.start, self.side * source.stop), rows)


@dataclass(frozen=True, eq=False)
class Patchify(Step):
    """Folds each square patch of pixels into the channels, column by column."""

    side: int

    @property
    def zoom(self) -> float:  # type: ignore[override]
        return 1 / self.side

    def source_rows(self, rows: range, height: int) -> range:
        return range(self.side * rows.start, self.side * rows.stop)

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        patches = a.value().unflatten(4, (-1, self.side)).unflatten(3, (-1, self.side))
        a.set(patches.permute(0, 2, 3, 5, 1, 6, 4).flatten(4).movedim(-1, 1), rows)


@dataclass(frozen=True, eq=False)
class Unpatchify(Step):
    side: int

    @property
    def zoom(self) -> float:  # type: ignore[override]
        return self.side

    def source_rows(self, rows: range, height: int) -> range:
        return range(rows.start // self.side, -(-rows.stop // self.side))

    def run(self, a: Activation, rows: range, clip: ClipState) -> None:
        patches = a.value().unflatten(1, (-1, self.side, self.side))
        pixels = patches.permute(0, 4, 5, 3, 6, 2, 1).flatten(4, 5).flatten(2, 3)
        a.set(pixels.movedim(-1, 1), range(self.side * a.rows.start, self.side * a.rows.stop))


def _pointwise(conv: Filter, pixels: Tensor, clip: ClipState) -> Tensor:
    """Apply a convolution of size 1 to a tensor whose last axis is the channels."""
    return F.linear(pixels, clip.weight(conv.weight).view(len(conv.weight), -1), clip.weight(conv.bias))


def _by_frame(convolve: Callable[..., Tensor], x: Tensor, *args: object) -> Tensor:
    """Apply a 2D convolution to each frame."""
    images = convolve(x.transpose(1, 2).flatten(0, 1), *args)
    return _channels_last(images.unflatten(0, (len(x), -1)).transpose(1, 2))


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d if x.ndim == 5 else torch.channels_last)


def _last_tap(weight: Tensor) -> Tensor:
    """Return the 2D filter that a causal 3D one applies to the newest frame."""
    return _channels_last(weight[:, :, -1])


def _with_upsampling(weight: Tensor) -> Tensor:
    """Return the 4x4 transposed filter that equals nearest upsampling followed by this 3x3 one.

    Upsampling puts a pixel under two neighbouring taps along each axis, so those are added up.
    """
    taps = F.pad(weight.float() if weight.itemsize < 4 else weight, (1, 1, 1, 1))
    taps = taps[:, :, 1:] + taps[:, :, :-1]
    taps = taps[..., 1:] + taps[..., :-1]
    return _channels_last(taps.flip(2, 3).transpose(0, 1))
