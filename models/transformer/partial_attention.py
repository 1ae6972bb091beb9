"""Attention over the keys piece by piece, joined by each piece's log-sum-exp. It is exact up to rounding.

Shapes:  B batch    s queries    p the keys of one piece    H heads    D head size
"""

from collections.abc import Iterable, Iterator
from functools import cache, partial

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from wan_sp.ops.attention import KERNELS, NATIVE, SAGE, AttentionWithLse, gives_lse
from wan_sp.sp_backend.torch_internals import native_attention_with_lse, without_dispatch_modes


def attend_in_pieces(query: Tensor, pieces: Iterable[tuple[Tensor, Tensor]], backend: str) -> Tensor:
    """Attend to all these keys and values. If the kernel allows, each piece is asked for only when needed."""
    with without_dispatch_modes():
        kernel = _partial_kernel(backend, query.device, query.dtype, query.shape[3])
    if kernel is None:
        key, value = (torch.cat(x, 1) for x in zip(*pieces, strict=True))
        return dispatch_attention_fn(query, key, value, backend=backend).type_as(query)
    if backend == SAGE.name:
        pieces = _centred(pieces)
    return _joined(kernel(query, *piece) for piece in pieces)


def _centred(pieces: Iterable[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Subtract one vector from all the keys, which changes no softmax.

    SageAttention subtracts each piece's own mean, and adds it back to the log-sum-exp in only 16 bits.
    """
    centre = None
    for key, value in pieces:
        centre = key.mean(1, keepdim=True) if centre is None else centre
        yield key - centre, value


def _joined(results: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """Merge the pieces' outputs, each weighted by its share of the softmax's denominator."""
    output, total = next(results)
    for part, lse in results:
        output.lerp_(part, torch.sigmoid(lse - total).to(output.dtype)[..., None])
        total = torch.logaddexp(total, lse)
    return output


@cache
def _partial_kernel(
    backend: str, device: torch.device, dtype: torch.dtype, size: int
) -> AttentionWithLse | None:
    """Return the first way to a log-sum-exp that passes a trial. Builds and releases differ in them."""
    if not gives_lse(backend):
        return None
    native = [partial(_heads_first, kernel) for kernel in native_attention_with_lse(device)]
    dispatched = [partial(_dispatched, backend, has_heads_first) for has_heads_first in (True, False)]
    ways: list[AttentionWithLse] = [*(native if backend == NATIVE.name else dispatched)]
    return next((run for run in ways if KERNELS[backend].trial(run, device, dtype, size) is None), None)


def _heads_first(
    kernel: AttentionWithLse, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    output, lse = kernel(*(x.transpose(1, 2) for x in (query, key, value)))
    return output.transpose(1, 2), lse.transpose(1, 2)


def _dispatched(backend: str, has_heads_first: bool, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    output, lse = dispatch_attention_fn(*inputs, attention_kwargs={"return_lse": True}, backend=backend)
    return output, lse.transpose(1, 2) if has_heads_first else lse
