"""Measure how each rank spends a sampler's run, and turn that into lines for the user."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.recording.log import Stats
from wan_sp.sp_backend.recording.recorder import Recorder
from wan_sp.sp_backend.units import GIB

_MUCH_WAITING = 0.25
"""The share of a rank's time from which its waiting deserves a hint."""
_SPAN = "forward"


class Usage(NamedTuple):
    """Of one rank."""

    waiting: float
    """The share of its forwards' time in which it stood still for other ranks."""
    peak_bytes: int
    """Of its GPU's memory, or for a CPU rank the most that its process had after a forward."""


class Meter:
    """Measures one rank's forwards, without making the host wait for the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._recorder, self._peak = device, Recorder(device), 0
        self._seconds = self._waiting = 0.0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    @contextmanager
    def measuring(self, mesh: Mesh) -> Iterator[None]:
        mesh.record_with(self._recorder)
        try:
            with self._recorder.working(_SPAN):
                yield
        finally:
            mesh.record_with(None)
        is_gpu = self._device.type == "cuda"
        now = torch.cuda.max_memory_allocated(self._device) if is_gpu else psutil.Process().memory_info().rss
        self._peak = max(self._peak, now)

    def read(self) -> Usage:
        """Return the usage of all the forwards so far. It waits for the GPU, so call it between them."""
        stats = self._recorder.take().work.get(_SPAN, Stats())
        self._seconds += stats.seconds
        self._waiting += stats.waiting
        return Usage(self._waiting / self._seconds if self._seconds else 0.0, self._peak)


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
