"""Attention by the fastest exact kernel that this GPU has, found by a trial at the first long call.

Shapes:  B batch    s queries    p keys    H heads    D head size
"""

import logging
from collections.abc import Callable, Hashable
from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor

from wan_sp.ops.attention import KERNELS, Attention, AttentionKernel
from wan_sp.ops.kitchen import try_kernel
from wan_sp.sp_backend.recording.clock import clock_for
from wan_sp.sp_backend.torch_internals import is_in_torch_dispatch_mode

logger = logging.getLogger(__name__)

MIN_TOKENS = 2048
"""With fewer queries or keys, attention is too small a part of a block to pay for a trial."""
MARGIN = 1.1
"""How many times as fast a kernel must be to displace another.

Kernels round differently. If noise could decide between two that tie, one seed would give two videos.
"""
_TRIAL_HEADS = 4
_CHECKED_QUERIES = 64
_REPEATS = 2


class FastestAttention:
    """A host's own attention, unless another exact kernel is clearly faster.

    A choice holds for a GPU, a dtype, a head size, and the numbers of keys within a power of two. Calls with
    gradients keep the host's kernel, since the trial says nothing of a backward.
    """

    def __init__(self, stock: Attention) -> None:
        self._stock = stock
        self._choices: dict[Hashable, AttentionKernel | None] = {}
        self._used: set[str] = set()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
        if not _may_choose(query, key, value):
            return self._stock(query, key, value, scale)
        case = query.device, query.dtype, query.shape[3], key.shape[1].bit_length()
        if case not in self._choices:
            self._choices[case] = self._choose(query, key, value, scale)
        if (kernel := self._choices[case]) is None or kernel.function is None:
            return self._stock(query, key, value, scale)
        self._used.add(kernel.name)
        return kernel.function(query, key, value, scale)

    def take_used(self) -> list[str]:
        """Name the kernels that have run in the place of the host's since this was last asked."""
        used, self._used = self._used, set()
        return sorted(used)

    def _choose(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> AttentionKernel | None:
        """Return the winner on these tensors, or None for the host's. It may be twice as far from fp32."""
        if not (candidates := _candidates(query.device)):
            return None
        query, key, value = (x[:1, :, :_TRIAL_HEADS] for x in (query, key, value))
        rows = slice(None, None, query.shape[1] // _CHECKED_QUERIES)
        exact = _in_fp32(query[0, rows, -1], key[0, :, -1], value[0, :, -1], scale)

        def result_and_exact(function: Attention) -> tuple[Tensor, Tensor]:
            output = function(query, key, value, scale)
            return torch.where(output.isfinite().all(), output[0, rows, -1], torch.nan), exact

        tolerance = 2 * float((result_and_exact(self._stock)[0] - exact).norm() / exact.norm())
        stock_seconds = least = _seconds(partial(self._stock, query, key, value, scale), query.device)
        best = None
        for kernel in candidates:
            assert kernel.function is not None
            if failure := try_kernel(partial(result_and_exact, kernel.function), tolerance):
                logger.info("wan-sp: %s is passed over on %s: %s.", kernel.title, query.device, failure)
                continue
            seconds = _seconds(partial(kernel.function, query, key, value, scale), query.device)
            if seconds * MARGIN < least:
                best, least = kernel, seconds
        if best:
            gain = stock_seconds / least
            logger.info("wan-sp: %s uses %s, %.1f times as fast as stock's.", query.device, best.title, gain)
        return best


def _may_choose(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        not (torch.compiler.is_compiling() or torch.is_grad_enabled())
        and min(query.shape[1], key.shape[1]) >= MIN_TOKENS
        and query.itemsize == 2
        and query.dtype == key.dtype == value.dtype
        and query.shape[2:] == key.shape[2:] == value.shape[2:]
        and not (torch.are_deterministic_algorithms_enabled() or is_in_torch_dispatch_mode())
    )


@cache
def _candidates(device: torch.device) -> list[AttentionKernel]:
    if device.type != "cuda":
        return []
    major, _ = torch.cuda.get_device_capability(device)
    return [kernel for kernel in KERNELS.values() if major in kernel.tried_on and kernel.is_installed()]


def _in_fp32(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Attention for one head: (s, D), (p, D), (p, D) -> (s, D)."""
    with torch.autocast(query.device.type, enabled=False):
        scores = query.float() @ key.float().T * (query.shape[1] ** -0.5 if scale is None else scale)
        return scores.softmax(1) @ value.float()


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    """Return the device's least time for a function that has run before."""
    clock = clock_for(device)
    marks = [clock.mark()]
    for _ in range(_REPEATS):
        run()
        marks.append(clock.mark())
    clock.synchronize()
    return min(end.seconds - start.seconds for start, end in pairwise(marks))
