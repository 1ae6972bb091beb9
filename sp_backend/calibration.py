"""Measure a group's link and its ranks' kernels, in a fraction of a second, when the group is made."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.link_check import ALL_TO_ALL, check_links
from wan_sp.sp_backend.rates import GroupRates

_LONG_ENOUGH = 0.02
"""A transfer of this many seconds shows the link's rate, so no larger one is tried."""
_LINK_BYTES = {"cuda": (2**20, 2**23, 2**25), "cpu": (2**20, 2**22)}
_COPIES = 12
"""A trial takes at most this many times its size in memory. Nothing has made room on the GPU yet."""
_COPY_BYTES = {"cuda": 2**24, "cpu": 2**22}
_ROWS = {"cuda": 3072, "cpu": 384}
_KERNEL_SECONDS = {"cuda": 0.1, "cpu": 0.005}
"""For how long a kernel is repeated. A GPU's clocks rise meanwhile."""


@torch.no_grad()
def calibrate(group: Group) -> None:
    """Give the group its `rates`. Every rank must call this."""
    if group.size > 1:
        own = _link_rate(group), _copy_rate(group.device), *_kernel_rates(group.device)
        group.state.rates = GroupRates(*map(min, zip(*group.all_gather_object(own), strict=True)))
        torch.cuda.empty_cache()


def _link_rate(group: Group) -> float:
    sizes = _LINK_BYTES[group.device.type]
    for size, larger in zip(sizes, [*sizes[1:], 0], strict=True):
        rate = max(_slowest_rate(group, size) for _ in range(3))
        if group.any(size / rate > _LONG_ENOUGH or not _has_room(group.device, _COPIES * larger)):
            break
    return rate


def _slowest_rate(group: Group, size: int) -> float:
    """Time one exchange by the rank that ends last. On a shared link, the first may end in half the time."""
    own = check_links(group, size // (group.size - 1), kinds=[ALL_TO_ALL])[ALL_TO_ALL]
    return min(group.all_gather_object(own))


def _has_room(device: torch.device, size: int) -> bool:
    return device.type != "cuda" or torch.cuda.mem_get_info(device)[0] > size


def _copy_rate(device: torch.device) -> float:
    size, is_gpu = _COPY_BYTES[device.type], device.type == "cuda"
    source = torch.ones(size, dtype=torch.uint8, device="cpu", pin_memory=is_gpu)
    return size / _shortest(partial(torch.empty_like(source, device=device).copy_, source), device)


def _kernel_rates(device: torch.device) -> tuple[float, float]:
    """Return the FLOPs a second of a matmul and of attention."""
    rows, dtype = _ROWS[device.type], torch.float16 if device.type == "cuda" else torch.float32
    x = torch.randn(rows, rows, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
    heads = x.view(1, rows, -1, 128).transpose(1, 2)
    return (
        2 * rows**3 / _shortest(partial(F.linear, x, x), device),
        4 * rows**3 / _shortest(partial(F.scaled_dot_product_attention, heads, heads, heads), device),
    )


def _shortest(run: Callable[[], object], device: torch.device) -> float:
    """Return the shortest time of several calls, the first of which loads the kernel."""
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds[1:]) < _KERNEL_SECONDS[device.type]:
        began = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize(device)
        seconds.append(time.perf_counter() - began)
    return min(seconds)
