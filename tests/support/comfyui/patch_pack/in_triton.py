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
