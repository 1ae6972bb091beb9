"""A reading of a profile, and its tables."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from wan_sp.sp_backend.recording.log import Log, Stats
from wan_sp.tools.profiler import chrome_trace
from wan_sp.tools.text_table import format_table

TableRow = Sequence[str]

_WORK_COLUMNS = ("Rank", "Work", "Count", "Seconds", "Waiting", "Share")
_TRAFFIC_COLUMNS = ("Rank", "Collective", "Count", "MB sent", "Seconds", "Waiting")


@dataclass(frozen=True)
class Report:
    seconds: float
    """How long the profile has run."""
    ranks: Mapping[int, Log]
    caller: Log
    gaps: Sequence[str] = ()
    """What is missing from the figures."""

    def write_trace(self, file: str | os.PathLike[str]) -> None:
        tracks = {"caller": self.caller, **{f"rank {rank}": log for rank, log in self.ranks.items()}}
        chrome_trace.write(Path(file), tracks)

    def __str__(self) -> str:
        parts = [
            f"Profile of {len(self.ranks)} rank(s) over {self.seconds:.3f} s",
            format_table(("Caller", "Count", "Seconds"), list(self._stages()), left_columns=1),
            format_table(_WORK_COLUMNS, list(self._work()), left_columns=2),
            format_table(_TRAFFIC_COLUMNS, list(self._traffic()), left_columns=2)
            or "No collectives were recorded.",
            *self.gaps,
        ]
        if forgotten := sum(log.forgotten for log in (self.caller, *self.ranks.values())):
            parts.append(f"The trace leaves out the earliest {forgotten:,} entries; the tables count all.")
        return "\n\n".join(filter(None, parts))

    def _stages(self) -> Iterator[TableRow]:
        for name, stats in self.caller.work.items():
            yield name, f"{stats.count:,}", f"{stats.seconds:.3f}"

    def _work(self) -> Iterator[TableRow]:
        for name in dict.fromkeys(name for log in self.ranks.values() for name in log.work):
            for rank, log in self.ranks.items():
                stats = log.work.get(name, Stats())
                share = stats.waiting / stats.seconds if stats.seconds else 0.0
                yield str(rank), name, f"{stats.count:,}", *_times(stats), f"{share:.1%}"

    def _traffic(self) -> Iterator[TableRow]:
        for kind in dict.fromkeys(kind for log in self.ranks.values() for kind in log.collectives):
            for rank, log in self.ranks.items():
                if (stats := log.collectives[kind]).count:
                    yield str(rank), kind, f"{stats.count:,}", f"{stats.bytes / 1e6:,.3f}", *_times(stats)


def _times(stats: Stats) -> TableRow:
    return f"{stats.seconds:.3f}", f"{stats.waiting:.3f}"
