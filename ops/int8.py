"""comfy-kitchen's int8 linear layer in two steps, so that its rounded input can travel between them.

Its own operator takes no integers, and would not round their values back to the same ones: in bf16, a token's
largest is 126, 127 or -128.
"""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from wan_sp.ops import kitchen

_CUDA_BACKEND, _CUDA_MATMUL = "comfy_kitchen.backends.cuda", "_int4_linear_via_int8_values"
"""Despite its name, it is the kernel that an int8 layer runs once it has rounded its input."""
_FUSED_ROTATION = 256
_TOLERANCE = 0.01


def quantize(x: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    """Return the integers and the scales of (S, C) tokens, rotated in groups of this size unless it is 0."""
    if rotation == _FUSED_ROTATION and _kernel(x.device) is not _in_plain_torch:
        return torch.ops.comfy_kitchen.quantize_int8_convrot_weight(x, rotation)  # The layer's own kernel.
    if rotation:  # That operator would multiply by the transpose here, which rounds otherwise.
        x = (x.unflatten(1, (-1, rotation)) @ _hadamard(rotation, x.device, x.dtype)).flatten(1)
    return torch.ops.comfy_kitchen.quantize_int8_rowwise(x)


def matmul(
    x: Tensor,
    weight: Tensor,
    x_scales: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Multiply (S, C) integers by a layer's. The weight has one scale, or one for each row."""
    weight_scales = weight_scales.to(x_scales).reshape(-1).expand(len(weight))
    return kitchen.on_own_device(_kernel(x.device), x, weight, x_scales, weight_scales, bias, dtype)


@functools.cache
def _hadamard(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return comfy-kitchen's matrix, which is symmetric, by having it rotate the identity."""
    identity, ones = torch.eye(size, dtype=torch.int8, device=device), torch.ones(size, 1, device=device)
    code = kitchen.library().DTYPE_TO_CODE[dtype]
    return torch.ops.comfy_kitchen.dequantize_int8_convrot_weight_dtype(identity, ones, size, code)


@functools.cache
def _kernel(device: torch.device) -> Callable[..., Tensor]:
    """Return comfy-kitchen's fused kernel if it works here. It is private, so it may be gone or changed."""
    if device.type != "cuda" or not kitchen.library().registry.is_available("cuda"):
        return _in_plain_torch
    x = (20 * kitchen.sample(device, torch.float32, 64, 256)).to(torch.int8)
    scales = torch.linspace(1, 2, len(x), device=device)
    arguments = x, x, scales[:, None], 1 / scales, scales.bfloat16(), torch.bfloat16
    fused = getattr(sys.modules.get(_CUDA_BACKEND), _CUDA_MATMUL, _in_plain_torch)

    def both() -> tuple[Tensor, Tensor]:
        return kitchen.on_own_device(fused, *arguments), _in_plain_torch(*arguments)

    return _in_plain_torch if kitchen.try_kernel(both, _TOLERANCE) else fused


def _in_plain_torch(
    x: Tensor,
    weight: Tensor,
    x_scales: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Round as comfy-kitchen's eager backend does."""
    sums = kitchen.library().mm_int8(x, weight.T)
    result = sums.float().mul_(x_scales * weight_scales).to(dtype)
    return result if bias is None else result.add_(bias)
