"""Encode vectors as fp8 (e4m3) for the exchange: D values, and one more byte for a power-of-two scale.

A value keeps four significant bits, so it is off by at most 1/16, unless it is under 1/8192 of the
largest in its vector.
"""

import torch
from torch import Tensor

_TOP = 8
"""A vector's largest value is scaled to below 2 to this power. e4m3 ends at 448."""
MIN_EXPONENT = -112
"""The smallest exponent, which keeps the scale within fp32."""
_MANTISSA_BITS = 23


def scales_of(x: Tensor) -> Tensor:
    """(..., D) -> (..., 1): the power of two, in fp32, that brings each vector into range."""
    least, most = torch.aminmax(x, dim=-1, keepdim=True)  # One pass, where `abs().amax()` would make three.
    _, power = torch.frexp(torch.maximum(most, -least).float())
    return torch.exp2((_TOP - power.clamp(min=MIN_EXPONENT)).float())


def encode(x: Tensor, scales: Tensor, out: Tensor) -> None:
    """Write (..., D) as (..., D + 1) bytes. One kernel scales, rounds and packs it."""
    torch.mul(x, scales, out=out[..., :-1].view(torch.float8_e4m3fn))
    # Not with `out=`: on a GPU, a shift is done in the dtype of its output.
    out[..., -1:].copy_(scales.view(torch.int32) >> _MANTISSA_BITS)


def decode(data: Tensor, out: Tensor) -> Tensor:
    """Decode into `out`. torch has no arithmetic on fp8, so the cast is a pass of its own."""
    scales = (data[..., -1:].int() << _MANTISSA_BITS).view(torch.float32)
    return out.copy_(data[..., :-1].view(torch.float8_e4m3fn)).div_(scales)


def encoded(x: Tensor) -> Tensor:
    """Encode (..., D) into a new tensor of (..., D + 1) bytes."""
    encode(x, scales_of(x), data := x.new_empty(*x.shape[:-1], x.shape[-1] + 1, dtype=torch.uint8))
    return data


def decoded(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Decode into a new tensor."""
    return decode(data, data.new_empty(*data.shape[:-1], data.shape[-1] - 1, dtype=dtype))
