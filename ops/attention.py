"""The table of attention kernels, by the names that `attention_backend` takes on both hosts.

The options are built from it, and `wan-sp --help` reads those, so it imports torch only to run a kernel.

Shapes:  B batch    s queries    p keys    H heads    D head size
"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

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
    """diffusers' name for it, which the flags and the nodes use too."""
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
    """How to call it, for a host that has no function of its own for it."""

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


def _flash_attention_3(query: "Tensor", key: "Tensor", value: "Tensor", scale: float | None) -> "Tensor":
    output = importlib.import_module(FLASH_3.module).flash_attn_func(query, key, value, softmax_scale=scale)
    return output[0] if isinstance(output, tuple) else output  # Older releases add the log-sum-exp.


NATIVE = AttentionKernel("native", "torch's attention", gives_lse=True)
SAGE = AttentionKernel(
    "sage", "SageAttention", "sageattention", "sageattention", is_8_bit=True, gives_lse=True
)
FLASH = AttentionKernel("flash", "FlashAttention", "flash_attn", "flash-attn", gives_lse=True)
FLASH_3 = AttentionKernel(
    "_flash_3",
    "FlashAttention 3",
    "flash_attn_interface",
    "flash-attn-3",
    gives_lse=True,
    function=_flash_attention_3,
)
XFORMERS = AttentionKernel("xformers", "xformers", "xformers.ops", "xformers")

KERNELS = {kernel.name: kernel for kernel in (NATIVE, SAGE, FLASH, FLASH_3, XFORMERS)}


def is_8_bit(name: str) -> bool:
    """Whether a kernel is 8-bit. A host's variants of one have its name in theirs, as "sage_varlen" has."""
    return any(kernel.is_8_bit and kernel.name in name for kernel in KERNELS.values())


def gives_lse(name: str) -> bool:
    """Whether a kernel is meant to give a log-sum-exp. One that is not in the table is taken to give none."""
    return name in KERNELS and KERNELS[name].gives_lse
