"""Write logs as one file in Chrome's trace format, which Perfetto opens.

Each log is a process. Its first thread holds the work, with the waits inside. Slices on a thread must
nest, so transfers, which overlap, are spread over as many further threads as were in flight at once.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from wan_sp.sp_backend.atomic import atomic_write
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.recording.log import CONTROL, Log

ChromeEvent = dict[str, Any]

_THREADS_APART = 10_000
"""Viewers take a thread's number to be unique among all processes."""


def write(file: Path, tracks: Mapping[str, Log]) -> None:
    """Write the trace atomically, with a process for each of `tracks`."""
    entries = (x for log in tracks.values() for x in (*log.work_timeline, *log.collective_timeline))
    origin = min((entry.start for entry in entries), default=0.0)
    events = (
        event
        for index, (name, log) in enumerate(tracks.items())
        for event in _events((index + 1) * _THREADS_APART, name, log, origin)
    )
    try:
        with atomic_write(file) as path, path.open("w", encoding="utf-8") as draft:
            draft.write('{"displayTimeUnit":"ms","traceEvents":[')
            for index, event in enumerate(events):
                draft.write(("," if index else "") + "\n" + json.dumps(event, separators=(",", ":")))
            draft.write("\n]}\n")
    except OSError as error:
        raise InputError(
            f"The trace cannot be written to {str(file)!r} ({error.strerror}); "
            "choose a file in a folder that you may write to, on a disk with room."
        ) from error


def _events(process: int, name: str, log: Log, origin: float) -> Iterator[ChromeEvent]:
    def label(what: str, lane: int, **values: object) -> ChromeEvent:
        return {"ph": "M", "name": what, "pid": process, "tid": process + lane, "args": values}

    def microseconds(seconds: float) -> int:
        return round((seconds - origin) * 1e6)

    def piece(title: str, lane: int, start: float, end: float) -> ChromeEvent:
        """Make a slice. Its ends are rounded rather than its length, so that nested slices stay nested."""
        times = {"ts": microseconds(start), "dur": max(0, microseconds(end) - microseconds(start))}
        return {"ph": "X", "name": title, "pid": process, "tid": process + lane, **times}

    yield label("process_name", 0, name=name)
    yield label("process_sort_index", 0, sort_index=process)
    yield label("thread_name", 0, name="work")
    for entry in sorted(log.work_timeline, key=lambda entry: (entry.start, -entry.end)):
        yield piece(entry.name, 0, entry.start, entry.end)
    for entry in log.collective_timeline:
        yield piece(f"wait: {entry.name}", 0, entry.end - entry.waiting, entry.end)

    free_from: list[float] = []  # Of each lane.
    for entry in sorted(log.collective_timeline, key=lambda entry: entry.start):
        if entry.name == CONTROL:  # Its wait is all of it.
            continue
        lane = next((lane for lane, end in enumerate(free_from) if end <= entry.start), len(free_from))
        if lane == len(free_from):
            yield label("thread_name", lane + 1, name=f"in flight {lane + 1:02}")
        free_from[lane : lane + 1] = [entry.end]
        yield piece(entry.name, lane + 1, entry.start, entry.end) | {"args": {"bytes sent": entry.bytes}}
