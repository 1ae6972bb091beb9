"""Attention from a few queries, which every rank has, to keys that are split by token.

Ulysses would send all the keys and values. Here each rank attends to its own, and only the results travel.
They are joined by their log-sum-exps, which is exact up to rounding. Tensors are (B, L, H, D).
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.collectives import all_gather
from wan_sp.sp_backend.sharded.tensor import is_split
from wan_sp.sp_backend.torch_internals import native_attention_with_lse, without_dispatch_modes

MIN_KEYS_PER_QUERY = 16
"""With fewer, the results, which go to every rank in fp32, save too little."""


def has_few_queries(q: Tensor, k: Any, v: Any) -> bool:
    are_split = all(is_split(x) and x.axis == 1 and x.sharding == k.sharding for x in (k, v))
    is_few = not is_split(q) and 0 < MIN_KEYS_PER_QUERY * q.shape[1] <= k.shape[1]
    return are_split and is_few and 0 not in k.sharding.counts


def attend_to_own_keys(q: Tensor, k: Any, v: Any) -> Tensor:
    """Return the whole output, on every rank. A collective."""
    with without_dispatch_modes():
        kernel = _kernel_for(q.device, q.dtype, q.shape[3])
    output, lse = (x.transpose(1, 2) for x in kernel(*(x.transpose(1, 2) for x in (q, k.share, v.share))))
    own, group = torch.cat([output, lse[..., None]], 3), k.sharding.group
    outputs, lses = all_gather(own[None], [1] * group.size, 0, group).split([q.shape[3], 1], 4)
    return (outputs * lses.softmax(0)).sum(0).to(q.dtype)


@cache
def _kernel_for(device: torch.device, dtype: torch.dtype, size: int) -> Any:
    """Return the first of torch's fused kernels that takes such heads on this device."""
    x = torch.zeros(1, 1, 8, size, device=device, dtype=dtype)
    for kernel in native_attention_with_lse(device):
        try:
            kernel(x, x, x)
        except RuntimeError:  # Each is built for some GPUs, dtypes and sizes.
            continue
        return kernel
    return _by_its_definition


def _by_its_definition(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    scores = q.float() @ k.float().mT / q.shape[3] ** 0.5
    return scores.softmax(3) @ v.float(), scores.logsumexp(3)
