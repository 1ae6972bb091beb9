"""Find the ranks' relative speeds, which decide their shares of the work."""

import math
import time
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import Speeds

SpeedsOption = str | Sequence[float]
"""The option `device_speeds`: "auto", "measure", or a number for each rank, perhaps in a string."""

_SECONDS = 0.5
_ALIKE = 0.9
"""A rank that measures above this share of the fastest counts as its equal: the test is no finer."""
_STEPS = 10
"""Measured speeds are rounded to so many for each doubling, so that runs often get the same shares."""


def read_speeds(wanted: SpeedsOption, ranks: int | None = None) -> str | Speeds:
    """Check the option, against the number of ranks if that is known."""
    if isinstance(wanted, str) and (word := wanted.strip().lower()) in ("auto", "measure"):
        return word
    try:
        speeds = tuple(map(float, wanted.split(",") if isinstance(wanted, str) else wanted))
    except (TypeError, ValueError):
        speeds = ()
    if not speeds or not all(0 < speed < math.inf for speed in speeds):
        raise InputError(
            f"device_speeds={wanted!r} is not valid; use 'auto', 'measure', "
            "or a number above zero for each rank, such as 1,0.5."
        )
    if ranks not in (None, len(speeds)):
        raise InputError(f"There are {ranks} ranks but device_speeds has {len(speeds)}; give one for each.")
    return speeds


def find_speeds(wanted: SpeedsOption, group: Group) -> Speeds:
    """Return each rank's speed. This is a collective. "auto" measures only GPUs of different models."""
    own = read_speeds(wanted, group.size)
    device = group.device
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if group.size > 1 and torch.distributed.get_backend(group.cpu_group) == "fake":  # One process traces.
        return (1.0,) * group.size if isinstance(own, str) else own
    wishes, models = zip(*group.all_gather_object((own, model)), strict=True)
    if len(set(wishes)) > 1:
        raise InputError("The ranks differ in device_speeds; give all the same options.")
    if not isinstance(own, str):
        return own
    if group.size == 1 or (own == "auto" and len(set(models)) == 1):
        return (1.0,) * group.size
    return rounded(group.all_gather_object(_measure(group)))


def rounded(rates: Sequence[float]) -> Speeds:
    shares = (rate / max(rates) for rate in rates)
    return tuple(
        1.0 if x > _ALIKE else round(2 ** (round(math.log2(x) * _STEPS) / _STEPS), 4) for x in shares
    )


@torch.no_grad()
def _measure(group: Group) -> float:
    """Time attention and a matmul in a Wan block's proportion of two to one. Return iterations a second.

    All ranks work at once, as they will later: they may share a GPU, cores or a power supply.
    """
    is_gpu = group.device.type == "cuda"
    heads, tokens = (16, 4096) if is_gpu else (2, 512)
    dtype = torch.float16 if is_gpu else torch.float32  # Older GPUs only emulate bfloat16.
    seeded = torch.Generator(group.device).manual_seed(0)
    x = torch.randn(1, tokens, heads, 128, generator=seeded, device=group.device, dtype=dtype)
    by_head, flat = x.transpose(1, 2), x.flatten(2)[0]

    def work() -> None:
        F.scaled_dot_product_attention(by_head, by_head, by_head)
        torch.mm(flat, flat.T)
        if is_gpu:
            torch.cuda.synchronize(group.device)

    work()  # Kernels load.
    for _ in range(2):  # The first time, clocks rise.
        group.barrier()
        rounds, began = 0, time.perf_counter()
        while (seconds := time.perf_counter() - began) < _SECONDS:
            work()
            rounds += 1
    return rounds / seconds
