"""Turn how each rank has spent a sampler's run into lines for the user."""

import os
from collections.abc import Iterator, Mapping, Sequence

import torch

from wan_sp.nodes.protocol import PayingRanks, Usage
from wan_sp.sp_backend.units import GIB

_MUCH_WAITING = 0.25
"""The share of a rank's time from which its waiting deserves a hint."""


def _label(rank: int, device: torch.device) -> str:
    return f"GPU {device.index}" if device.type == "cuda" else f"Rank {rank}"


def first_step(devices: Sequence[torch.device]) -> Iterator[str]:
    """Yield what stands in for `figures` until there are any."""
    for rank, device in enumerate(devices):
        yield f"{_label(rank, device)}: running its first step..."


def figures(devices: Sequence[torch.device], usages: Sequence[Usage]) -> Iterator[str]:
    for rank, (device, (waiting, peak)) in enumerate(zip(devices, usages, strict=True)):
        label, percent = _label(rank, device), round(100 * waiting)
        yield f"{label}: {100 - percent}% busy, {percent}% waiting, peak {peak / GIB:.1f} GiB"


def why_fewer(ranks: int, fewer: PayingRanks) -> str:
    return (
        f"This model runs on {fewer.ranks} of the {ranks} GPUs: for this video, and at their link's "
        f"{fewer.link / 1e9:.2g} GB/s, more would be no faster. To use all, set sp_degree in Wan SP Settings."
    )


def hints(
    devices: Sequence[torch.device], usages: Sequence[Usage], placement: str, gathers: Mapping[str, int]
) -> Iterator[str]:
    """Yield what has slowed the run, each with its remedy."""
    waits = [usage.waiting for usage in usages]
    for cause, count in gathers.items():
        is_comfyuis = f"(comfy{os.sep}" in cause
        effect = "this model gains less from more GPUs" if is_comfyuis else "bypass its node for speed"
        yield f"{cause} gathers all the tokens on every GPU, {count} times in a forward; {effect}."
    if min(waits) >= _MUCH_WAITING and not gathers:
        remedy = "a smaller model file" if placement == "shard" else "fp8_exchange in Wan SP Settings"
        yield f"The GPUs wait on a slow link; try a wider PCIe slot, or {remedy}."
    if max(waits) - min(waits) >= _MUCH_WAITING:
        rank = waits.index(min(waits))
        yield f"{_label(rank, devices[rank])} holds the others up; try device_speeds 'measure'."
    if placement == "offload":
        yield "With offload, weights are copied to the GPUs at each step; a smaller model or video may fit."
