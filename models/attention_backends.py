"""diffusers' attention backends: add the kernels that it lacks, and take the fastest if none is chosen.

Shapes:  B batch    s queries    p keys    H heads    D head size
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from wan_sp.models.patching import active_attention_backend, add_attention_backend
from wan_sp.ops.attention import ADDED, NATIVE, AttentionKernel
from wan_sp.ops.fastest_attention import FastestAttention

_fastest = FastestAttention(lambda *inputs: dispatch_attention_fn(*inputs[:3], scale=inputs[3]))


def backend_name(backend: Any) -> str:
    """Return the name of a processor's attention backend, or of the default one."""
    backend = backend or active_attention_backend()
    return getattr(backend, "value", backend)


def kernel_for(backend: Any) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Return self-attention by a processor's backend, or the fastest exact one if none is chosen."""
    if backend is None and not torch.compiler.is_compiling() and backend_name(None) == NATIVE.name:
        return _fastest
    return partial(dispatch_attention_fn, backend=backend)


def _as_backend(kernel: AttentionKernel) -> Callable[..., Tensor]:
    """Adapt a kernel to diffusers' dispatch, which passes the arguments that the signature names."""

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Only plain inference is the kernel's: int8 has no backward, and cuDNN's can give NaN."""
        has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
        if has_gradient or attn_mask is not None or dropout_p or is_causal or enable_gqa:
            options = attn_mask, dropout_p, is_causal, scale, enable_gqa
            return dispatch_attention_fn(query, key, value, *options, backend=NATIVE.name)
        assert kernel.function is not None
        return kernel.function(query, key, value, scale)

    return torch.compiler.disable(attention)


for _kernel in ADDED:
    add_attention_backend(_kernel.name, _as_backend(_kernel))
