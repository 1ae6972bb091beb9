"""Fused norms, gates, RoPE and fp8 casts. Each is one pass over a 16-bit tensor, in fp32 inside.

Where that needs a kernel of comfy-kitchen's, plain torch is the fallback, in more passes.

Shapes:  B batch    s tokens    C width    H heads    D head size
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from wan_sp.ops import kitchen
from wan_sp.sp_backend.torch_internals import version_of

FP8 = torch.float8_e4m3fn


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Layer norm in the dtype of `x`, since the CUDA kernel takes its weights in no other."""
    weight, bias = (each if each is None else each.to(x.dtype) for each in (weight, bias))
    with _without_autocast(x):
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
    """RMS norm in the dtype of `x`. With a weight of another dtype, torch would launch a dozen kernels."""
    with _without_autocast(x):
        return F.rms_norm(x, x.shape[-1:], weight if weight is None else weight.to(x.dtype), eps)


def modulated_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """`layer_norm(x) * (1 + scale) + shift`, for (B, s, C) and a modulation of (B, 1 or s, C)."""
    if adaln := kitchen.kernel("adaln", x.dtype, x, scale, shift):
        return adaln(x, scale.to(x.dtype), shift.to(x.dtype), eps)
    if scale.numel() == x.shape[-1]:
        return layer_norm(x, 1 + scale.flatten(), shift.flatten(), eps)
    return torch.addcmul(shift.to(x.dtype), layer_norm(x, None, None, eps), (1 + scale).to(x.dtype))


def gated_sum(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """`x + update * gate`"""
    return torch.addcmul(x, update, gate.to(x.dtype)).type_as(x)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, tokens: slice = slice(None)) -> Tensor:
    """Apply RoPE to (B, s, H, D), which holds these `tokens` of diffusers' tables."""
    if kitchen.needs_plain_torch() or cos.requires_grad or sin.requires_grad:
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        cos, sin = cos[:, tokens, :, 0::2], sin[:, tokens, :, 1::2]
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).type_as(x)
    return _Rotation.apply(x, _rotation_matrices(cos, sin)[:, tokens])


def quantize_fp8(x: Tensor, scale: Tensor) -> Tensor:
    """`x / scale` in e4m3, saturating."""
    if quantize := kitchen.kernel("quantize_per_tensor_fp8", x.dtype, x):
        return quantize(x, scale, FP8)
    largest = torch.finfo(FP8).max
    return (x / scale).clamp_(-largest, largest).to(FP8)


def dequantize_fp8(data: Tensor, kind: torch.dtype, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Dequantize bytes of the dtype `kind` into a new tensor, with one scale, one for each row, or none."""
    run = _dequantize_fp8_uncompiled if torch.compiler.is_compiling() else _dequantize_fp8
    return run(data, kind, scale, dtype)


def _dequantize_fp8(data: Tensor, kind: torch.dtype, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    data = data.view(kind)
    if scale is None:
        return data.to(dtype, copy=True)
    if scale.numel() == 1 and (dequantize := kitchen.kernel("dequantize_per_tensor_fp8", dtype, data)):
        return dequantize(data, scale.view(()), dtype)
    return data.to(dtype).mul_(scale)


_dequantize_fp8_uncompiled = torch.library.custom_op(
    "wan_sp::dequantize_fp8", _dequantize_fp8, mutates_args=()
)
"""A custom op, which Inductor leaves alone: Triton cannot compile e4m3 for GPUs before the RTX 40 series."""
_dequantize_fp8_uncompiled.register_fake(lambda data, kind, scale, dtype: torch.empty_like(data, dtype=dtype))


def _without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Turn CUDA autocast off, which would give a norm an fp32 copy of its input."""
    return torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext()


_matrices = WeakIdKeyDictionary()
"""Rotation matrices, cached by the table of cosines, which all blocks of a forward share."""


def _rotation_matrices(cos: Tensor, sin: Tensor) -> Tensor:
    """(1, s, 1, D) twice, with each angle twice -> (1, s, 1, D / 2, 2, 2)"""
    state = [(id(x), x.is_inference() or version_of(x)) for x in (cos, sin)]
    made_for, _, matrices = _matrices.get(cos, (None, None, None))
    if made_for != state:
        with torch.inference_mode(False):
            c, s = cos[..., 0::2].float(), sin[..., 1::2].float()
            matrices = torch.stack([c, -s, s, c], -1).unflatten(-1, (2, 2))
        _matrices[cos] = state, sin, matrices
    return matrices


class _Rotation(torch.autograd.Function):
    """RoPE in one kernel. Its backward is the inverse rotation, by the same kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor) -> Tensor:
        ctx.matrices = matrices
        if rope := kitchen.kernel("apply_rope1", x.dtype, x):
            return rope(x.contiguous(), matrices.contiguous())
        wide = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
        rotation = torch.complex(matrices[..., 0, 0], matrices[..., 1, 0])
        rotated = torch.view_as_complex(wide.unflatten(-1, (-1, 2))) * rotation
        return torch.view_as_real(rotated).flatten(-2).type_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Rotation.apply(grad, ctx.matrices.transpose(-1, -2)), None
