"""A kernel of the pack's own, as KJNodes has for rounding attention's inputs. It needs a GPU."""

import triton
import triton.language as tl


@triton.jit
def _clamp(x, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + places, tl.maximum(tl.load(x + places, places < size), 0), places < size)


def clamped(x):
    x = x.contiguous().clone()
    _clamp[(triton.cdiv(x.numel(), 1024),)](x, x.numel(), BLOCK=1024)
    return x


_tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 1024)], key=["size"])(_clamp)


def tuned(x):
    _tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x.numel())
    return x
