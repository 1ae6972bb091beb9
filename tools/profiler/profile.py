"""The profile that a caller holds."""

import os
import time
from contextlib import AbstractContextManager, nullcontext

from wan_sp.sp_backend.recording.log import Log
from wan_sp.tools.profiler.collectors import Collector
from wan_sp.tools.profiler.report import Report


class Profile:
    """A running profile. It records until `stop` or the end of its `with` block, and can be read afterwards.

    Under torchrun, every rank of the group must call `stop`, and until then `read`, `write_trace` and
    `str`, at the same point. Once it has stopped, any rank may read it alone.
    """

    def __init__(self, collector: Collector) -> None:
        self._collector: Collector | None = collector
        self._begin()

    def read(self) -> Report:
        """Return the figures since the start or the last `reset`. It waits for the work in flight."""
        self._gather()
        ranks = {rank: Log().extend(log) for rank, log in sorted(self._ranks.items())}
        return Report(self._end - self._start, ranks, Log().extend(self._caller), tuple(self._gaps))

    def reset(self) -> None:
        """Forget what was recorded, the work in flight included."""
        if self._collector:
            self._collector.clear()
        self._begin()

    def stop(self) -> None:
        self._stop(is_failing=False)

    def span(self, name: str) -> AbstractContextManager[None]:
        """Show a stretch of your own code in the table, and on the caller's track of the trace."""
        return self._caller.timing(name) if self._collector else nullcontext()

    def write_trace(self, file: str | os.PathLike[str]) -> None:
        """Write the timeline as JSON, which https://ui.perfetto.dev opens."""
        self.read().write_trace(file)

    def __str__(self) -> str:
        return str(self.read())

    def __enter__(self) -> "Profile":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._stop(is_failing=kind is not None)

    def _begin(self) -> None:
        self._ranks: dict[int, Log] = {}
        self._caller = Log()
        self._gaps: list[str] = []
        self._start = self._end = time.perf_counter()

    def _gather(self, is_failing: bool = False) -> None:
        if self._collector:
            logs, gap = self._collector.take(is_failing)
            self._end = time.perf_counter()
            for rank, log in logs.items():
                self._ranks.setdefault(rank, Log()).extend(log)
            if gap and gap not in self._gaps:
                self._gaps.append(gap)

    def _stop(self, is_failing: bool) -> None:
        try:
            self._gather(is_failing)
        finally:
            collector, self._collector = self._collector, None
            if collector:
                collector.close()
