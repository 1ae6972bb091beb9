"""The table of attention kernels, by the names that `attention_backend` takes on both hosts.

The options are built from it, and `wan-sp --help` reads those, so it imports torch only to run a kernel.

Shapes:  B batch    s queries    p keys    H heads    D head size
"""

import importlib
import importlib.util
from collections.abc import Callable, Container
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from wan_sp.sp_backend.errors import UnsupportedError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Attention = Callable[["Tensor", "Tensor", "Tensor", float | None], "Tensor"]
"""Queries (B, s, H, D), keys and values (B, p, H, D) and the softmax's scale -> (B, s, H, D)."""
AttentionWithLse = Callable[["Tensor", "Tensor", "Tensor"], tuple["Tensor", "Tensor"]]
"""Queries, keys and values -> the output (B, s, H, D) and the log-sum-exp of the scores (B, s, H)."""

_TOLERANCE = 0.1
"""The relative error allowed in a trial, which 8-bit attention must pass."""


class AttentionKernel(NamedTuple):
    """One implementation of dense attention."""

    name: str
    """Its name in the flags, the nodes and `set_attention_backend`: diffusers' own, but for `ADDED`."""
    title: str
    """What messages call it."""
    module: str = "torch"
    package: str = "torch"
    """What pip installs, to provide the module."""
    is_8_bit: bool = False
    """Whether it quantizes its inputs, and so is about twice as fast, and not exact."""
    gives_lse: bool = False
    """Whether it is meant to return a log-sum-exp. Builds differ, so `trial` has the last word."""
    function: Attention | None = None
    """How to call it, in a trial or for a host that has no function of its own for it."""
    tried_on: Container[int] = ()
    """The GPUs, by major compute capability, on which it is a candidate where the user has chosen none."""

    def is_installed(self) -> bool:
        """Whether its package is there. That does not import it."""
        return importlib.util.find_spec(self.module.partition(".")[0]) is not None

    @staticmethod
    def trial(run: AttentionWithLse, device: "torch.device", dtype: "torch.dtype", size: int) -> str | None:
        """Return what is wrong with a host's call of the kernel, on heads of this size, or None."""
        import torch

        from wan_sp.ops.kitchen import sample, try_kernel

        def result_and_exact() -> tuple["Tensor", "Tensor"]:
            """Scale the output by its sum of exponentials over the true one, so that both are checked."""
            query, key, value = (sample(device, dtype, 1, tokens, 2, size) for tokens in (200, 136, 136))
            scores = torch.einsum("bqhd,bkhd->bqhk", query.float(), key.float()) / size**0.5
            exact = torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), value.float())
            output, lse = run(query, key, value)
            return output * (lse - scores.logsumexp(-1)).exp()[..., None], exact

        return try_kernel(result_and_exact, _TOLERANCE)


def _cudnn_attention(query: "Tensor", key: "Tensor", value: "Tensor", scale: float | None) -> "Tensor":
    """What cuDNN cannot take, such as fp32, goes to torch's other kernels."""
    from torch.nn.attention import SDPBackend as Backend
    from torch.nn.attention import sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    order = [Backend.CUDNN_ATTENTION, Backend.FLASH_ATTENTION, Backend.EFFICIENT_ATTENTION, Backend.MATH]
    with sdpa_kernel(order, set_priority=True):
        inputs = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return scaled_dot_product_attention(*inputs, scale=scale).transpose(1, 2)


def _int8_attention(query: "Tensor", key: "Tensor", value: "Tensor", scale: float | None) -> "Tensor":
    from wan_sp.ops import kitchen

    check_int8()
    inputs = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    return kitchen.on_own_device(kitchen.library().int8_attention, *inputs, scale=scale).transpose(1, 2)


def check_int8() -> None:
    """Raise unless comfy-kitchen has int8 attention for this machine."""
    from wan_sp.ops import kitchen

    if not (INT8.is_installed() and hasattr(kitchen.library(), "int8_attention")):
        raise UnsupportedError(
            "int8 attention needs comfy-kitchen 0.2.31 or later; update ComfyUI, or outside it run "
            "`python -m pip install -U comfy-kitchen`, or choose another attention_backend."
        )
    if not kitchen.library().int8_attention_is_available():
        raise UnsupportedError(
            "comfy-kitchen has no int8 attention for this machine: it needs an RTX 20 series GPU or later, "
            "and PyTorch for CUDA 13; choose another attention_backend."
        )


def _flash_attention(
    module: str, query: "Tensor", key: "Tensor", value: "Tensor", scale: float | None
) -> "Tensor":
    output = importlib.import_module(module).flash_attn_func(query, key, value, softmax_scale=scale)
    return output[0] if isinstance(output, tuple) else output  # Older releases of 3 add the log-sum-exp.


_FROM_AMPERE = range(8, 100)

NATIVE = AttentionKernel("native", "torch's attention", gives_lse=True)
SAGE = AttentionKernel(
    "sage", "SageAttention", "sageattention", "sageattention", is_8_bit=True, gives_lse=True
)
FLASH = AttentionKernel(
    "flash",
    "FlashAttention",
    "flash_attn",
    "flash-attn",
    gives_lse=True,
    function=partial(_flash_attention, "flash_attn"),
    tried_on=_FROM_AMPERE,
)
FLASH_3 = AttentionKernel(
    "_flash_3",
    "FlashAttention 3",
    "flash_attn_interface",
    "flash-attn-3",
    gives_lse=True,
    function=partial(_flash_attention, "flash_attn_interface"),
    tried_on=(9,),  # It is built for Hopper, and where a launch fails it ends the process.
)
XFORMERS = AttentionKernel("xformers", "xformers", "xformers.ops", "xformers")
CUDNN = AttentionKernel("cudnn", "cuDNN's attention", function=_cudnn_attention, tried_on=_FROM_AMPERE)
INT8 = AttentionKernel(
    "int8",
    "comfy-kitchen's int8 attention",
    "comfy_kitchen",
    "comfy-kitchen",
    is_8_bit=True,
    function=_int8_attention,
)

ADDED = (CUDNN, INT8)
"""The kernels whose names diffusers lacks."""
KERNELS = {kernel.name: kernel for kernel in (NATIVE, SAGE, FLASH, FLASH_3, XFORMERS, *ADDED)}


def is_8_bit(name: str) -> bool:
    """Whether a kernel is 8-bit. A host's variants of one have its name in theirs, as "sage_varlen" has."""
    return any(kernel.is_8_bit and kernel.name in name for kernel in KERNELS.values())


def gives_lse(name: str) -> bool:
    """Whether a kernel is meant to give a log-sum-exp. One that is not in the table is taken to give none."""
    return name in KERNELS and KERNELS[name].gives_lse
