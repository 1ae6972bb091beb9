"""Log a run's scalars for TensorBoard. A log that cannot be written is given up, and training goes on.

torch's `SummaryWriter` writes from a thread of its own, which prints a traceback when the disk is full.
"""

import os
import socket
import time
import warnings
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]


class EventLog:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Start an event file. TensorBoard drops what a killed run had logged from `first_step` on."""
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}.{time.time_ns()}"
        self._file, self._has_failed = folder / name, False
        self._append(
            Event(file_version="brain.Event:2"),
            Event(step=first_step, session_log=SessionLog(status=SessionLog.START)),
        )

    def add(self, step: int, **scalars: float) -> None:
        values = (Summary.Value(tag=name, simple_value=x) for name, x in scalars.items())
        self._append(*(Event(step=step, summary=Summary(value=[x])) for x in values))

    def _append(self, *events: Event) -> None:
        if self._has_failed:  # A reader stops at the record that was cut short.
            return
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as stream:
                for event in events:
                    event.wall_time = time.time()
                    RecordWriter(stream).write(event.SerializeToString())
        except OSError as error:
            self._has_failed = True
            warnings.warn(
                f"The log in {str(self._file.parent)!r} cannot be written ({error.strerror}), so training "
                "goes on without it; check that the disk has room for the next checkpoint.",
                stacklevel=1,
            )
