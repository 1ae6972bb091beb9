"""The Triton kernel of `norm_silu.py`. Importing this needs Triton.

Compiling delays the first clip, so there is one variant for each dtype: sizes and options are run-time
arguments. A program reads its pixels twice, for their norms and for the result; the second time from cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from wan_sp.ops.norm_silu import MIN_NORM

_PIXELS, _CHANNELS = 32, 32
_UNSPECIALIZED = (
    *("x_frame", "x_row", "residual_frame", "residual_row", "out_frame", "out_row"),
    *("columns", "has_bias", "has_residual", "has_norm", "keep_sum"),
)


def launch(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, gamma: Tensor | None, out: Tensor, keep_sum: bool
) -> None:
    _, channels, frames, rows, columns = x.shape
    has_bias, has_residual, has_norm = (int(each is not None) for each in (bias, residual, gamma))
    videos = x, x if residual is None else residual, out
    vectors = [x if each is None else each for each in (bias, gamma)]  # An absent one is never read.
    strides = [video.stride(dim) // channels for video in videos for dim in (2, 3)]
    flags = has_bias, has_residual, has_norm, int(keep_sum and (has_bias or has_residual))
    for clips in zip(*videos, strict=True):
        _add_norm_silu[triton.cdiv(columns, _PIXELS), rows, frames](
            *clips, *vectors, *strides, columns, channels, MIN_NORM**2, *flags, _PIXELS, _CHANNELS
        )


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _add_norm_silu(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    x_frame: tl.tensor,  # Strides, in pixels.
    x_row: tl.tensor,
    residual_frame: tl.tensor,
    residual_row: tl.tensor,
    out_frame: tl.tensor,
    out_row: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
    min_square: tl.tensor,
    has_bias: tl.tensor,
    has_residual: tl.tensor,
    has_norm: tl.tensor,
    keep_sum: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    row, frame = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    x += (frame * x_frame + row * x_row + column) * channels
    residual += (frame * residual_frame + row * residual_row + column) * channels
    out += (frame * out_frame + row * out_row + column) * channels

    squares = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for start in range(0, channels * has_norm, CHANNELS):
        channel = start + tl.arange(0, CHANNELS)[None, :]
        total = _sum(x, bias, residual, channel, column < columns, channel < channels, has_bias, has_residual)
        squares += total * total
    scale = tl.rsqrt(tl.maximum(tl.sum(squares, 1), min_square) / channels)[:, None]

    for start in range(0, channels, CHANNELS):
        channel = start + tl.arange(0, CHANNELS)[None, :]
        inside = (column < columns) & (channel < channels)
        total = _sum(x, bias, residual, channel, column < columns, channel < channels, has_bias, has_residual)
        tl.store(x + channel, total, inside & (keep_sum != 0))
        if has_norm != 0:
            total *= scale * tl.load(gamma + channel, channel < channels, 0.0).to(tl.float32)
            total *= tl.sigmoid(total)
        tl.store(out + channel, total, inside)


@triton.jit
def _sum(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    channel: tl.tensor,
    is_pixel: tl.tensor,
    is_channel: tl.tensor,
    has_bias: tl.tensor,
    has_residual: tl.tensor,
) -> tl.tensor:
    total = tl.load(x + channel, is_pixel & is_channel, 0.0).to(tl.float32)
    total += tl.load(bias + channel, is_channel & (has_bias != 0), 0.0).to(tl.float32)
    return total + tl.load(residual + channel, is_pixel & is_channel & (has_residual != 0), 0.0).to(
        tl.float32
    )
