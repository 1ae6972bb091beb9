"""What one process has recorded: totals of everything, and a timeline of the latest."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

ALL_TO_ALL, SWAP, BROADCAST, CONTROL = KINDS = ("all-to-all", "neighbour swap", "broadcast", "control")

KEPT = 50_000
"""How many spans a timeline holds, and how many collectives: about forty forwards of a 14B model."""


@dataclass(frozen=True)
class Stats:
    count: int = 0
    bytes: int = 0
    """Sent to other ranks."""
    seconds: float = 0.0
    waiting: float = 0.0
    """Of those seconds, the ones in which the rank stood still for a collective."""

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(
            self.count + other.count,
            self.bytes + other.bytes,
            self.seconds + other.seconds,
            self.waiting + other.waiting,
        )


class Entry(NamedTuple):
    """A span of work, or a collective, whose waiting is at its end."""

    name: str
    start: float
    end: float
    bytes: int = 0
    waiting: float = 0.0


def _timeline() -> deque[Entry]:
    return deque(maxlen=KEPT)


@dataclass
class Log:
    work: dict[str, Stats] = field(default_factory=dict)
    """By name. Bytes and waiting are those of the collectives within."""
    collectives: dict[str, Stats] = field(default_factory=lambda: dict.fromkeys(KINDS, Stats()))
    work_timeline: deque[Entry] = field(default_factory=_timeline, repr=False)
    collective_timeline: deque[Entry] = field(default_factory=_timeline, repr=False)

    @property
    def forgotten(self) -> int:
        """How many entries count in the totals, but have left the timelines."""
        count = sum(stats.count for stats in (*self.work.values(), *self.collectives.values()))
        return count - len(self.work_timeline) - len(self.collective_timeline)

    def as_data(self) -> list[Any]:
        """Return it in a form that can be sent to other ranks, for `from_data`."""
        totals = [{name: astuple(x) for name, x in each.items()} for each in (self.work, self.collectives)]
        return [totals, [list(map(list, each)) for each in (self.work_timeline, self.collective_timeline)]]

    @classmethod
    def from_data(cls, data: list[Any]) -> "Log":
        work, collectives = ({name: Stats(*x) for name, x in each.items()} for each in data[0])
        work_timeline, collective_timeline = (deque(map(Entry._make, each), KEPT) for each in data[1])
        return cls(work, collectives, work_timeline, collective_timeline)

    def add_work(self, entry: Entry) -> None:
        _count(self.work, entry)
        self.work_timeline.append(entry)

    def add_collective(self, entry: Entry) -> None:
        _count(self.collectives, entry)
        self.collective_timeline.append(entry)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Record the `with` block as a span of work, by the host's clock."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add_work(Entry(name, start, time.perf_counter()))

    def extend(self, later: "Log") -> "Log":
        for ours, theirs in ((self.work, later.work), (self.collectives, later.collectives)):
            ours.update({name: ours.get(name, Stats()) + stats for name, stats in theirs.items()})
        self.work_timeline += later.work_timeline
        self.collective_timeline += later.collective_timeline
        return self

    def retime(self, move: Callable[[float], float]) -> None:
        """Put the timelines on another clock."""
        for timeline in (self.work_timeline, self.collective_timeline):
            moved = [
                Entry(name, move(start), move(end), size, move(end) - move(end - waiting))
                for name, start, end, size, waiting in timeline
            ]
            timeline.clear()
            timeline += moved


def _count(totals: dict[str, Stats], entry: Entry) -> None:
    stats = Stats(1, entry.bytes, entry.end - entry.start, entry.waiting)
    totals[entry.name] = totals.get(entry.name, Stats()) + stats
