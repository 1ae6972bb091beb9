"""Measure how a rank spends a sampler's run."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from wan_sp.nodes.protocol import Usage
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.recording.log import Stats
from wan_sp.sp_backend.recording.recorder import Recorder

_SPAN = "forward"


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
