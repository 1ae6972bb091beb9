"""Clocks that tell when a rank reached a point in its work, in the seconds of `time.perf_counter`.

All processes of a machine share that clock. A GPU reaches a point long after the host has passed
it, so there the point is an event in the stream, whose time is learnt later.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

Correction = Callable[[float], float]


@dataclass(slots=True)
class Mark:
    seconds: float = 0.0
    is_known: bool = False


class HostClock:
    def mark(self) -> Mark:
        return Mark(time.perf_counter(), is_known=True)

    def catch_up(self) -> None:
        """Learn the times that can be had without waiting."""

    def synchronize(self) -> Correction:
        """Wait until all marks are known.

        Return a function that corrects those since the last call for drift.
        """
        return float


class StreamClock(HostClock):
    """A clock of CUDA events. Each is timed from the one before, since CUDA's differences are float32."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending = deque[tuple[torch.cuda.Event, Mark]]()
        self._latest = self._sync_with_host()
        self._origin = self._latest[1]

    def mark(self) -> Mark:
        self._pending.append((self._event(), mark := Mark()))
        return mark

    def catch_up(self) -> None:
        while self._pending and self._pending[0][0].query():
            event, mark = self._pending.popleft()
            mark.seconds, mark.is_known = self._time_of(event), True
            self._latest = event, mark.seconds

    def synchronize(self) -> Correction:
        event, now = self._sync_with_host()
        self.catch_up()
        origin, counted = self._origin, self._time_of(event) - self._origin
        rate = (now - origin) / counted if counted > 0 else 1.0
        self._latest, self._origin = (event, now), now
        return lambda seconds: origin + (seconds - origin) * rate

    def _event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _time_of(self, event: torch.cuda.Event) -> float:
        earlier, seconds = self._latest
        return seconds + earlier.elapsed_time(event) / 1000

    def _sync_with_host(self) -> tuple[torch.cuda.Event, float]:
        """Wait for the GPU, and return an event with the host's time at it."""
        torch.cuda.synchronize(self._device)
        event = self._event()
        event.synchronize()
        return event, time.perf_counter()


def clock_for(device: torch.device) -> HostClock:
    return StreamClock(device) if device.type == "cuda" else HostClock()
