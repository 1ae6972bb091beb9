"""All that lies between two convolutions of Wan's VAE: bias, residual, RMS norm over channels, and SiLU.

With Triton that is one pass over memory. Plain torch takes up to four.

Videos are (batch, channels, frames, rows, columns) in channels-last order. They may be views that leave out
some frames, rows or columns.
"""

import importlib.util
import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from wan_sp.ops import kitchen
from wan_sp.ops.fused import rms_norm
from wan_sp.sp_backend.devices import holds_data

logger = logging.getLogger(__name__)

MIN_NORM = 1e-12
"""The floor that `F.normalize` puts under a norm."""
_ALIGNMENT = 16
"""Triton would compile a second, slower kernel for channel counts that this does not divide."""
_TOLERANCE = 0.02


def add_norm_silu(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, gamma: Tensor | None, out: Tensor, keep_sum: bool
) -> None:
    """Write `silu(rms_norm(x + bias + residual) * gamma)` to `out`, or with no `gamma`, only the sum.

    `bias` and `gamma` are vectors. With `keep_sum`, `x` becomes the sum; without, it may be overwritten.
    """
    is_copy = bias is None and residual is None and gamma is None
    run = (not is_copy and kernel_for(x)) or in_plain_torch
    run(x, bias, residual, gamma, out, keep_sum)


def kernel_for(x: Tensor) -> Callable[..., None] | None:
    """Return the fused kernel, if it can run on `x`."""
    suits = x.is_cuda and x.shape[1] % _ALIGNMENT == 0 and x.itemsize <= 4 and holds_data(x)
    return _tested_kernel(x.device, x.dtype) if suits else None


def in_plain_torch(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, gamma: Tensor | None, out: Tensor, keep_sum: bool
) -> None:
    if bias is not None:
        x.add_(bias.view(-1, 1, 1, 1))
    if residual is not None and gamma is None and not keep_sum:
        torch.add(x, residual, out=out)
        return
    if residual is not None:
        x.add_(residual)
    if gamma is None:
        out.copy_(x)
        return
    for frame, target in zip(x.movedim(1, -1).unbind(1), out.movedim(1, -1).unbind(1), strict=True):
        # The norm has no `out`, and for all frames at once its result would raise the peak.
        torch.ops.aten.silu.out(rms_norm(frame, gamma, MIN_NORM**2 / x.shape[1]), out=target)


@cache
def _tested_kernel(device: torch.device, dtype: torch.dtype) -> Callable[..., None] | None:
    """Compile the kernel, and compare it with plain torch. Triton may be there but lack a C compiler."""
    if importlib.util.find_spec("triton") is None:
        return None

    def fused(*args: object) -> None:
        from wan_sp.ops.norm_silu_triton import launch

        kitchen.on_own_device(launch, *args)  # type: ignore[arg-type]

    def result_of(run: Callable[..., None]) -> Tensor:
        x, residual, out = kitchen.sample(device, dtype, 3, 1, 2, 3, 5, 48).movedim(-1, 2)
        bias, gamma = kitchen.sample(device, dtype, 2, 48)
        run(x, bias, residual, gamma, out, True)
        return torch.stack([x, out])

    if failure := kitchen.try_kernel(lambda: (result_of(fused), result_of(in_plain_torch)), _TOLERANCE):
        logger.warning("wan-sp: on %s, the VAE runs without Triton, and is slower: %s.", device, failure)
        return None
    return fused
