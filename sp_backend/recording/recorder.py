"""Record one rank's spans of work and collectives. Only `take` waits for the GPU."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from wan_sp.sp_backend.recording.clock import Mark, clock_for
from wan_sp.sp_backend.recording.log import Entry, Log

_BATCH = 256
"""Entries are logged so many at a time, as far as the GPU has come, so that its events do not pile up."""


@dataclass(slots=True)
class _Span:
    name: str
    start: Mark
    bytes: int = 0
    waiting: float = 0.0

    def enter(self, log: Log, end: float) -> None:
        log.add_work(Entry(self.name, self.start.seconds, end, self.bytes, self.waiting))


@dataclass(slots=True)
class CollectiveRecord:
    """A collective that has been posted."""

    recorder: "Recorder"
    kind: str
    bytes: int
    start: Mark
    awaited: Mark
    work: _Span | None = None

    def enter(self, log: Log, end: float) -> None:
        waiting = end - self.awaited.seconds
        log.add_collective(Entry(self.kind, self.start.seconds, end, self.bytes, waiting))
        if self.work:
            self.work.bytes += self.bytes
            self.work.waiting += waiting


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._clock = clock_for(device)
        self._log = Log()
        self._work: _Span | None = None
        self._ended = deque[tuple[_Span | CollectiveRecord, Mark]]()
        self._batch_ends_at = _BATCH

    def begin_work(self, name: str) -> None:
        """Begin a span of work. Spans do not nest, and one that never ends is left out."""
        self._work = _Span(name, self._clock.mark())

    def end_work(self) -> None:
        work, self._work = self._work, None
        if work:
            self._end(work)

    @contextmanager
    def working(self, name: str) -> Iterator[None]:
        self.begin_work(name)
        try:
            yield
        finally:
            self.end_work()

    def post(self, kind: str, size: int) -> CollectiveRecord:
        start = self._clock.mark()
        return CollectiveRecord(self, kind, size, start, start)

    @contextmanager
    def waiting_for(self, collective: CollectiveRecord) -> Iterator[None]:
        collective.awaited, collective.work = self._clock.mark(), self._work
        yield
        self._end(collective)

    @contextmanager
    def blocked_in(self, kind: str, size: int) -> Iterator[None]:
        """Record a blocking collective, which is waited for from its start."""
        collective = self.post(kind, size)
        collective.work = self._work
        yield
        self._end(collective)

    def take(self) -> Log:
        """Return the log of all that has ended since the last call."""
        correction = self._clock.synchronize()
        self._log_what_is_known()
        log, self._log = self._log, Log()
        log.retime(correction)
        return log

    def _end(self, what: _Span | CollectiveRecord) -> None:
        self._ended.append((what, self._clock.mark()))
        if len(self._ended) >= self._batch_ends_at:
            self._clock.catch_up()
            self._log_what_is_known()

    def _log_what_is_known(self) -> None:
        while self._ended and self._ended[0][1].is_known:
            what, end = self._ended.popleft()
            what.enter(self._log, end.seconds)
        self._batch_ends_at = len(self._ended) + _BATCH
